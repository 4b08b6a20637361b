//! AVX2 with FMA and F16C. A panel is handled as two sides of eight rows.

mod axpy;

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use crate::axpy::{Factors, SpanSums, Terms};
use crate::blocks::{Activation, BLOCK, Block4, Block8, LANES, Operand, Table};
use crate::isa::{Isa, Panel, Sums};
use crate::scalar::activation_scale;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Runs instructions of the set whose method this appears in.
macro_rules! detected {
    ($instructions:expr) => {
        // SAFETY: the method's `self` comes only from `detect`, which found the instructions.
        unsafe { $instructions }
    };
}
pub(crate) use detected;

macro_rules! lanewise {
    ($($method:ident($($operand:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $method(self, $($operand: Vector),+) -> Vector {
            detected!([$intrinsic($($operand[0]),+), $intrinsic($($operand[1]),+)])
        }
    )+};
}

type Vector = [__m256; 2];

impl Isa for Avx2 {
    type Vector = Vector;
    const ACCUMULATORS: usize = 4;

    fn name(self) -> &'static str {
        "avx2"
    }

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        detected!(run(body))
    }

    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        detected!(quantize(values))
    }

    #[inline(always)]
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors {
        detected!(axpy::quantize_lanes(rows))
    }

    #[inline(always)]
    fn gemv_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        input: &[Operand<N>],
    ) -> Sums {
        detected!(gemv(&Q4::new(table), panel, input))
    }

    #[inline(always)]
    fn gemv_q8<const N: usize>(self, panel: Panel<Block8>, input: &[Operand<N>]) -> Sums {
        detected!(gemv(&Q8, panel, input))
    }

    #[inline(always)]
    fn gemm_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        detected!(gemm(&Q4::new(table), panel, inputs, sums))
    }

    #[inline(always)]
    fn gemm_q8<const N: usize>(
        self,
        panel: Panel<Block8>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        detected!(gemm(&Q8, panel, inputs, sums))
    }

    #[inline(always)]
    fn axpy_q4(self, table: Table, terms: &Terms<Block4>, strip: usize, sums: &mut SpanSums) {
        detected!(axpy::q4(Q4::new(table).table, terms, strip, sums));
    }

    #[inline(always)]
    fn axpy_q8(self, terms: &Terms<Block8>, strip: usize, sums: &mut SpanSums) {
        detected!(axpy::q8(terms, strip, sums));
    }

    #[inline(always)]
    fn prefetch<B>(self, block: &B, distance: isize) {
        detected!(prefetch(block, distance));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [detected!(_mm256_set1_ps(value)); 2]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Vector {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        let [low, high]: [__m128i; 2] = cast(*values);
        detected!([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
    }

    #[inline(always)]
    fn unload(self, vector: Vector) -> [f32; LANES] {
        cast(vector)
    }

    lanewise! {
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        mul(a, b) = _mm256_mul_ps;
        div(a, b) = _mm256_div_ps;
        max(a, b) = _mm256_max_ps;
        min(a, b) = _mm256_min_ps;
        fma(a, b, c) = _mm256_fmadd_ps;
        low_bits_to_exponent(a) = low_bits_to_exponent;
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_bits_to_exponent(a: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn quantize(values: &[f32; BLOCK]) -> Activation {
    let values: [__m256; 4] = cast(*values);
    let mut peak = _mm256_setzero_si256();
    for values in values {
        let magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0), values);
        peak = _mm256_max_epi32(peak, _mm256_castps_si256(magnitudes));
    }
    let peak = cast::<_, [u32; 8]>(peak).into_iter().fold(0, u32::max);
    let (scale, factor) = activation_scale(f32::from_bits(peak));

    let round = |i: usize| _mm256_cvtps_epi32(_mm256_mul_ps(values[i], _mm256_set1_ps(factor)));
    let words = [_mm256_packs_epi32(round(0), round(1)), _mm256_packs_epi32(round(2), round(3))];
    // Packing works within 128-bit halves, which shuffles the groups of four.
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    let codes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(words[0], words[1]), order);
    let codes = _mm256_max_epi8(codes, _mm256_set1_epi8(-127));

    let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(Table::LIMIT), codes);
    let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b01_00_11_10>(pairs));
    let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b10_11_00_01>(pairs));
    let pairs: [[i16; 2]; 8] = cast(_mm256_sub_epi16(_mm256_setzero_si256(), pairs));
    Activation::new(cast(codes), scale, [pairs[0], pairs[4]])
}

#[inline]
#[target_feature(enable = "sse")]
pub(crate) fn prefetch<B>(block: &B, distance: isize) {
    let ahead = std::ptr::from_ref(block).cast::<i8>().wrapping_offset(distance);
    for line in 0..size_of::<B>().div_ceil(64) {
        _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(64 * line));
    }
}

/// The table's entries for the low halves of `codes`, or for the high ones if `half` is 1.
#[inline]
#[target_feature(enable = "avx2")]
fn look_up(table: __m256i, codes: __m256i, half: usize) -> __m256i {
    let codes = if half == 0 { codes } else { _mm256_srli_epi16::<4>(codes) };
    _mm256_shuffle_epi8(table, _mm256_and_si256(codes, _mm256_set1_epi8(15)))
}

