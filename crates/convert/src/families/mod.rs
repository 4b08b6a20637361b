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
