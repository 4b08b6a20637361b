//! Decides whether a matrix keeps the checkpoint's blocks, or is rounded to another encoding.

use kernels::Encoding;

use crate::job::Weights;
use crate::quantize::{even_table, flat_4};
use crate::source::{Source, mxfp4};
use crate::view::View;

/// How a matrix will be stored.
#[derive(Clone, Copy)]
pub(super) struct EncodingChoice {
    pub encoding: Encoding,
    /// Whether the checkpoint's blocks keep their values. Such a matrix must not be scaled.
    pub keeps_blocks: bool,
}

/// How the file arranges a matrix's weights, which limits the blocks that it can keep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrangement {
    /// Panels, whose blocks run along the rows.
    Panels,
    /// The gate or up of a sparse FFN, some of whose rows are in bundles.
    BundledRows,
    /// The down of a sparse FFN. Some of its columns are in bundles, and the rest in panels.
    BundledColumns,
}

/// The one encoding of all of `views`, which is `wanted` unless they keep their blocks.
///
/// `source` is `None` if the checkpoint's types are not known, which means that they are floats.
pub(super) fn choose<'v>(
    source: Option<&dyn Source>,
    weights: Weights,
    views: impl Iterator<Item = &'v View> + Clone,
    wanted: Encoding,
    arrangement: Arrangement,
) -> EncodingChoice {
    let stored = |view: &View| {
        mxfp4::encoding_of(&view.tensor).or_else(|| source?.quantized_encoding(&view.tensor))
    };
    let mut exact = views.clone().map(|view| {
        let runs_alike = view.is_transposed == (arrangement == Arrangement::BundledColumns);
        stored(view)?.exact_encoding().filter(|_| runs_alike)
    });
    let first = exact.next().flatten();
    let shared = first.filter(|_| exact.all(|other| other == first));

    let is_q4_0 = |exact| exact == Encoding::q4(even_table());
    let can_keep = |&exact: &Encoding| match (weights, arrangement) {
        (Weights::Auto, Arrangement::Panels) => true,
        (Weights::Auto, Arrangement::BundledRows) => exact.suits_rows(),
        // A matrix that keeps its blocks costs the others on its input their column scales.
        (Weights::Q3 | Weights::Q4, _) => is_q4_0(exact) && wanted.bits() >= 4,
        // The columns that go into panels are rounded again, which only these two encodings suit.
        _ => is_q4_0(exact) || exact == Encoding::Q8,
    };
    if let Some(encoding) = shared.filter(can_keep) {
        return EncodingChoice { encoding, keeps_blocks: true };
    }
    // Rounding to 4 bits adds little to the error of weights that have fewer. A sparse FFN is read
    // from flash for every token, where 8 bits in place of 4 or 5 would nearly halve the speed.
    let least_bits_for_8 = if arrangement == Arrangement::Panels { 4 } else { 6 };
    let is_coarse = |view| stored(view).is_some_and(|own| own.block().is_under(least_bits_for_8));
    let takes_4_bits = weights == Weights::Auto && { views }.all(is_coarse);
    let encoding = if takes_4_bits { flat_4() } else { wanted };
    EncodingChoice { encoding, keeps_blocks: false }
}
