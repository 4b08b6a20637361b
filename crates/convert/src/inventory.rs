//! Compares the tensors that a blueprint needs with those that its checkpoint has.

use std::collections::BTreeSet;

use crate::blueprint::{Blueprint, Expert, Layer, ShippedPredictor};
use crate::checkpoint::Checkpoint;
use crate::head::HEAD;
use crate::mapping::{Family, UnknownTensors};
use crate::view::View;
use crate::{Error, Result, adapter};

/// Checks that `checkpoint` has every tensor that `blueprint` needs, and none that would be left
/// out unnoticed.
pub(crate) fn check_names(
    family: &Family,
    checkpoint: &Checkpoint,
    blueprint: &Blueprint,
) -> Result<()> {
    let (source, origin) = (&checkpoint.source, checkpoint.source.origin());
    let outer = blueprint.outer_views().map(|view| view.tensor.clone());
    let known: BTreeSet<_> = outer.chain(blueprint.layers.iter().flat_map(names)).collect();
    adapter::refuse_tensors(source.names())?;
    let is_unused = |name: &str| blueprint.unused.iter().any(|prefix| name.starts_with(prefix));
    let mut unknown =
        Vec::from_iter(source.names().filter(|&name| {
            !known.contains(name) && !is_unused(name) && !is_harmless(family, name)
        }));
    // A GGUF file has only the tensors that its model uses.
    let refuses_any = origin.is_gguf() || family.unknown_tensors == UnknownTensors::Refuse;
    let matters = |name: &&str| refuses_any || name.contains("predictor");
    unknown.sort_by_key(|name| !matters(name));
    let first = unknown[..unknown.len().min(6)].join(", ").escape_debug().to_string();
    let listed = format!("{} tensors are not understood: {first}", unknown.len());
    match blueprint.views().map(|view| &view.tensor).find(|name| !checkpoint.has(name)) {
        Some(name) if name == HEAD && unknown.is_empty() => Err(Error::checkpoint(
            origin.path,
            format_args!(
                "lacks the tensor {HEAD}; if its embedding table is its head too, set \
                     `tie_word_embeddings` in config.json"
            ),
        )),
        Some(name) if unknown.is_empty() => Err(source.lacks(name)),
        Some(name) => Err(Error::Unsupported(format!("{}, and {listed}", source.lacks(name)))),
        None if unknown.is_empty() => Ok(()),
        None if matters(&unknown[0]) => Err(Error::Unsupported(listed)),
        None => origin.notify(&format!(
            "in {}, {listed}; they are left out, so answers may differ from the original's",
            origin.path.display()
        )),
    }
}

/// Fetches a layer's tensors, and checks their shapes.
pub(crate) fn check_layer(checkpoint: &Checkpoint, layer: &Layer) -> Result<()> {
    for expert in &layer.ffn.experts {
        if let Some(ShippedPredictor { narrow, widen }) = expert.shipped_predictor(checkpoint)? {
            checkpoint.check(&narrow)?;
            checkpoint.check(&widen)?;
        }
    }
    layer.views().try_for_each(|view| checkpoint.check(view))
}

/// The shards that none of `layers` needs.
pub(crate) fn shards_unused_by<'a>(
    checkpoint: &'a Checkpoint,
    layers: &[Layer],
) -> BTreeSet<&'a str> {
    checkpoint.shards_without(layers.iter().flat_map(names))
}

/// Whether a tensor that no blueprint names can be left out without changing the model.
fn is_harmless(family: &Family, name: &str) -> bool {
    // Older versions of transformers saved these buffers, which follow from the config.
    const BUFFERS: [&str; 5] =
        [".inv_freq", ".cos_cached", ".sin_cached", ".position_ids", ".masked_bias"];
    // A tied model's head is compared with its table later.
    name == HEAD
        || family.ignored.iter().any(|part| name.contains(part))
        || BUFFERS.iter().any(|buffer| name.ends_with(buffer))
}

/// The tensors that a layer needs, and those of the predictors that it may have.
pub(crate) fn names(layer: &Layer) -> impl Iterator<Item = String> {
    let predictors = layer.ffn.experts.iter().filter_map(Expert::predictor_names).flatten();
    layer.views().flat_map(View::tensors).chain(predictors)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;
    use crate::Origin;
    use crate::families::FAMILIES;
    use crate::mapping::Scope;
    use crate::settings::Settings;
    use crate::source::{Shards, Source, StoredTensor};

    /// A folder of which only the index is known.
    struct Index(Shards<'static>, Vec<String>);

    impl Source for Index {
        fn shards(&self) -> &Shards<'_> {
            &self.0
        }

        fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
            Box::new(self.1.iter().map(String::as_str))
        }

        fn shard_of(&self, tensor: &str) -> Option<&str> {
            self.names().any(|name| name == tensor).then_some("model.safetensors")
        }

        fn describe(&self, tensor: &str) -> Result<StoredTensor> {
            panic!("checking names must fetch no shard, but asked for {tensor}")
        }
    }

    /// Checks a folder that has a Llama's tensors and one `extra`, as a checkpoint of `family`.
    fn check_with(family: &Family, extra: &str) -> Result<()> {
        let (folder, config) = (
            Path::new("folder"),
            json!({
                "hidden_size": 32, "intermediate_size": 32, "vocab_size": 32,
                "num_attention_heads": 2, "num_hidden_layers": 1,
            }),
        );
        let blueprint = (family.blueprint)(&Settings::new(folder, config), &Scope::root(None))?;
        let names = blueprint.views().map(|view| view.tensor.clone()).chain([extra.into()]);
        let source = Box::new(Index(Shards::new(Origin::folder(folder)), names.collect()));
        check_names(family, &Checkpoint { source }, &blueprint)
    }

    #[test]
    fn a_new_family_refuses_every_tensor_that_it_does_not_list() {
        let llama = &FAMILIES[0];
        let new = Family { ignored: &["visual."], ..Family::new("new", "New", llama.blueprint) };
        assert!(check_with(llama, "model.layers.0.sinks").is_ok());
        assert!(check_with(&new, "model.visual.patches.weight").is_ok());
        let refusal = check_with(&new, "model.layers.0.sinks").unwrap_err().to_string();
        assert!(refusal.ends_with("not understood: model.layers.0.sinks"), "{refusal}");
    }
}
