//! Decodes one block of each of GGUF's quantized types. Each comment gives the block's fields in
//! order, with their sizes in bytes.
//!
//! The results equal those of the `gguf` Python package bit for bit, which depends on the order of
//! the operations: a group's scale is multiplied out first, and a minimum is applied last.

use std::array::from_fn;

use half::f16;

/// The values of the sixteen codes of IQ4_NL and IQ4_XS.
const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of the sixteen E2M1 floats.
const DOUBLED_FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The f16 at the start of `bytes`.
fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// The `index`-th field of `BITS` bits in `bytes`. The lowest bits of all the bytes come first,
/// then the next bits of all of them, and so on.
#[inline(always)]
fn field<const BITS: usize>(bytes: &[u8], index: usize) -> u8 {
    (bytes[index % bytes.len()] >> (index / bytes.len() * BITS)) & ((1 << BITS) - 1)
}

/// The `index`-th run of `length` bytes.
#[inline(always)]
fn run(bytes: &[u8], length: usize, index: usize) -> &[u8] {
    &bytes[index * length..][..length]
}

/// Scale (2), 4-bit codes (16).
pub(super) fn q4_0(block: &[u8; 18], values: &mut [f32; 32]) {
    let scale = half(block);
    *values = from_fn(|at| scale * f32::from(field::<4>(&block[2..], at) as i8 - 8));
}

/// Scale (2), minimum (2), 4-bit codes (16).
pub(super) fn q4_1(block: &[u8; 20], values: &mut [f32; 32]) {
    let (scale, minimum) = (half(block), half(&block[2..]));
    *values = from_fn(|at| scale * f32::from(field::<4>(&block[4..], at)) + minimum);
}

/// The 5-bit code of a weight, from the fifth bits (4) and the low bits (16) of all 32.
#[inline(always)]
fn five_bits(codes: &[u8], at: usize) -> u8 {
    field::<4>(&codes[4..], at) | ((codes[at / 8] >> (at % 8)) & 1) << 4
}

/// Scale (2), 5-bit codes (20).
pub(super) fn q5_0(block: &[u8; 22], values: &mut [f32; 32]) {
    let scale = half(block);
    *values = from_fn(|at| scale * f32::from(five_bits(&block[2..], at) as i8 - 16));
}

/// Scale (2), minimum (2), 5-bit codes (20).
pub(super) fn q5_1(block: &[u8; 24], values: &mut [f32; 32]) {
    let (scale, minimum) = (half(block), half(&block[2..]));
    *values = from_fn(|at| scale * f32::from(five_bits(&block[4..], at)) + minimum);
}

/// Scale (2), signed codes (32).
pub(super) fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let scale = half(block);
    *values = from_fn(|at| scale * f32::from(block[2 + at] as i8));
}

/// Fills the `SIZE` weights of each group with what `decode(group)` gives.
#[inline(always)]
fn each_group<const SIZE: usize>(values: &mut [f32; 256], decode: impl Fn(usize) -> [f32; SIZE]) {
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        *values = decode(group);
    }
}

/// The 2-bit field of a weight, from the 64 bytes that hold those of all 256.
#[inline(always)]
fn two_bits(codes: &[u8], at: usize) -> u8 {
    field::<2>(run(codes, 32, at / 128), at % 128)
}

/// A 4-bit scale and minimum for each group of 16 (16), 2-bit codes (64), the scales' unit (2), the
/// minimums' unit (2).
pub(super) fn q2_k(block: &[u8; 84], values: &mut [f32; 256]) {
    let (scale_unit, minimum_unit) = (half(&block[80..]), half(&block[82..]));
    each_group::<16>(values, |group| {
        let scale = scale_unit * f32::from(block[group] & 15);
        let minimum = minimum_unit * f32::from(block[group] >> 4);
        from_fn(|at| scale * f32::from(two_bits(&block[16..80], 16 * group + at)) - minimum)
    });
}

