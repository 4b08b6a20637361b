//! Gathers the tokenizer, the chat template, the special tokens and the sampling defaults.

mod added_tokens;
mod gguf;
mod markup;
mod pre_tokenizers;
mod sentencepiece;
mod template;
mod token_list;

use std::collections::{BTreeMap, BTreeSet};

use engine::Sampling;
use engine::format::{Extent, MAX_TOKENIZER_BYTES, Text};
use engine::text::{Framing, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use self::added_tokens::{AddedToken, with_declared_tokens};
pub(crate) use self::gguf::GgufText;
use self::markup::Markup;
use crate::calibration::{MAX_TOKENS, MIN_TOKENS};
use crate::settings::Settings;
use crate::{Error, Origin, Result};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const VOCABULARY: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const TEMPLATE: &str = "chat_template.jinja";
const GENERATION_CONFIG: &str = "generation_config.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const ADDED_TOKENS: &str = "added_tokens.json";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The files that most checkpoints' text comes from. Their order is part of every fingerprint.
pub(crate) const USUAL_FILES: [&str; 7] =
    [TOKENIZER, VOCABULARY, MERGES, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, GENERATION_CONFIG];
/// The other files that are read here.
pub(crate) const RARE_FILES: [&str; 4] =
    [SENTENCEPIECE, ADDED_TOKENS, TOOL_TEMPLATE, PROCESSOR_TEMPLATE];

#[derive(Deserialize)]
#[serde(untagged)]
enum Spelled {
    Plain(String),
    Detailed { content: String },
}

impl Spelled {
    fn content(self) -> String {
        let (Self::Plain(content) | Self::Detailed { content }) = self;
        content
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(i64),
    Several(Vec<i64>),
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
    /// Reads the small files of a folder, or uses what a `gguf` file has in their place.
    pub fn read(
        origin: &Origin,
        family: &str,
        config: &Settings,
        gguf: Option<GgufText>,
        vocabulary: usize,
        calibration: Option<&str>,
    ) -> Result<Self> {
        let (settings, generation, token_list) = match gguf {
            Some(gguf) => (gguf.tokenizer_config, gguf.generation_config, Some(gguf.tokens)),
            None => {
                let file = |name| Settings::optional(origin, name);
                (file(TOKENIZER_CONFIG)?, file(GENERATION_CONFIG)?, None)
            }
        };
        let special_tokens = Settings::optional(origin, SPECIAL_TOKENS)?;
        let settings = with_sentencepiece_defaults(origin, settings, &special_tokens);
        let named_tokens = named_tokens(&settings, &special_tokens)?;
        let mut specials = BTreeSet::from_iter(named_tokens.values().cloned());
        for source in [&settings, &special_tokens] {
            let more: Vec<Spelled> =
                source.or("additional_special_tokens", Vec::new()).unwrap_or_default();
            specials.extend(more.into_iter().map(Spelled::content));
        }
        let tokenizer_json = match token_list {
            Some(list) => list.to_json(origin, &added_tokens::declared(&settings)?)?,
            None => tokenizer_json(origin, family, &settings, &specials, vocabulary)?,
        };
        let mut markups = Vec::new();
        let tokenizer_json = added_tokens::edited(tokenizer_json, |tokens| {
            markups = Markup::in_use(|text| tokens.iter().any(|token| token.content == text));
            markups.iter().for_each(|markup| markup.mark(tokens));
        });
        platform::trim_heap();
        let tokenizer = Tokenizer::parse(tokenizer_json.as_bytes(), None).map_err(|why| {
            Error::checkpoint(&origin.file(TOKENIZER), format_args!("cannot be used: {why}"))
        })?;
        notify_of_ignored_options(origin, &generation)?;

        let named =
            |name: &str| named_tokens.get(name).and_then(|spelling| tokenizer.id_of(spelling));
        let exists = |id: &u32| (*id as usize) < vocabulary;
        let bos = match settings.find("add_bos_token")? {
            Some(true) => tokenizer.inserted_bos().or(named("bos_token")),
            _ => tokenizer.inserted_bos(),
        };
        let mut eos = BTreeSet::from_iter(named("eos_token"));
        for source in [config, &config.section("text_config"), &generation] {
            eos.extend(stated_ends(source)?);
        }
        for markup in markups {
            eos.extend(markup.ends.iter().filter_map(|spelling| tokenizer.id_of(spelling)));
            eos.retain(|&id| markup.dividers.iter().all(|text| tokenizer.id_of(text) != Some(id)));
        }
        let eos = eos.into_iter().filter(exists).collect();

        let bos = bos.filter(exists);
        // llama.cpp starts a chat with BOS if it does plain text. transformers leaves that to the
        // template.
        let chat_bos = named_tokens.get("bos_token").filter(|_| origin.is_gguf() && bos.is_some());
        let text = Text {
            tokenizer: Extent { offset: 0, bytes: 0, crc: 0 },
            vocabulary_crc: tokenizer.vocabulary_crc(),
            bos,
            eos,
            chat_template: template::read(origin, &settings, chat_bos.map(String::as_str))?,
            named_tokens,
        };
        let (sampling, max_tokens) = (sampling(&generation)?, generation.find("max_new_tokens")?);
        let calibration =
            calibration.map(|text| calibration_tokens(&tokenizer, text, vocabulary)).transpose()?;
        Ok(Self { tokenizer_json, text, sampling, max_tokens, calibration })
    }
}

/// The ids under a config's `eos_token_id`.
fn stated_ends(config: &Settings) -> Result<Vec<u32>> {
    let ids = match config.or("eos_token_id", Ids::Several(Vec::new()))? {
        Ids::One(id) => vec![id],
        Ids::Several(ids) => ids,
    };
    Ok(ids.into_iter().filter_map(|id| u32::try_from(id).ok()).collect())
}

/// The [`RARE_FILES`] that a folder has, and that no usual file takes the place of.
pub(crate) fn rare_files_in_use(origin: &Origin) -> Result<Vec<&'static str>> {
    let mut files = Vec::new();
    for name in RARE_FILES.into_iter().filter(|name| origin.has_file(name)) {
        let is_used = match name {
            SENTENCEPIECE | ADDED_TOKENS => uses_sentencepiece(origin),
            PROCESSOR_TEMPLATE => {
                !origin.has_file(TEMPLATE)
                    && Settings::optional(origin, TOKENIZER_CONFIG)?
                        .find::<Value>("chat_template")?
                        .is_none()
            }
            _ => true,
        };
        files.extend(is_used.then_some(name));
    }
    Ok(files)
}

fn uses_sentencepiece(origin: &Origin) -> bool {
    origin.has_file(SENTENCEPIECE) && !origin.has_file(TOKENIZER)
}

/// A `tokenizer.model` is read as transformers' Llama tokenizer reads it, with that one's defaults.
fn with_sentencepiece_defaults(
    origin: &Origin,
    mut settings: Settings,
    special_tokens: &Settings,
) -> Settings {
    if uses_sentencepiece(origin) {
        settings = settings.with_default("add_bos_token", true);
        for (key, token) in [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")] {
            if !settings.mentions(key) && !special_tokens.mentions(key) {
                settings = settings.with_default(key, token);
            }
        }
    }
    settings
}

/// A folder's `tokenizer.json`, or one that is built from what it has instead.
fn tokenizer_json(
    origin: &Origin,
    family: &str,
    settings: &Settings,
    specials: &BTreeSet<String>,
    vocabulary: usize,
) -> Result<String> {
    if uses_sentencepiece(origin) {
        return sentencepiece::tokenizer_json(origin, settings, specials, vocabulary);
    }
    let path = origin.file(TOKENIZER);
    reserve_memory(origin, path.metadata().map_or(0, |file| file.len() as usize), vocabulary)?;
    let json = match origin.text(TOKENIZER)? {
        None if family == "opt" => gpt2(origin, specials)?,
        json => json,
    };
    let missing = "is missing, and so is tokenizer.model; transformers' `save_pretrained` writes \
                   it from other tokenizers";
    let json = json.ok_or_else(|| Error::checkpoint(&path, missing))?;
    Ok(with_declared_tokens(json, &added_tokens::declared(settings)?))
}

/// Checks that there is memory to read or build a `tokenizer.json` of this size, and to parse it.
fn reserve_memory(origin: &Origin, json_bytes: usize, tokens: usize) -> Result<()> {
    // The text is held twice while it is decoded. Each token has entries in a few tables.
    let bytes = 2 * json_bytes.min(MAX_TOKENIZER_BYTES) + 120 * tokens;
    origin.reserve_memory(bytes)
}

/// GPT-2's tokenizer from its two older files, which are all that OPT comes with.
fn gpt2(origin: &Origin, specials: &BTreeSet<String>) -> Result<Option<String>> {
    let (Some(ids), Some(merges)) = (origin.text(VOCABULARY)?, origin.text(MERGES)?) else {
        return Ok(None);
    };
    let invalid =
        |error| Error::checkpoint(&origin.file(VOCABULARY), format_args!("is wrong: {error}"));
    let ids: BTreeMap<String, u32> = serde_json::from_str(&ids).map_err(invalid)?;
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let controls = ids.iter().filter(|(token, _)| specials.contains(*token));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model = json!({"type": "BPE", "vocab": ids, "merges": Vec::from_iter(merges)});
    let added = Vec::from_iter(controls.map(|(token, &id)| AddedToken::new(id, token, true)));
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

fn named_tokens(settings: &Settings, fallback: &Settings) -> Result<BTreeMap<String, String>> {
    let mut tokens = BTreeMap::new();
    for role in ["bos", "eos", "unk", "sep", "pad", "cls", "mask"] {
        let name = format!("{role}_token");
        if let Some(token) = settings.find(&name)?.or(fallback.find(&name)?) {
            tokens.insert(name, Spelled::content(token));
        }
    }
    Ok(tokens)
}

/// transformers obeys these options of a generation config, and they change what a model writes.
fn notify_of_ignored_options(origin: &Origin, generation: &Settings) -> Result<()> {
    let is_set = |key: &str, neutral: f64| match generation.find(key) {
        Ok(Some(Value::Number(number))) => number.as_f64() != Some(neutral),
        Ok(Some(Value::Array(items))) => !items.is_empty(),
        Ok(Some(Value::String(_))) => true,
        _ => false,
    };
    let off_at_zero = [
        "bad_words_ids",
        "begin_suppress_tokens",
        "epsilon_cutoff",
        "eta_cutoff",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "sequence_bias",
        "stop_strings",
        "suppress_tokens",
    ];
    let off_at_one = ["num_beams", "typical_p"];
    let mut ignored = Vec::from_iter(off_at_zero.into_iter().filter(|key| is_set(key, 0.0)));
    ignored.extend(off_at_one.into_iter().filter(|key| is_set(key, 1.0)));
    if ignored.is_empty() {
        return Ok(());
    }
    let (file, ignored) = (origin.file(GENERATION_CONFIG), ignored.join(", "));
    origin.notify(&format!("{} sets options that are not applied: {ignored}", file.display()))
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
