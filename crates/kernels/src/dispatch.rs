//! The safe entry to every kernel: it checks the shapes, then picks the format and instruction set.
//!
//! A method that takes a closure is a thin wrapper around one that is not generic. Otherwise every
//! caller would compile the kernel again, for each format and each instruction set.

use half::f16;

use crate::activation::Activation;
use crate::attention::{
    self, KvPrecision, KvTile, LatentTile, MAX_QUERIES, Queries, TILE_POSITIONS, TileLayout,
};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{Encoding, with_format, with_row_format};
use crate::isa::{self, Isa, Sums};
use crate::matmul::{self, MAX_INPUTS, PanelSink, for_each_result};
use crate::matrix::Matrix;
use crate::recurrence::{self, Filter, ScanRule, ScanStep};
use crate::rows::{self, Interleaved, SPAN};
use crate::{axpy, vector};

/// The kernels of one instruction set. A value exists only if this CPU can run them.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Detected);

#[derive(Clone, Copy, Debug)]
enum Detected {
    #[cfg(target_arch = "x86_64")]
    Avx512(isa::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(isa::Avx2),
    #[cfg(target_arch = "aarch64")]
    I8mm(isa::I8mm),
    #[cfg(target_arch = "aarch64")]
    Dotprod(isa::Dotprod),
    #[cfg(target_arch = "aarch64")]
    Neon(isa::Neon),
    Scalar(isa::Scalar),
}

/// Evaluates `$body` with `$isa` bound to the instruction set, and with its features enabled.
macro_rules! dispatch {
    ($kernels:expr, $isa:ident => $body:expr) => {
        dispatch!($kernels, $isa => $body,
            [target_arch = "x86_64"] Avx512, [target_arch = "x86_64"] Avx2,
            [target_arch = "aarch64"] I8mm, [target_arch = "aarch64"] Dotprod,
            [target_arch = "aarch64"] Neon, [true] Scalar)
    };
    ($kernels:expr, $isa:ident => $body:expr, $([$($built:tt)+] $set:ident),+) => {
        match $kernels.0 {$(
            #[cfg($($built)+)]
            Detected::$set($isa) => $isa.enabled(
                #[inline(always)]
                || $body,
            ),
        )+}
    };
}

impl Kernels {
    /// Every set that this CPU runs, fastest first. The last is the scalar reference.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            isa::Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            isa::Avx2::detect().map(Detected::Avx2),
            #[cfg(target_arch = "aarch64")]
            isa::I8mm::detect().map(Detected::I8mm),
            #[cfg(target_arch = "aarch64")]
            isa::Dotprod::detect().map(Detected::Dotprod),
            #[cfg(target_arch = "aarch64")]
            isa::Neon::detect().map(Detected::Neon),
            Some(Detected::Scalar(isa::Scalar)),
        ]
        .into_iter()
        .flatten()
        .map(Self)
    }

    /// The fastest set that this CPU runs.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::scalar())
    }

    /// The portable reference.
    pub fn scalar() -> Self {
        Self(Detected::Scalar(isa::Scalar))
    }

    /// The instruction set's name.
    pub fn name(self) -> &'static str {
        dispatch!(self, isa => isa.name())
    }

    /// Does `rounds` of int8 multiply-adds that load and store nothing, and returns their number. Their
    /// rate is the core's limit. The scalar set does none.
    pub fn bare_products(self, rounds: usize) -> usize {
        dispatch!(self, isa => isa.bare_products(rounds))
    }

    /// Rounds `values` to int8, block by block.
    pub fn quantize(self, values: &[f32], blocks: &mut [Activation]) {
        assert_eq!(values.len(), blocks.len() * BLOCK);
        dispatch!(self, isa => {
            for (values, block) in values.as_chunks().0.iter().zip(blocks) {
                *block = isa.quantize(values);
            }
        })
    }

    /// Multiplies `weights` by each of up to [`MAX_INPUTS`] inputs: GEMV for one, GEMM for more.
    ///
    /// `sink(input, row, sums)` receives that input's products with rows `row..row + LANES`, in
    /// any order.
    pub fn multiply(
        self,
        weights: Matrix,
        inputs: &[&[Activation]],
        mut sink: impl FnMut(usize, usize, &[f32; LANES]),
    ) {
        self.multiply_panels(weights, inputs, &mut |panel, results| {
            // The caller's closure does float arithmetic, which gains from the set's features.
            dispatch!(self, _isa => for_each_result(
                inputs.len(),
                panel,
                results,
                #[inline(always)]
                |panel, input, sums| sink(input, panel * LANES, &sums.0),
            ))
        });
    }

    fn multiply_panels(self, weights: Matrix, inputs: &[&[Activation]], sink: PanelSink<Sums>) {
        assert!(inputs.len() <= MAX_INPUTS);
        assert!(inputs.iter().all(|input| input.len() * BLOCK == weights.columns()));
        with_format!(weights.encoding, format => {
            dispatch!(self, isa => matmul::multiply(isa, format, weights, inputs, sink))
        });
    }

    /// Passes `sink(row, input, product)` the dot product of each row with each input, in any order.
    ///
    /// Here and in [`Self::add_rows`], `encoding` must [suit rows](Encoding::suits_rows).
    pub fn dot_rows(
        self,
        encoding: Encoding,
        rows: &[&[u8]],
        inputs: &[&[Interleaved]],
        mut sink: impl FnMut(usize, usize, f32),
    ) {
        self.multiply_rows(encoding, rows, inputs, &mut |row, products| {
            for_each_result(inputs.len(), row, products, |row, input, &dot| sink(row, input, dot));
        });
    }

    fn multiply_rows(
        self,
        encoding: Encoding,
        rows: &[&[u8]],
        inputs: &[&[Interleaved]],
        sink: PanelSink<f32>,
    ) {
        let spans = inputs[0].len();
        assert!(spans > 0 && inputs.len() <= MAX_INPUTS && inputs.iter().all(|i| i.len() == spans));
        assert!(rows.iter().all(|row| row.len() == encoding.row_bytes(spans * SPAN)));
        with_row_format!(encoding, format => {
            dispatch!(self, isa => rows::dot(isa, format, rows, inputs, sink))
        }, _ => panic!("single rows cannot have {encoding:?}"));
    }

    /// Adds each row, times its factor, to `sums`, which has whole spans.
    ///
    /// The factors are rounded to 8 bits in groups of consecutive rows, like any matrix's input.
    pub fn add_rows(self, encoding: Encoding, rows: &[&[u8]], factors: &[f32], sums: &mut [f32]) {
        assert!(!rows.is_empty() && factors.len() == rows.len());
        assert!(!sums.is_empty() && sums.len().is_multiple_of(SPAN));
        assert!(rows.iter().all(|row| row.len() == encoding.row_bytes(sums.len())));
        with_row_format!(encoding, format => {
            dispatch!(self, isa => axpy::add(isa, format, rows, factors, sums))
        }, _ => panic!("single rows cannot have {encoding:?}"));
    }

    /// Stores the key and value of the tile's `slot`-th position. Either precision saturates at f16's
    /// range, and the result is whether they were within that range.
    ///
    /// Here and below, a tile has at least the layout's `bytes()`, and is aligned to 4 bytes.
    pub fn store_kv(
        self,
        layout: KvTile,
        tile: &mut [u8],
        slot: usize,
        key: &[f32],
        value: &[f32],
    ) -> bool {
        assert!(slot < TILE_POSITIONS && key.len() == layout.head_dim && value.len() == key.len());
        let tile = &mut tile[..layout.bytes()];
        layout.store(self, tile, slot, key, value)
    }

    /// [`Self::store_kv`] for a latent cache. `row` has [`LatentTile::row_width`] floats, and the
    /// padding of both its parts must be zero.
    pub fn store_latent(
        self,
        layout: LatentTile,
        tile: &mut [u8],
        slot: usize,
        row: &[f32],
    ) -> bool {
        assert!(slot < TILE_POSITIONS && row.len() == layout.row_width());
        let tile = &mut tile[..layout.bytes()];
        layout.store(self, tile, slot, row)
    }

    /// See [`attention::round_to_codes`].
    pub(crate) fn round_to_codes(
        self,
        values: &[f32],
        width: usize,
        codes: &mut [i8],
        stride: usize,
    ) -> f32 {
        dispatch!(self, isa => attention::round_to_codes(isa, values, width, codes, stride))
    }

    /// Attention over one KV head's cache, of which `tile(n)` starts at `n * TILE_POSITIONS`.
    ///
    /// Queries and `outputs` have rows of [`KvTile::value_width`] floats.
    pub fn attend<'a>(
        self,
        layout: KvTile,
        queries: Queries,
        tile: &dyn Fn(usize) -> &'a [u8],
        outputs: &mut [f32],
    ) {
        self.attend_in(layout, queries, tile, outputs);
    }

    /// [`Self::attend`] over a latent cache. Queries have [`LatentTile::row_width`] floats, and
    /// outputs [`LatentTile::value_width`].
    pub fn attend_latent<'a>(
        self,
        layout: LatentTile,
        queries: Queries,
        tile: &dyn Fn(usize) -> &'a [u8],
        outputs: &mut [f32],
    ) {
        self.attend_in(layout, queries, tile, outputs);
    }

    fn attend_in<'a>(
        self,
        layout: impl TileLayout,
        queries: Queries,
        tile: &dyn Fn(usize) -> &'a [u8],
        outputs: &mut [f32],
    ) {
        let Queries { ref rows, visible, window, sinks } = queries;
        assert!(visible.len() <= MAX_QUERIES && visible.is_sorted() && !visible.contains(&0));
        assert!(window > 0 && (sinks.is_empty() || sinks.len() == visible.len()));
        assert_eq!(rows.len(), visible.len() * layout.query_width());
        assert_eq!(outputs.len(), visible.len() * layout.output_width());
        match layout.precision() {
            KvPrecision::F16 => {
                dispatch!(self, isa => attention::attend::<_, f16>(isa, layout, queries, tile, outputs))
            }
            KvPrecision::Q8 => {
                dispatch!(self, isa => attention::attend::<_, i8>(isa, layout, queries, tile, outputs))
            }
        }
    }

    /// Replaces one token's `values` by the filter's outputs. `history` has the inputs of the
    /// `taps - 1` tokens before it, the oldest first, and moves on by one token.
    pub fn convolve(self, filter: Filter, history: &mut [f32], values: &mut [f32]) {
        assert!(values.len().is_multiple_of(LANES) && filter.stride.is_multiple_of(LANES));
        assert_eq!(history.len() + values.len(), filter.taps * values.len());
        dispatch!(self, isa => recurrence::convolve(isa, filter, history, values))
    }

    /// Takes one head's `state` through `steps`, of which there is at least one. The state has a
    /// row for each value of a key. Its rows, and a step's row of `outputs`, are padded to vectors.
    ///
    /// Given an `earlier` state, it starts from that one, and `state` is only written.
    pub fn scan(
        self,
        rule: ScanRule,
        earlier: Option<&[f32]>,
        state: &mut [f32],
        steps: &[ScanStep],
        outputs: &mut [f32],
    ) {
        let width = steps[0].value.len().next_multiple_of(LANES);
        assert!(state.len() == steps[0].key.len() * width && outputs.len() == steps.len() * width);
        assert!(earlier.is_none_or(|earlier| earlier.len() == state.len()));
        match rule {
            ScanRule::Add => {
                dispatch!(self, isa => recurrence::scan::<_, false>(isa, earlier, state, steps, outputs))
            }
            ScanRule::Delta => {
                dispatch!(self, isa => recurrence::scan::<_, true>(isa, earlier, state, steps, outputs))
            }
        }
    }

    /// RMS normalization of a vector whose first `width` values are real and the rest zero.
    pub fn rms_norm(self, x: &[f32], gains: &[f32], width: usize, epsilon: f32, out: &mut [f32]) {
        assert!(x.len().is_multiple_of(LANES) && gains.len() == x.len() && out.len() == x.len());
        dispatch!(self, isa => vector::rms_norm(isa, x, gains, width, epsilon, out))
    }

    /// Like [`Self::rms_norm`], but about the vector's mean, and with biases.
    pub fn layer_norm(
        self,
        x: &[f32],
        [gains, biases]: [&[f32]; 2],
        (width, epsilon): (usize, f32),
        out: &mut [f32],
    ) {
        assert!(x.len().is_multiple_of(LANES) && out.len() == x.len());
        assert!(gains.len() == x.len() && biases.len() == x.len());
        dispatch!(self, isa => vector::layer_norm(isa, x, gains, biases, width, epsilon, out))
    }

    /// Replaces each value `x` by `x` times the chance that a standard normal is below it.
    pub fn gelu(self, values: &mut [f32]) {
        assert!(values.len().is_multiple_of(LANES));
        dispatch!(self, isa => vector::gelu(isa, values))
    }

    /// Replaces each value `x` by `x / (1 + exp(-x))`.
    pub fn silu(self, values: &mut [f32]) {
        assert!(values.len().is_multiple_of(LANES));
        dispatch!(self, isa => vector::silu(isa, values))
    }

    /// Replaces each value `x` by `sigmoid(slope * x)`.
    pub fn sigmoid(self, values: &mut [f32], slope: f32) {
        assert!(values.len().is_multiple_of(LANES));
        dispatch!(self, isa => vector::sigmoid(isa, values, slope))
    }

    /// Replaces each value `x` by `x * sigmoid(linear * x + cubic * x^3)`.
    pub fn swish(self, values: &mut [f32], linear: f32, cubic: f32) {
        assert!(values.len().is_multiple_of(LANES));
        dispatch!(self, isa => vector::swish(isa, values, linear, cubic))
    }

    /// [`Self::gelu`] in its approximation by tanh, which is a sigmoid in another scale.
    pub fn gelu_tanh(self, values: &mut [f32]) {
        /// The root of 8 / pi.
        const SLOPE: f32 = 1.595_769;
        self.swish(values, SLOPE, 0.044_715 * SLOPE);
    }

    /// The dot product of half-precision weights with `x`.
    pub fn dot_f16(self, weights: &[f16], x: &[f32]) -> f32 {
        assert!(x.len().is_multiple_of(BLOCK) && weights.len() == x.len());
        dispatch!(self, isa => vector::dot_f16(isa, weights, x))
    }

    /// Replaces each value by `exp((value - shift) * scale)`.
    pub fn exp(self, values: &mut [f32], shift: f32, scale: f32) {
        assert!(values.len().is_multiple_of(LANES));
        dispatch!(self, isa => vector::exp_shifted(isa, values, shift, scale))
    }
}
