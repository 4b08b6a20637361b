//! Reads a `tokenizer.json` into the stages that turn text into tokens.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, Encoding, Model, ModelWrapper, NormalizerWrapper,
    PostProcessor, PostProcessorWrapper, PreTokenizerWrapper, Token,
};

use super::bpe::{Bpe, ModelJson};
use super::tokenizer_json::TokenizerJson;
use super::version2;

/// A tokenizer's stages, in the order in which a text passes through them.
pub(super) struct Stages {
    /// Tokens that are matched whole, before any splitting.
    pub added: AddedVocabulary,
    pub normalizer: Option<NormalizerWrapper>,
    /// Cuts the text into words.
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub words: WordModel,
    /// The token that the file's post-processor puts before a text.
    pub inserted_bos: Option<u32>,
    /// The decoder's JSON as the `tokenizers` crate writes it, with defaults filled in.
    pub decoder: Value,
}

impl Stages {
    pub fn parse(json: &[u8]) -> tokenizers::Result<Self> {
        let mut file: TokenizerJson = serde_json::from_slice(json)?;
        let model: ModelJson = serde_json::from_str(file.model.get())?;
        match file.version.as_deref() {
            None | Some("1.0") => {}
            Some("2.0") => version2::respell(&mut file, model.byte_level.unwrap_or_default())?,
            Some(other) => Err(format!("it has version {other:?}; the known ones are 1.0, 2.0"))?,
        }
        let words = match model.bpe_size() {
            Some(size) => WordModel::Bpe(Bpe::parse(&model, size)?),
            None => {
                let mut other: ModelWrapper = serde_json::from_str(file.model.get())?;
                // The model's cache of words can reach 80 MB on each thread, and is never freed.
                other.resize_cache(0);
                WordModel::Other(other)
            }
        };
        let normalizer: Option<NormalizerWrapper> = stage(&file.normalizer)?;
        let mut added = AddedVocabulary::new();
        let tokens = file.added_tokens.map_or("[]", RawValue::get);
        added.add_tokens(
            serde_json::from_str::<Vec<AddedToken>>(tokens)?,
            &words,
            normalizer.as_ref(),
        )?;
        Ok(Self {
            added,
            normalizer,
            pre_tokenizer: stage(&file.pre_tokenizer)?,
            words,
            inserted_bos: stage(&file.post_processor)?.as_ref().and_then(inserted_bos),
            decoder: serde_json::to_value(stage::<DecoderWrapper>(&file.decoder)?)?,
        })
    }

    /// One more than the highest id.
    pub fn id_limit(&self) -> usize {
        let added = self.added.get_added_tokens_decoder().keys().max();
        let of_words = match &self.words {
            WordModel::Bpe(bpe) => bpe.id_limit(),
            other => other.get_vocab().into_values().max().map_or(0, |last| last as usize + 1),
        };
        of_words.max(added.map_or(0, |&last| last as usize + 1))
    }
}

fn stage<'a, T: Deserialize<'a>>(json: &'a Value) -> serde_json::Result<Option<T>> {
    Option::deserialize(json)
}

fn inserted_bos(post_processor: &PostProcessorWrapper) -> Option<u32> {
    let text = Encoding::from_tokens(vec![Token::new(0, "a".into(), (0, 1))], 0);
    let framed = post_processor.process(text, None, true).ok()?;
    (framed.get_special_tokens_mask().first() == Some(&1)).then(|| framed.get_ids()[0])
}

/// Turns one word into tokens.
pub(super) enum WordModel {
    Bpe(Bpe),
    /// Unigram and the like, from the `tokenizers` crate.
    Other(ModelWrapper),
}

impl Model for WordModel {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        match self {
            Self::Bpe(bpe) => bpe.tokenize(word),
            Self::Other(model) => model.tokenize(word),
        }
    }

    fn token_to_id(&self, spelling: &str) -> Option<u32> {
        match self {
            Self::Bpe(bpe) => bpe.id(spelling),
            Self::Other(model) => model.token_to_id(spelling),
        }
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        match self {
            Self::Bpe(bpe) => bpe.spelling(id).map(String::from),
            Self::Other(model) => model.id_to_token(id),
        }
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        match self {
            Self::Bpe(bpe) => {
                let entry = |id| Some((self.id_to_token(id)?, id));
                (0..bpe.id_limit() as u32).filter_map(entry).collect()
            }
            Self::Other(model) => model.get_vocab(),
        }
    }

    fn get_vocab_size(&self) -> usize {
        match self {
            Self::Bpe(bpe) => bpe.count(),
            Self::Other(model) => model.get_vocab_size(),
        }
    }

    // The trait asks for `save` and `get_trainer`, but the engine never saves or trains.

    fn save(&self, _: &Path, _: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("this tokenizer cannot be saved".into())
    }

    fn get_trainer(&self) -> TrainerWrapper {
        BpeTrainer::default().into()
    }
}
