//! One file for each family of models, with both of its spellings: transformers' and GGUF's.
//! Defaults are those of transformers' config classes.

mod bamboo;
mod falcon;
mod gemma4;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod granitemoe;
mod lfm2;
mod llama;
mod mistral;
mod mixtral;
mod nemotron_h;
mod olmoe;
mod opt;
mod phi3;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smallthinker;
mod smollm3;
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
    qwen3_5::FAMILY,
    qwen3_5::MOE_FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED_FAMILY,
    gpt_oss::FAMILY,
    lfm2::FAMILY,
    lfm2::MOE_FAMILY,
    nemotron_h::FAMILY,
    nemotron_h::MOE_FAMILY,
    glm4_moe_lite::FAMILY,
    granite::FAMILY,
    smollm3::FAMILY,
    phi3::FAMILY,
    olmoe::FAMILY,
    qwen2_moe::FAMILY,
];

#[cfg(test)]
mod tests {
    use super::FAMILIES;

    #[test]
    fn only_the_first_family_of_a_gguf_architecture_has_no_marker() {
        let mut seen = std::collections::BTreeSet::new();
        for (name, gguf) in FAMILIES.iter().filter_map(|own| Some((own.name, own.gguf.as_ref()?))) {
            assert_eq!(seen.insert(gguf.architecture), gguf.marker.is_none(), "{name}");
        }
    }
}
