//! What becomes of a source that is already quantized, and what the user is told of that.

use std::collections::{BTreeMap, BTreeSet};

use engine::format::Header;

use crate::Result;
use crate::blueprint::Blueprint;
use crate::description::Description;
use crate::job::Weights;
use crate::origin::Origin;
use crate::source::gguf::Gguf;
use crate::source::{Source, SourceEncoding, mxfp4};
use crate::view::View;

/// What `weights` comes to for this checkpoint. `Auto` stays itself if any tensor is quantized, and
/// is `Q4` otherwise. This reads a config or a GGUF file's headers, and no weights.
pub fn resolve_weights(origin: &Origin, weights: Weights) -> Result<Weights> {
    match weights {
        Weights::Auto => Ok(resolve(&Description::read(*origin)?, weights)),
        chosen => Ok(chosen),
    }
}

pub(crate) fn resolve(description: &Description, weights: Weights) -> Weights {
    let is_quantized = description.gguf.as_ref().is_some_and(Gguf::has_quantized_tensors)
        || mxfp4::is_declared(&description.config);
    if weights == Weights::Auto && !is_quantized { Weights::Q4 } else { weights }
}

/// How many of the model's weights a quantized checkpoint has in each type. A folder's floats are
/// left out, because their type is not known before they are fetched.
pub(crate) fn source_types(gguf: Option<&Gguf>, blueprint: &Blueprint) -> BTreeMap<String, u64> {
    let (gguf, mut counts) = (gguf.filter(|gguf| gguf.has_quantized_tensors()), BTreeMap::new());
    for view @ View { tensor, .. } in blueprint.views() {
        if let Some(encoding) =
            gguf.and_then(|own| own.encoding(tensor)).or(mxfp4::encoding_of(tensor))
        {
            *counts.entry(encoding.name().into()).or_default() += view.weights();
        }
    }
    counts
}

/// What to tell the user if quantized weights are rounded again in a file like `outline`.
pub(crate) fn second_rounding_notice(
    gguf: &Gguf,
    blueprint: &Blueprint,
    outline: &Header,
    weights: Weights,
) -> Option<String> {
    let label = &gguf.metadata.label;
    let has_bundles = outline.experts().any(|expert| expert.cold.is_some());
    match weights {
        Weights::Auto => {
            let types = Vec::from_iter(types_not_kept(gguf, blueprint, outline)).join(" and ");
            let why = match has_bundles {
                true => {
                    "a sparse FFN's neurons are stored one by one; they are rounded to 4 bits, or \
                     to 8 if they have 6 or more; `weights=\"q8\"` loses less, in a larger file"
                }
                false => {
                    "no layout holds them as they are; they are rounded to 8 bits, or to 4 if they \
                     have fewer, which costs little quality"
                }
            };
            (!types.is_empty()).then(|| {
                format!(
                    "some of the {types} matrices in {label} cannot keep their blocks, because {why}"
                )
            })
        }
        Weights::Q8 => None,
        _ => {
            // Weights that are in fewer than 6 bits already lose noticeably. Q4_0 is kept.
            let is_harmed = |own: &&SourceEncoding| own.block().is_under(6) && own.name() != "Q4_0";
            let encoding = gguf.main_encoding().filter(is_harmed)?;
            let remedy = match has_bundles {
                true => "a Q8_0 or F16 file gives a better model",
                false => "`weights=\"auto\"` keeps its values",
            };
            Some(format!(
                "{label} is already in {encoding}, and rounding it to {weights} as well costs some \
                 quality; {remedy}"
            ))
        }
    }
}

/// The quantized types of the matrices that `outline` has in another encoding than their own.
fn types_not_kept<'a>(
    gguf: &'a Gguf,
    blueprint: &Blueprint,
    outline: &Header,
) -> BTreeSet<&'a str> {
    let quantized = |view: &View| gguf.quantized_encoding(&view.tensor);
    let hosted =
        blueprint.views().filter_map(quantized).filter(|own| own.exact_encoding().is_none());
    let mut types = BTreeSet::from_iter(hosted.map(SourceEncoding::name));
    for (layer, stored) in blueprint.layers.iter().zip(&outline.layers) {
        for (index, expert) in layer.ffn.experts.iter().enumerate() {
            let views = [Some(&expert.gate), expert.up.as_ref(), Some(&expert.down)];
            for (view, encoding) in views.into_iter().zip(stored.ffn.formats_of(index).encodings())
            {
                let differs = |own: &&SourceEncoding| own.exact_encoding() != Some(encoding);
                types.extend(view.and_then(quantized).filter(differs).map(SourceEncoding::name));
            }
        }
    }
    types
}
