//! What a checkpoint says about itself before any weight is fetched: its family and its config.

use std::collections::BTreeSet;

use crate::blueprint::Blueprint;
use crate::checkpoint::Checkpoint;
use crate::families::FAMILIES;
use crate::mapping::{Family, GgufSpelling, Scope, decoder, gguf_keys, require};
use crate::settings::Settings;
use crate::source::gguf::Gguf;
use crate::source::safetensors::Safetensors;
use crate::source::{Source, mxfp4};
use crate::text::GgufText;
use crate::{Error, Origin, Result, adapter};

pub(crate) struct Description<'a> {
    pub origin: Origin<'a>,
    pub family: &'static Family,
    /// Under transformers' keys, whatever the checkpoint's format.
    pub config: Settings,
    /// The headers of a GGUF file, until [`Self::open_weights`] takes them.
    pub gguf: Option<Gguf<'a>>,
    /// The tokenizer of a GGUF file. It is large, so whoever uses it takes it.
    pub gguf_text: Option<GgufText>,
}

impl<'a> Description<'a> {
    /// Reads a folder's `config.json`, or a GGUF file's headers.
    pub fn read(origin: Origin<'a>) -> Result<Self> {
        if origin.is_gguf() { Self::read_gguf(origin) } else { Self::read_folder(origin) }
    }

    fn read_folder(origin: Origin<'a>) -> Result<Self> {
        adapter::refuse_files(&origin)?;
        let config = Settings::required(&origin, "config.json")?.of_text_model();
        let quantization = config.section("quantization_config");
        if !(quantization.is_empty()
            || mxfp4::is_declared(&config) && config.or("model_type", String::new())? == "gpt_oss")
        {
            let method: String = quantization.or("quant_method", "another tool".into())?;
            let why = format!("it is already quantized by {method}; use the original checkpoint");
            return Err(Error::Unsupported(why));
        }
        Ok(Self { origin, family: family_of(&config)?, config, gguf: None, gguf_text: None })
    }

    fn read_gguf(origin: Origin<'a>) -> Result<Self> {
        let mut gguf = Gguf::open(origin)?;
        adapter::refuse_gguf(&gguf.metadata)?;
        let candidates = families_of_architecture(&gguf)?;
        let mut config = gguf_keys::config(&mut gguf, candidates[0].1)?;
        let is_set = |key| config.find::<serde_json::Value>(key).is_ok_and(|value| value.is_some());
        let fitting = candidates.into_iter().rfind(|(_, own)| own.marker.is_none_or(is_set));
        let (family, spelling) = fitting.expect("one family of each architecture has no marker");
        config.extend((spelling.own_keys)(&gguf, &config)?);
        let text = GgufText::take(&mut gguf.metadata, origin.path, spelling.unnamed_pre_tokenizer)?;
        Ok(Self { origin, family, config, gguf: Some(gguf), gguf_text: Some(text) })
    }

    /// The blueprint as far as it is known without fetching. A folder's names are the usual ones.
    pub fn expected_blueprint(&self) -> Result<Blueprint> {
        self.map(self.gguf.as_ref().map(|gguf| gguf as &dyn Source))
    }

    /// The blueprint under the names that the checkpoint turns out to have.
    pub fn blueprint(&self, checkpoint: &Checkpoint) -> Result<Blueprint> {
        self.map(Some(&*checkpoint.source))
    }

    fn map(&self, source: Option<&dyn Source>) -> Result<Blueprint> {
        let config = &self.config;
        require(config, &[("is_causal", true)])?;
        let predictor_threshold = config.or("sparse_threshold", 0.0f32)?.clamp(-1e30, 1e30);
        let root = &Scope::root(source);
        let mut blueprint = (self.family.blueprint)(config, root)?;
        // Blocks that guess further tokens (MTP) may be stored as layers after the last.
        let layers = config.or("num_hidden_layers", 0usize)?;
        let guessing =
            layers..layers.saturating_add(config.or("num_nextn_predict_layers", 0)?.min(64));
        blueprint.unused.extend(guessing.map(|index| decoder::layer_scope(root, index).path("")));
        Ok(Blueprint { predictor_threshold, ..blueprint })
    }

    /// Lists the tensors. That fetches a folder's only shard, if it has no index. Call it once.
    pub fn open_weights(&mut self) -> Result<Checkpoint<'a>> {
        let source: Box<dyn Source> = match self.gguf.take() {
            Some(gguf) => Box::new(gguf),
            None => Box::new(Safetensors::open(self.origin)?),
        };
        Ok(Checkpoint { source })
    }

    /// A checkpoint with its own Python code may borrow a `model_type`, and compute something else.
    pub fn notify_of_other_class(&self) -> Result<()> {
        let other = class(&self.config).filter(|class| !self.family.has_class(class));
        let Some(class) = other else { return Ok(()) };
        self.origin.notify(&format!(
            "{} names the class {class:?}, but its `model_type` makes it run as {}ForCausalLM; \
             whatever that class does differently is left out",
            self.origin.file("config.json").display(),
            self.family.class
        ))
    }
}

/// By the config's `model_type`, or if it has none, by its class.
fn family_of(config: &Settings) -> Result<&'static Family> {
    let (found, name) = match config.find::<String>("model_type")? {
        Some(name) => {
            (FAMILIES.iter().find(|family| family.name == name.trim_end_matches("_text")), name)
        }
        None => {
            let lacking = || config.error("lacks both `model_type` and `architectures`");
            let class = class(config).ok_or_else(lacking)?;
            (FAMILIES.iter().find(|family| family.has_class(&class)), class)
        }
    };
    found.ok_or_else(|| {
        let known = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
        Error::Unsupported(format!("its family is {name:?}; the known ones are {known}"))
    })
}

/// The Python class that saved the checkpoint.
fn class(config: &Settings) -> Option<String> {
    config.find::<Vec<String>>("architectures").ok()??.into_iter().next()
}

/// The families whose GGUF files have this file's architecture. There is at least one.
fn families_of_architecture(gguf: &Gguf) -> Result<Vec<(&'static Family, &'static GgufSpelling)>> {
    let name = gguf_keys::architecture(&gguf.metadata)?;
    let spelled = || FAMILIES.iter().filter_map(|family| Some((family, family.gguf.as_ref()?)));
    let found = Vec::from_iter(spelled().filter(|(_, own)| own.architecture == name));
    if found.is_empty() {
        let known = BTreeSet::from_iter(spelled().map(|(_, own)| own.architecture));
        let (name, known) = (name.escape_debug(), Vec::from_iter(known).join(", "));
        let why = format_args!("has the architecture '{name}'; the known ones are {known}");
        return Err(gguf.metadata.unsupported(why));
    }
    Ok(found)
}
