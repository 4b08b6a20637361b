//! Reads a GGUF file's tokenizer, chat templates and sampling defaults as llama.cpp does.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::added_tokens::AddedToken;
use super::pre_tokenizers::PreTokenizer;
use super::token_list::{Scheme, SpacePrefix, TokenKind, TokenList};
use crate::Result;
use crate::settings::Settings;
use crate::source::gguf::{Metadata, Number};
use crate::strings::Strings;

const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
/// GGUF's numbers for two of the [`TokenKind`]s.
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
/// Control tokens that end an answer even where the metadata does not say so. A family's
/// [`Markup`](super::markup::Markup) has the last word.
const ENDS: [&str; 5] = ["<|im_end|>", "<|eot_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"];

/// What a GGUF file has in place of a folder's text files.
pub(crate) struct GgufText {
    pub(super) tokens: TokenList,
    /// Under the keys of `tokenizer_config.json`.
    pub(super) tokenizer_config: Settings,
    /// Under the keys of `generation_config.json`.
    pub(super) generation_config: Settings,
}

/// What follows from `tokenizer.ggml.model`. The last three hold unless the file says otherwise.
struct TokenizerModel {
    scheme: Scheme,
    adds_bos: bool,
    bos: Option<i64>,
    eos: Option<i64>,
}

impl GgufText {
    /// Moves the vocabulary out of the `metadata` of the file at `path`.
    pub fn take(metadata: &mut Metadata, path: &Path, unnamed_pre_tokenizer: &str) -> Result<Self> {
        let spellings = metadata.take_strings("tokenizer.ggml.tokens")?;
        let count = spellings.len();
        let mut kinds = for_each_token(metadata, TOKEN_TYPES, count, NORMAL, Number::integer)?;
        let model = TokenizerModel::take(metadata, count, unnamed_pre_tokenizer)?;
        let id = |role: &str, default: Option<i64>| -> Result<Option<usize>> {
            let id = metadata.integer(&format!("tokenizer.ggml.{role}_token_id"))?.or(default);
            Ok(id.and_then(|id| usize::try_from(id).ok()).filter(|&id| id < count))
        };
        let (bos, eos) = (id("bos", model.bos)?, id("eos", model.eos)?);
        // Gemma 4 needs BOS, although its first GGUF files say that it has none.
        let adds_bos = flag(metadata, "tokenizer.ggml.add_bos_token", model.adds_bos)?
            || matches!(model.scheme, Scheme::Characters { .. });
        // A chat template can write BOS only if its spelling is matched whole.
        if let Some(bos) = bos.filter(|&bos| adds_bos && kinds[bos] == NORMAL) {
            kinds[bos] = CONTROL;
        }

        let spelled = |id: Option<usize>| id.map(|id| spellings.get(id));
        let mut templates = Vec::new();
        for (name, suffix) in [("default", ""), ("tool_use", ".tool_use")] {
            let template = metadata.text(&format!("tokenizer.chat_template{suffix}"))?;
            let template = template.filter(|template| !template.is_empty());
            templates.extend(template.map(|template| json!({"name": name, "template": template})));
        }
        let tokenizer_config = json!({
            "bos_token": spelled(bos),
            "eos_token": spelled(eos),
            "unk_token": spelled(id("unknown", None)?),
            "pad_token": spelled(id("padding", None)?),
            "add_bos_token": adds_bos,
            "added_tokens_decoder": stripping_tokens(metadata, &spellings, &kinds),
            "chat_template": templates,
        });

        let is_end = |&id: &usize| kinds[id] == CONTROL && ENDS.contains(&spellings.get(id));
        let stated_ends = id("eot", None)?.into_iter().chain(id("eom", None)?);
        let sampling = |key: &str| metadata.real(&format!("general.sampling.{key}"));
        let generation_config = json!({
            "eos_token_id": Vec::from_iter(stated_ends.chain((0..count).filter(is_end))),
            "do_sample": sampling("temp")?.is_some(),
            "temperature": sampling("temp")?,
            "top_k": sampling("top_k")?,
            "top_p": sampling("top_p")?,
            "min_p": sampling("min_p")?,
        });

        let kinds = kinds.iter().copied().map(TokenKind::numbered).collect();
        Ok(Self {
            tokens: TokenList { spellings, kinds, scheme: model.scheme },
            tokenizer_config: Settings::new(path, tokenizer_config),
            generation_config: Settings::new(path, generation_config),
        })
    }
}

