//! Gathers the tokenizer, the chat template, the special tokens and the sampling defaults.

use std::collections::BTreeMap;

use engine::Sampling;
use engine::format::{Extent, Text};
use engine::text::{Framing, Tokenizer};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::profile::{MAX_TOKENS, MIN_TOKENS};
use crate::settings::Settings;
use crate::{Error, Origin, Result};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const VOCABULARY: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const TEMPLATE: &str = "chat_template.jinja";
const GENERATION_CONFIG: &str = "generation_config.json";

/// Every file that is read here.
pub const FILES: [&str; 7] =
    [TOKENIZER, VOCABULARY, MERGES, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, GENERATION_CONFIG];

const MAX_TEMPLATE_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(untagged)]
enum Spelled {
    Plain(String),
    Detailed { content: String },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(i64),
    Several(Vec<i64>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

pub(crate) struct TextFiles {
    pub tokenizer_json: String,
    /// All but the tokenizer's place in the file.
    pub text: Text,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    /// The tokens of the calibration text, if there is one.
    pub calibration: Option<Vec<u32>>,
}

impl TextFiles {
    pub fn read(
        origin: &Origin,
        config: &Settings,
        vocabulary: usize,
        calibration: Option<&str>,
    ) -> Result<Self> {
        let path = origin.file(TOKENIZER);
        let settings = Settings::optional(origin, TOKENIZER_CONFIG)?;
        let named_tokens = named_tokens(&settings, &Settings::optional(origin, SPECIAL_TOKENS)?)?;
        let tokenizer_json = match origin.text(TOKENIZER)? {
            None if config.get::<String>("model_type")? == "opt" => gpt2(origin, &named_tokens)?,
            json => json,
        };
        let missing = "is missing; transformers' `save_pretrained` writes it from other tokenizers";
        let tokenizer_json = tokenizer_json.ok_or_else(|| Error::checkpoint(&path, missing))?;
        let tokenizer_json = with_declared_tokens(tokenizer_json, &settings)?;
        let tokenizer = Tokenizer::parse(tokenizer_json.as_bytes(), None)
            .map_err(|why| Error::checkpoint(&path, format_args!("cannot be used: {why}")))?;
        let generation = Settings::optional(origin, GENERATION_CONFIG)?;

        let named =
            |name: &str| named_tokens.get(name).and_then(|spelling| tokenizer.id_of(spelling));
        let exists = |id: &u32| (*id as usize) < vocabulary;
        let bos = match settings.find("add_bos_token")? {
            Some(true) => tokenizer.inserted_bos().or(named("bos_token")),
            _ => tokenizer.inserted_bos(),
        };
        let mut eos = Vec::from_iter(named("eos_token"));
        for source in [config, &generation] {
            let ids = match source.or("eos_token_id", Ids::Several(Vec::new()))? {
                Ids::One(id) => vec![id],
                Ids::Several(ids) => ids,
            };
            eos.extend(ids.into_iter().filter_map(|id| u32::try_from(id).ok()));
        }
        eos.retain(exists);
        eos.sort_unstable();
        eos.dedup();

        let text = Text {
            tokenizer: Extent { offset: 0, bytes: 0, crc: 0 },
            vocabulary_crc: tokenizer.vocabulary_crc(),
            bos: bos.filter(exists),
            eos,
            chat_template: chat_template(origin, &settings)?,
            named_tokens,
        };
        let (sampling, max_tokens) = (sampling(&generation)?, generation.find("max_new_tokens")?);
        let calibration =
            calibration.map(|text| calibration_tokens(&tokenizer, text, vocabulary)).transpose()?;
        Ok(Self { tokenizer_json, text, sampling, max_tokens, calibration })
    }
}

/// GPT-2's tokenizer from its two older files, which are all that OPT comes with.
fn gpt2(origin: &Origin, named: &BTreeMap<String, String>) -> Result<Option<String>> {
    let (Some(ids), Some(merges)) = (origin.text(VOCABULARY)?, origin.text(MERGES)?) else {
        return Ok(None);
    };
    let invalid =
        |error| Error::checkpoint(&origin.file(VOCABULARY), format_args!("is wrong: {error}"));
    let ids: BTreeMap<String, u32> = serde_json::from_str(&ids).map_err(invalid)?;
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let controls = ids.iter().filter(|(token, _)| named.values().any(|own| own == *token));
    let control = |(token, id)| {
        json!({
            "id": id, "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model = json!({"type": "BPE", "vocab": ids, "merges": Vec::from_iter(merges)});
    let added = Vec::from_iter(controls.map(control));
    let stages =
        json!({"added_tokens": added, "pre_tokenizer": bytes, "model": model, "decoder": bytes});
    Ok(Some(stages.to_string()))
}

/// Up to the profiler's limit of tokens. From a longer text they are taken in evenly spread parts.
fn calibration_tokens(tokenizer: &Tokenizer, text: &str, vocabulary: usize) -> Result<Vec<u32>> {
    const PARTS: usize = 16;
    let mut ids = Vec::new();
    for part in 0..PARTS {
        let [start, end] =
            [part, part + 1].map(|part| text.floor_char_boundary(text.len() * part / PARTS));
        let part = &text[start..text.floor_char_boundary(end.min(start + 16 * MAX_TOKENS / PARTS))];
        let tokens = tokenizer.encode(part, Framing::Plain)?.into_iter();
        ids.extend(tokens.filter(|&id| (id as usize) < vocabulary).take(MAX_TOKENS / PARTS));
    }
    if ids.len() < MIN_TOKENS {
        let complaint =
            format!("`calibration` has {} tokens; give a text of at least {MIN_TOKENS}", ids.len());
        return Err(engine::Error::Argument(complaint).into());
    }
    Ok(ids)
}

/// Adds the tokens that only the tokenizer's config declares, as transformers does on loading.
fn with_declared_tokens(json: String, settings: &Settings) -> Result<String> {
    let declared: BTreeMap<u32, Map<String, Value>> =
        settings.or("added_tokens_decoder", BTreeMap::new())?;
    // What cannot be parsed here is left for the tokenizer's own parser to complain about.
    let Ok(mut parts) = serde_json::from_str::<BTreeMap<&str, &RawValue>>(&json) else {
        return Ok(json);
    };
    let added = parts.get("added_tokens").and_then(|raw| serde_json::from_str(raw.get()).ok());
    let mut added: Vec<Value> = added.unwrap_or_default();
    let known = added.len();
    for (id, fields) in declared {
        if !added[..known].iter().any(|token| token["id"] == id) {
            let flags = ["single_word", "lstrip", "rstrip", "normalized", "special"];
            let defaults = flags.map(|flag| (flag.to_owned(), false.into()));
            added.push(
                defaults.into_iter().chain(fields).chain([("id".into(), id.into())]).collect(),
            );
        }
    }
    if added.len() == known {
        return Ok(json);
    }
    let added = serde_json::value::to_raw_value(&added).map_err(|error| settings.error(error))?;
    parts.insert("added_tokens", &added);
    serde_json::to_string(&parts).map_err(|error| settings.error(error))
}

fn named_tokens(settings: &Settings, fallback: &Settings) -> Result<BTreeMap<String, String>> {
    let mut tokens = BTreeMap::new();
    for role in ["bos", "eos", "unk", "sep", "pad", "cls", "mask"] {
        let name = format!("{role}_token");
        if let Some(Spelled::Plain(content) | Spelled::Detailed { content }) =
            settings.find(&name)?.or(fallback.find(&name)?)
        {
            tokens.insert(name, content);
        }
    }
    Ok(tokens)
}

/// A file of its own wins over the tokenizer's config, as in transformers.
fn chat_template(origin: &Origin, settings: &Settings) -> Result<Option<String>> {
    let template = match origin.text(TEMPLATE)? {
        Some(template) => Some(template),
        None => settings.find("chat_template")?.and_then(|templates| match templates {
            Templates::One(template) => Some(template),
            Templates::Named(all) => {
                let named = |name| all.iter().find(|own| own.name == name).map(|own| &own.template);
                let (plain, tools) = (named("default")?, named("tool_use"));
                let either =
                    |tools| format!("{{% if tools %}}\n{tools}{{% else %}}\n{plain}{{% endif %}}");
                Some(tools.map_or_else(|| plain.clone(), either))
            }
        }),
    };
    if template.as_ref().is_some_and(|template| template.len() > MAX_TEMPLATE_BYTES) {
        let why = format!("has a chat template over the limit of {MAX_TEMPLATE_BYTES} bytes");
        return Err(Error::checkpoint(origin.path, why));
    }
    Ok(template)
}

/// A checkpoint that does not ask for sampling is greedy.
fn sampling(generation: &Settings) -> Result<Sampling> {
    let (greedy, samples) = (Sampling::default(), generation.or("do_sample", false)?);
    let sampling = Sampling {
        temperature: if samples { generation.or("temperature", 1.0)? } else { greedy.temperature },
        top_k: generation.or("top_k", 0.0f64)? as usize,
        top_p: generation.or("top_p", greedy.top_p)?,
        min_p: generation.or("min_p", greedy.min_p)?,
        repetition_penalty: generation.or("repetition_penalty", greedy.repetition_penalty)?,
    };
    sampling.validate().map_err(|error| generation.error(format_args!("is wrong: {error}")))?;
    Ok(sampling)
}
