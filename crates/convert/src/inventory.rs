//! Compares the tensors that a blueprint needs with those that its checkpoint has.

use std::collections::BTreeSet;

use crate::blueprint::{Blueprint, Expert, Layer, ShippedPredictor};
use crate::checkpoint::Checkpoint;
use crate::head::HEAD;
use crate::mapping::{Family, UnknownTensors};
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
    let mut unknown = Vec::from_iter(
        source.names().filter(|&name| !known.contains(name) && !is_harmless(family, name)),
    );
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
fn names(layer: &Layer) -> impl Iterator<Item = String> {
    let predictors = layer.ffn.experts.iter().flat_map(Expert::predictor_names);
    layer.views().map(|view| view.tensor.clone()).chain(predictors)
}