impl TokenizerModel {
    fn take(metadata: &mut Metadata, tokens: usize, unnamed_pre_tokenizer: &str) -> Result<Self> {
        const KEY: &str = "tokenizer.ggml.model";
        match metadata.text(KEY)?.ok_or_else(|| metadata.lacks(KEY))? {
            "gpt2" => Self::take_byte_level(metadata, unnamed_pre_tokenizer),
            "llama" => Self::sentencepiece(metadata, tokens),
            "gemma4" => {
                let scheme = Scheme::Characters { merges: metadata.take_strings(MERGES)? };
                Ok(Self { scheme, adds_bos: true, bos: None, eos: None })
            }
            other => Err(metadata.unsupported(format_args!(
                "has a tokenizer of the kind '{}', not gpt2 (BPE), llama (SentencePiece) or \
                 gemma4; use the original checkpoint",
                other.escape_debug()
            ))),
        }
    }

    fn take_byte_level(metadata: &mut Metadata, unnamed_pre_tokenizer: &str) -> Result<Self> {
        let name = metadata.text("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
        let name = name.unwrap_or(unnamed_pre_tokenizer);
        let Some(PreTokenizer { patterns, whole_words, adds_bos }) = PreTokenizer::named(name)
        else {
            return Err(metadata.unsupported(format_args!(
                "has the pre-tokenizer '{}', and a guess could give wrong tokens; use the original \
                 checkpoint",
                name.escape_debug()
            )));
        };
        let merges = metadata.take_strings(MERGES)?;
        let scheme = Scheme::ByteLevel { merges, patterns, whole_words };
        Ok(Self { scheme, adds_bos, bos: None, eos: None })
    }

    fn sentencepiece(metadata: &Metadata, tokens: usize) -> Result<Self> {
        let score = |number: Number| Some(number.real() as f32);
        let scores = for_each_token(metadata, "tokenizer.ggml.scores", tokens, 0.0, score)?;
        let prefix = match flag(metadata, "tokenizer.ggml.add_space_prefix", true)? {
            true => SpacePrefix::Always,
            false => SpacePrefix::Never,
        };
        let scheme = Scheme::SentencePiece { scores, prefix };
        Ok(Self { scheme, adds_bos: true, bos: Some(1), eos: Some(2) })
    }
}

/// The added tokens that swallow the whitespace after them, by id. GGUF has no key for that, and
/// llama.cpp knows Phi-3, whose chat template depends on it, by the model's name.
fn stripping_tokens(
    metadata: &Metadata,
    spellings: &Strings,
    kinds: &[i64],
) -> BTreeMap<u32, AddedToken> {
    let name = metadata.text("general.name").ok().flatten().unwrap_or_default().to_lowercase();
    if !name.contains("phi-3") && !name.contains("phi3") {
        return BTreeMap::new();
    }
    let stripping = spellings.iter().zip(kinds).zip(0..).filter_map(|((spelling, &kind), id)| {
        let kind = TokenKind::numbered(kind);
        (kind.is_added() && !["<unk>", "<s>", "<|endoftext|>"].contains(&spelling)).then(|| {
            let plain = AddedToken::new(id, spelling, kind != TokenKind::UserDefined);
            (id, AddedToken { rstrip: true, ..plain })
        })
    });
    stripping.collect()
}

/// The list under `key`, which has a number for each of the `tokens`, or else `default` for each.
fn for_each_token<T: Clone>(
    metadata: &Metadata,
    key: &str,
    tokens: usize,
    default: T,
    convert: impl Fn(Number) -> Option<T>,
) -> Result<Vec<T>> {
    let Some(numbers) = metadata.numbers(key)? else { return Ok(vec![default; tokens]) };
    if numbers.len() != tokens {
        let why = format_args!("has {tokens} tokens, but {} `{key}`", numbers.len());
        return Err(metadata.damaged(why));
    }
    numbers.map(convert).collect::<Option<_>>().ok_or_else(|| metadata.wrong(key))
}

fn flag(metadata: &Metadata, key: &str, default: bool) -> Result<bool> {
    Ok(metadata.integer(key)?.map_or(default, |value| value != 0))
}