/// A word of an operand for each lane of a side: the one word, or the side's eight of sixteen.
#[inline]
#[target_feature(enable = "avx2")]
fn spread<T: bytemuck::Pod, const N: usize>(words: &[T; N], side: usize) -> __m256i {
    if N == 1 { _mm256_set1_epi32(cast(words[0])) } else { cast(words.as_chunks::<8>().0[side]) }
}

/// The part of a product that depends on how the weights are stored.
///
/// # Safety
/// The methods need the features that [`Avx2::detect`] checks.
trait Format {
    type Block;
    /// One side's weights, four columns to a register, and their scales.
    unsafe fn unpack(&self, block: &Self::Block, side: usize) -> ([__m256i; 8], __m256);
    /// The exact sum of products for each of the side's rows.
    unsafe fn dot<const N: usize>(
        weights: &[__m256i; 8],
        input: &Operand<N>,
        side: usize,
    ) -> __m256i;
}

#[inline(always)]
fn side_of<T: bytemuck::Pod>(codes: &[T; 64], side: usize) -> __m256i {
    cast(codes.as_chunks::<32>().0[side])
}

#[inline]
#[target_feature(enable = "f16c")]
fn scales_of(scales: &[f16; LANES], side: usize) -> __m256 {
    _mm256_cvtph_ps(cast(scales.as_chunks::<8>().0[side]))
}

struct Q4 {
    table: __m256i,
}

impl Q4 {
    #[inline(always)]
    fn new(table: Table) -> Self {
        Self { table: cast([table.biased(); 2]) }
    }
}

impl Format for Q4 {
    type Block = Block4;

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn unpack(&self, block: &Block4, side: usize) -> ([__m256i; 8], __m256) {
        let mut weights = [_mm256_setzero_si256(); 8];
        for (j, codes) in block.codes.iter().enumerate() {
            let codes = side_of(codes, side);
            weights[2 * j] = look_up(self.table, codes, 0);
            weights[2 * j + 1] = look_up(self.table, codes, 1);
        }
        (weights, scales_of(&block.scales, side))
    }

    /// Half a block is summed in 16-bit lanes. They may wrap on the way, but the offset takes the
    /// table's bias out again, and [`Table::LIMIT`] makes what is left fit.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn dot<const N: usize>(
        weights: &[__m256i; 8],
        input: &Operand<N>,
        side: usize,
    ) -> __m256i {
        let half = |h: usize| {
            let mut pairs = spread(&input.pair_offsets[h], side);
            for (j, &weights) in weights.iter().enumerate().skip(4 * h).take(4) {
                let products = _mm256_maddubs_epi16(weights, spread(&input.quads[j], side));
                pairs = _mm256_add_epi16(pairs, products);
            }
            _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
        };
        _mm256_add_epi32(half(0), half(1))
    }
}

struct Q8;

impl Format for Q8 {
    type Block = Block8;

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn unpack(&self, block: &Block8, side: usize) -> ([__m256i; 8], __m256) {
        let mut weights = [_mm256_setzero_si256(); 8];
        for (weights, codes) in weights.iter_mut().zip(&block.codes) {
            *weights = side_of(codes, side);
        }
        (weights, scales_of(&block.scales, side))
    }

    /// A biased 8-bit weight would saturate `vpmaddubsw`, so its sign moves to the activation.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn dot<const N: usize>(
        weights: &[__m256i; 8],
        input: &Operand<N>,
        side: usize,
    ) -> __m256i {
        let mut dot = _mm256_setzero_si256();
        for (j, &weights) in weights.iter().enumerate() {
            let signed = _mm256_sign_epi8(spread(&input.quads[j], side), weights);
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed);
            dot = _mm256_add_epi32(dot, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        }
        dot
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn accumulate<F: Format, const N: usize>(
    (weights, scales): &([__m256i; 8], __m256),
    input: &Operand<N>,
    side: usize,
    sum: __m256,
) -> __m256 {
    // SAFETY: this function has the features that `dot` needs.
    let dot = unsafe { F::dot(weights, input, side) };
    let scales = _mm256_mul_ps(*scales, _mm256_castsi256_ps(spread(&input.scales, side)));
    _mm256_fmadd_ps(_mm256_cvtepi32_ps(dot), scales, sum)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn gemv<F: Format, const N: usize>(
    format: &F,
    panel: Panel<F::Block>,
    input: &[Operand<N>],
) -> Sums {
    let mut sums = [_mm256_setzero_ps(); 2];
    for (block, input) in panel.blocks.iter().zip(input) {
        prefetch(block, panel.ahead);
        for (side, sum) in sums.iter_mut().enumerate() {
            // SAFETY: this function has the features that `unpack` needs.
            *sum = accumulate::<F, N>(&unsafe { format.unpack(block, side) }, input, side, *sum);
        }
    }
    Sums(cast(sums))
}

/// Unpacks each side of a block into registers once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn gemm<F: Format, const N: usize>(
    format: &F,
    panel: Panel<F::Block>,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    for (index, block) in panel.blocks.iter().enumerate() {
        prefetch(block, panel.ahead);
        for side in 0..2 {
            // SAFETY: this function has the features that `unpack` needs.
            let weights = unsafe { format.unpack(block, side) };
            for (input, sums) in inputs.iter().zip(&mut *sums) {
                // SAFETY: the safe entry checked that each input is as long as the panel.
                let input = unsafe { input.get_unchecked(index) };
                let sum = &mut sums.0.as_chunks_mut::<8>().0[side];
                *sum = cast(accumulate::<F, N>(&weights, input, side, cast(*sum)));
            }
        }
    }
}
