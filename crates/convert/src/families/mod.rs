//! One file for each family of models, with both of its spellings: transformers' and GGUF's.
//! Defaults are those of transformers' config classes.

mod bamboo;
mod falcon;
mod granitemoe;
mod llama;
mod mistral;
mod mixtral;
mod opt;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod smallthinker;
mod turbosparsemixtral;

use crate::mapping::Family;

/// Of the families that fit a GGUF file, the last is taken.
pub(crate) static FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    granitemoe::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    opt::FAMILY,
    falcon::FAMILY,
    llama::SPARSE_FAMILY,
    bamboo::FAMILY,
    turbosparsemixtral::FAMILY,
    smallthinker::FAMILY,
];