/// Third bits (32), low 2 bits (64), a 6-bit scale for each group of 16 (12), the scales' unit (2).
pub(super) fn q3_k(block: &[u8; 110], values: &mut [f32; 256]) {
    let unit = half(&block[108..]);
    let code = |at| two_bits(&block[32..96], at) | field::<1>(&block[..32], at) << 2;
    each_group::<16>(values, |group| {
        let units = field::<4>(&block[96..104], group) | field::<2>(&block[104..108], group) << 4;
        let scale = unit * f32::from(units as i8 - 32);
        from_fn(|at| scale * f32::from(code(16 * group + at) as i8 - 4))
    });
}

/// Decodes Q4_K or Q5_K, given each weight's `code`. Both start with the scales' unit (2), the
/// minimums' unit (2), and a 6-bit scale and minimum for each group of 32 (12).
#[inline(always)]
fn with_minimums(block: &[u8], values: &mut [f32; 256], code: impl Fn(usize) -> u8) {
    let (scale_unit, minimum_unit, packed) = (half(block), half(&block[2..]), &block[4..16]);
    each_group::<32>(values, |group| {
        let (scale, minimum) = if group < 4 {
            (packed[group] & 63, packed[group + 4] & 63)
        } else {
            let low = packed[group + 4];
            ((low & 15) | (packed[group - 4] >> 6) << 4, (low >> 4) | (packed[group] >> 6) << 4)
        };
        let (scale, minimum) = (scale_unit * f32::from(scale), minimum_unit * f32::from(minimum));
        from_fn(|at| scale * f32::from(code(32 * group + at)) - minimum)
    });
}

/// Scales and minimums (16), 4-bit codes (128).
pub(super) fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    with_minimums(block, values, |at| field::<4>(run(&block[16..], 32, at / 64), at % 64));
}

/// Scales and minimums (16), fifth bits (32), low 4 bits (128).
pub(super) fn q5_k(block: &[u8; 176], values: &mut [f32; 256]) {
    with_minimums(block, values, |at| {
        field::<4>(run(&block[48..], 32, at / 64), at % 64) | field::<1>(&block[16..48], at) << 4
    });
}

/// Low 4 bits (128), high 2 bits (64), a signed scale for each group of 16 (16), the scales'
/// unit (2).
pub(super) fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let unit = half(&block[208..]);
    let code = |at: usize| {
        field::<4>(run(block, 64, at / 128), at % 128) | two_bits(&block[128..192], at) << 4
    };
    each_group::<16>(values, |group| {
        let scale = unit * f32::from(block[192 + group] as i8);
        from_fn(|at| scale * f32::from(code(16 * group + at) as i8 - 32))
    });
}

/// The 32 weights whose 4-bit `codes` (16) are places in `table`.
#[inline(always)]
fn looked_up(scale: f32, table: &[i8; 16], codes: &[u8]) -> [f32; 32] {
    from_fn(|at| scale * f32::from(table[usize::from(field::<4>(codes, at))]))
}

/// Scale (2), 4-bit codes (16).
pub(super) fn iq4_nl(block: &[u8; 18], values: &mut [f32; 32]) {
    *values = looked_up(half(block), &IQ4_VALUES, &block[2..]);
}

/// The scales' unit (2), the high 2 bits (2) and the low 4 bits (4) of a scale for each group of
/// 32, 4-bit codes (128).
pub(super) fn iq4_xs(block: &[u8; 136], values: &mut [f32; 256]) {
    let unit = half(block);
    each_group::<32>(values, |group| {
        let high = (block[2 + group / 4] >> (group % 4 * 2)) & 3;
        let low = (block[4 + group / 2] >> (group % 2 * 4)) & 15;
        let scale = unit * f32::from((low | high << 4) as i8 - 32);
        looked_up(scale, &IQ4_VALUES, run(&block[8..], 16, group))
    });
}

/// The scale's exponent, biased by 127 (1), E2M1 codes (16).
pub(super) fn mxfp4(block: &[u8; 17], values: &mut [f32; 32]) {
    // The table is doubled, so the scale is halved. The two smallest are then subnormal.
    let exponent = u32::from(block[0]);
    let bits = if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 };
    *values = looked_up(f32::from_bits(bits), &DOUBLED_FP4_VALUES, &block[1..]);
}
