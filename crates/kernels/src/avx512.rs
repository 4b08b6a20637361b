//! AVX-512 with VNNI. One register spans a panel, and `vpdpbusd` does four columns of it.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use crate::avx2::{Avx2, detected, prefetch};
use crate::axpy::{Factors, SpanSums, Terms};
use crate::blocks::{Activation, BLOCK, Block4, Block8, LANES, Operand, Table};
use crate::isa::{Isa, Panel, Sums};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

macro_rules! lanewise {
    ($($method:ident($($operand:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $method(self, $($operand: __m512),+) -> __m512 {
            detected!($intrinsic($($operand),+))
        }
    )+};
}

impl Isa for Avx512 {
    type Vector = __m512;
    const ACCUMULATORS: usize = 16;

    fn name(self) -> &'static str {
        "avx512-vnni"
    }

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        detected!(run(body))
    }

    /// A block of codes is 256 bits, so wider registers would gain nothing.
    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        self.0.quantize(values)
    }

    #[inline(always)]
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors {
        self.0.quantize_lanes(rows)
    }

    #[inline(always)]
    fn gemv_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        input: &[Operand<N>],
    ) -> Sums {
        detected!(gemv(panel, input, unpack_q4(table)))
    }

    #[inline(always)]
    fn gemv_q8<const N: usize>(self, panel: Panel<Block8>, input: &[Operand<N>]) -> Sums {
        detected!(gemv(panel, input, unpack_q8()))
    }

    #[inline(always)]
    fn gemm_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        detected!(gemm(panel, inputs, sums, unpack_q4(table)))
    }

    #[inline(always)]
    fn gemm_q8<const N: usize>(
        self,
        panel: Panel<Block8>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        detected!(gemm(panel, inputs, sums, unpack_q8()))
    }

    /// Most of an axpy is shuffles, which many CPUs run half as often at this width.
    #[inline(always)]
    fn axpy_q4(self, table: Table, terms: &Terms<Block4>, strip: usize, sums: &mut SpanSums) {
        self.0.axpy_q4(table, terms, strip, sums);
    }

    #[inline(always)]
    fn axpy_q8(self, terms: &Terms<Block8>, strip: usize, sums: &mut SpanSums) {
        self.0.axpy_q8(terms, strip, sums);
    }

    #[inline(always)]
    fn prefetch<B>(self, block: &B, distance: isize) {
        self.0.prefetch(block, distance);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        detected!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> __m512 {
        detected!(_mm512_cvtph_ps(cast(*values)))
    }

    #[inline(always)]
    fn unload(self, vector: __m512) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn low_bits_to_exponent(self, a: __m512) -> __m512 {
        cast(detected!(_mm512_slli_epi32::<23>(cast(a))))
    }

    lanewise! {
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        div(a, b) = _mm512_div_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
        fma(a, b, c) = _mm512_fmadd_ps;
    }
}

/// The table's entries for the low halves of `codes`, or for the high ones if `half` is 1.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn look_up(table: __m512i, codes: __m512i, half: usize) -> __m512i {
    let codes = if half == 0 { codes } else { _mm512_srli_epi16::<4>(codes) };
    _mm512_shuffle_epi8(table, _mm512_and_si512(codes, _mm512_set1_epi8(15)))
}

/// A word of an operand for each lane: the one word, or all sixteen.
#[inline]
#[target_feature(enable = "avx512f")]
fn spread<T: bytemuck::Pod, const N: usize>(words: &[T; N]) -> __m512i {
    if N == 1 { _mm512_set1_epi32(cast(words[0])) } else { cast(words.as_chunks::<LANES>().0[0]) }
}

/// A block in registers: its weights plus `BIAS * Table::LIMIT`, as unsigned bytes.
struct Unpacked<const BIAS: i32> {
    weights: [__m512i; 8],
    scales: __m512,
}

