//! What the converter needs to know about a family of models.

use serde_json::{Value, json};

use super::Scope;
use crate::blueprint::Blueprint;
use crate::settings::Settings;
use crate::source::gguf::Gguf;
use crate::{Error, Result};

pub(crate) struct Family {
    /// A config's `model_type`.
    pub name: &'static str,
    /// What a config's `architectures` has before `ForCausalLM`.
    pub class: &'static str,
    /// `None` if the family has no GGUF files.
    pub gguf: Option<GgufSpelling>,
    /// Tensors whose names contain one of these can be left out without changing the model.
    pub ignored: &'static [&'static str],
    pub unknown_tensors: UnknownTensors,
    /// Says which rows of which tensors fill each place in the model. It takes the config, under
    /// transformers' keys, and the scope that is outside every layer.
    pub blueprint: fn(&Settings, &Scope) -> Result<Blueprint>,
}

/// What to do with a tensor that is neither in the blueprint nor [`Family::ignored`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnknownTensors {
    /// The right choice for a new family: a mapping that forgets a tensor then cannot convert.
    Refuse,
    /// Leave it out with a notice, as transformers does. Version 0.1.0 converted such folders.
    Notify,
}

/// How GGUF files spell a family.
pub(crate) struct GgufSpelling {
    /// The value of `general.architecture`.
    pub architecture: &'static str,
    /// For families that share an architecture: the config key that only this family's files set.
    pub marker: Option<&'static str>,
    /// The family's config keys beyond [the usual ones](super::gguf_keys), which it is given.
    pub own_keys: fn(&Gguf, &Settings) -> Result<Value>,
    /// The pre-tokenizer of a file that is older than the key which names one.
    pub unnamed_pre_tokenizer: &'static str,
    /// Whether a usual key may have a value for each layer. The config then gets the largest.
    pub varies_by_layer: bool,
    /// Whether rope may turn only a part of each head. The config then gets a `rotary_dim`.
    pub rotates_part: bool,
}

impl GgufSpelling {
    /// For a family whose files have only the usual keys.
    pub const fn new(architecture: &'static str) -> Self {
        Self {
            architecture,
            marker: None,
            own_keys: |_, _| Ok(json!({})),
            unnamed_pre_tokenizer: "default",
            varies_by_layer: false,
            rotates_part: false,
        }
    }
}

impl Family {
    /// A family with no GGUF files, which ignores no tensor.
    pub const fn new(
        name: &'static str,
        class: &'static str,
        blueprint: fn(&Settings, &Scope) -> Result<Blueprint>,
    ) -> Self {
        let unknown_tensors = UnknownTensors::Refuse;
        Self { name, class, gguf: None, ignored: &[], unknown_tensors, blueprint }
    }

    /// Publishers differ in their capitals, as in `LLaMAForCausalLM`. A class that ends in `Model`
    /// is the same network without its head, and one for conditional generation has other inputs too.
    pub fn has_class(&self, class: &str) -> bool {
        let stem = ["ForCausalLM", "ForConditionalGeneration", "TextModel", "Model"]
            .into_iter()
            .find_map(|end| class.strip_suffix(end));
        stem.is_some_and(|stem| stem.eq_ignore_ascii_case(self.class))
    }
}

/// Refuses a config in which one of these flags is not as given.
pub(crate) fn require(config: &Settings, flags: &[(&str, bool)]) -> Result<()> {
    for &(key, wanted) in flags {
        if config.or(key, wanted)? != wanted {
            return Err(Error::Unsupported(format!("its `{key}` is {}", !wanted)));
        }
    }
    Ok(())
}
