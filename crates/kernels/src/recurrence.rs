//! The recurrences of mixers without attention: a short convolution, and a matrix that is scanned.
//!
//! Both take one token after another, whatever the batch. A chunked scan would be faster in prefill,
//! but it rounds differently, and prefill and decode must give the same bits.

use crate::blocks::LANES;
use crate::isa::Isa;

/// A causal convolution of each of some channels with taps of its own.
#[derive(Clone, Copy)]
pub struct Filter<'a> {
    /// From the first of the channels: a row for each tap, the oldest first, and a row of biases.
    pub weights: &'a [f32],
    /// The distance between two rows of `weights`.
    pub stride: usize,
    /// The number of taps.
    pub taps: usize,
}

/// Replaces one token's `values` by the filter's outputs. `history` has the inputs of the
/// `taps - 1` tokens before it, the oldest first, and moves on by one token.
#[inline(always)]
pub(crate) fn convolve(isa: impl Isa, filter: Filter, history: &mut [f32], values: &mut [f32]) {
    let (weights, stride) = (filter.weights.as_chunks().0, filter.stride / LANES);
    let (history, values) = (history.as_chunks_mut().0, values.as_chunks_mut().0);
    let (vectors, newest) = (values.len(), filter.taps - 1);
    for (vector, values) in values.iter_mut().enumerate() {
        let mut input = *values;
        let biases = isa.load(&weights[filter.taps * stride + vector]);
        let mut sum =
            isa.fma(isa.load(&input), isa.load(&weights[newest * stride + vector]), biases);
        for tap in (0..newest).rev() {
            std::mem::swap(&mut input, &mut history[tap * vectors + vector]);
            sum = isa.fma(isa.load(&input), isa.load(&weights[tap * stride + vector]), sum);
        }
        *values = isa.unload(sum);
    }
}

/// What a token writes into a head's state `S`, after `S` has decayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScanRule {
    /// Mamba-2's rule: `S += strength * key * value`, as an outer product.
    Add,
    /// The delta rule, which corrects what the key recalls: `S += strength * key * (value - key S)`.
    Delta,
}

/// One token's inputs to one head. Its output is `query S`, once it has written to `S`.
#[derive(Clone, Copy, Default)]
pub struct ScanStep<'a> {
    /// One value for each row of the state.
    pub query: &'a [f32],
    /// One value for each row of the state.
    pub key: &'a [f32],
    /// One value for each column of the state.
    pub value: &'a [f32],
    /// Multiplies the state first.
    pub decay: f32,
    /// Multiplies what is written.
    pub strength: f32,
}

/// Takes a head through `steps`, and gives each a padded row of `outputs`. It starts from `earlier`
/// or, without that, from `state`, and ends in `state`.
///
/// Columns never meet, so the state is stored as one vector of columns after another. A few of those
/// stay in the L1 cache through all the steps.
#[inline(always)]
pub(crate) fn scan<I: Isa, const DELTA: bool>(
    isa: I,
    earlier: Option<&[f32]>,
    state: &mut [f32],
    steps: &[ScanStep],
    outputs: &mut [f32],
) {
    let earlier = earlier.map(|earlier| earlier.as_chunks().0);
    let (state, outputs) = (state.as_chunks_mut().0, outputs.as_chunks_mut().0);
    let (vectors, mut first) = (steps[0].value.len().div_ceil(LANES), 0);
    while 8 <= I::ACCUMULATORS && first + 4 <= vectors {
        scan_columns::<I, 4, DELTA>(isa, first, earlier, state, steps, outputs);
        first += 4;
    }
    while first + 2 <= vectors {
        scan_columns::<I, 2, DELTA>(isa, first, earlier, state, steps, outputs);
        first += 2;
    }
    if first < vectors {
        scan_columns::<I, 1, DELTA>(isa, first, earlier, state, steps, outputs);
    }
}

/// [`scan`] for `C` vectors of columns, from the `first`.
///
/// The delta rule first needs what a step's key recalls. That is summed while the state is written
/// by the step before, or is copied from `earlier`, so each step is one sweep of the state.
#[inline(always)]
fn scan_columns<I: Isa, const C: usize, const DELTA: bool>(
    isa: I,
    first: usize,
    earlier: Option<&[[f32; LANES]]>,
    state: &mut [[f32; LANES]],
    steps: &[ScanStep],
    outputs: &mut [[f32; LANES]],
) {
    let (height, vectors) = (steps[0].key.len(), outputs.len() / steps.len());
    let mut parts = state[first * height..].chunks_exact_mut(height);
    let columns: [_; C] = std::array::from_fn(|_| parts.next().expect("the state has them"));
    let earlier = earlier
        .map(|all| -> [_; C] { std::array::from_fn(|c| &all[(first + c) * height..][..height]) });
    let mut recalled = [isa.splat(0.0); C];
    for (row, &key) in steps[0].key.iter().enumerate() {
        for c in 0..C {
            if let Some(earlier) = earlier {
                isa.prefetch(&earlier[c][row], size_of_val(earlier[c]).cast_signed() * C as isize);
                columns[c][row] = earlier[c][row];
            }
            if DELTA {
                recalled[c] = isa.fma(isa.splat(key), isa.load(&columns[c][row]), recalled[c]);
            }
        }
    }
    for (index, (step, outputs)) in steps.iter().zip(outputs.chunks_exact_mut(vectors)).enumerate()
    {
        let (query, key) = (&step.query[..height], &step.key[..height]);
        let next_key = &steps.get(index + 1).unwrap_or(step).key[..height];
        let (decay, mut written) = (isa.splat(step.decay), recalled);
        for c in 0..C {
            let value = isa.load(&padded_vector(&step.value[(first + c) * LANES..]));
            let change = isa.sub(value, isa.mul(decay, recalled[c]));
            written[c] = isa.mul(change, isa.splat(step.strength));
        }
        let mut read = [isa.splat(0.0); C];
        recalled = read;
        for row in 0..height {
            for c in 0..C {
                let decayed = isa.mul(decay, isa.load(&columns[c][row]));
                let held = isa.fma(isa.splat(key[row]), written[c], decayed);
                columns[c][row] = isa.unload(held);
                read[c] = isa.fma(isa.splat(query[row]), held, read[c]);
                if DELTA {
                    recalled[c] = isa.fma(isa.splat(next_key[row]), held, recalled[c]);
                }
            }
        }
        for c in 0..C {
            outputs[first + c] = isa.unload(read[c]);
        }
    }
}

/// The first vector of `values`, padded with zeros if there are fewer.
#[inline(always)]
fn padded_vector(values: &[f32]) -> [f32; LANES] {
    values.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0.0; LANES];
        padded[..values.len()].copy_from_slice(values);
        padded
    })
}