impl<const BIAS: i32> Unpacked<BIAS> {
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn accumulate<const N: usize>(&self, input: &Operand<N>, sum: __m512) -> __m512 {
        // Two chains, because `vpdpbusd` takes four or five cycles to deliver.
        let offsets = _mm512_mullo_epi32(spread(&input.offsets), _mm512_set1_epi32(BIAS));
        let mut dots = [offsets, _mm512_setzero_si512()];
        for (j, &weights) in self.weights.iter().enumerate() {
            let quad = spread(&input.quads[j]);
            dots[j % 2] = _mm512_dpbusd_epi32(dots[j % 2], weights, quad);
        }
        self.add_scaled(_mm512_add_epi32(dots[0], dots[1]), input, sum)
    }

    /// The same for `T` inputs, each of which is one chain. Eight keep both multipliers busy.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn accumulate_tile<const N: usize, const T: usize>(
        &self,
        inputs: [&Operand<N>; T],
        sums: &mut [Sums; T],
    ) {
        let mut dots = [_mm512_setzero_si512(); T];
        for t in 0..T {
            dots[t] = _mm512_mullo_epi32(spread(&inputs[t].offsets), _mm512_set1_epi32(BIAS));
        }
        for (j, &weights) in self.weights.iter().enumerate() {
            for t in 0..T {
                dots[t] = _mm512_dpbusd_epi32(dots[t], weights, spread(&inputs[t].quads[j]));
            }
        }
        for t in 0..T {
            sums[t].0 = cast(self.add_scaled(dots[t], inputs[t], cast(sums[t].0)));
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn add_scaled<const N: usize>(&self, dot: __m512i, input: &Operand<N>, sum: __m512) -> __m512 {
        let scales = _mm512_mul_ps(self.scales, cast(spread(&input.scales)));
        _mm512_fmadd_ps(_mm512_cvtepi32_ps(dot), scales, sum)
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn unpack_q4(table: Table) -> impl Fn(&Block4) -> Unpacked<1> {
    let table: __m512i = cast([table.biased(); 4]);
    move |block| {
        let mut weights = [_mm512_setzero_si512(); 8];
        for (j, &codes) in block.codes.iter().enumerate() {
            weights[2 * j] = look_up(table, cast(codes), 0);
            weights[2 * j + 1] = look_up(table, cast(codes), 1);
        }
        Unpacked { weights, scales: _mm512_cvtph_ps(cast(block.scales)) }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn unpack_q8() -> impl Fn(&Block8) -> Unpacked<{ 128 / Table::LIMIT as i32 }> {
    |block| {
        let mut weights: [__m512i; 8] = cast(block.codes);
        for weights in &mut weights {
            *weights = _mm512_xor_si512(*weights, _mm512_set1_epi8(i8::MIN));
        }
        Unpacked { weights, scales: _mm512_cvtph_ps(cast(block.scales)) }
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn gemv<B, const BIAS: i32, const N: usize>(
    panel: Panel<B>,
    input: &[Operand<N>],
    unpack: impl Fn(&B) -> Unpacked<BIAS>,
) -> Sums {
    let mut sum = _mm512_setzero_ps();
    for (block, input) in panel.blocks.iter().zip(input) {
        prefetch(block, panel.ahead);
        sum = unpack(block).accumulate(input, sum);
    }
    Sums(cast(sum))
}

/// Unpacks each block into registers once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn gemm<B, const BIAS: i32, const N: usize>(
    panel: Panel<B>,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
    unpack: impl Fn(&B) -> Unpacked<BIAS>,
) {
    let ((tiles, rest), (tile_sums, rest_sums)) = (inputs.as_chunks::<8>(), sums.as_chunks_mut());
    for (index, block) in panel.blocks.iter().enumerate() {
        prefetch(block, panel.ahead);
        let weights = unpack(block);
        for (tile, sums) in tiles.iter().zip(&mut *tile_sums) {
            // SAFETY: the safe entry checked that each input is as long as the panel.
            weights.accumulate_tile(tile.map(|input| unsafe { input.get_unchecked(index) }), sums);
        }
        for (input, sums) in rest.iter().zip(&mut *rest_sums) {
            sums.0 = cast(weights.accumulate(&input[index], cast(sums.0)));
        }
    }
}
