//! The format's limits, and the checks of a header's numbers against them.

use std::ops::RangeInclusive;

use kernels::BLOCK;

/// Sections start at multiples of this many bytes. That wastes no bandwidth on most disks; the
/// reader copes with larger blocks by reading a margin.
pub const SECTION_ALIGNMENT: u64 = 4096;

/// The largest header, which is parsed in memory.
pub const MAX_HEADER_BYTES: usize = 32 << 20;
/// The largest tokenizer, which is parsed in memory.
pub const MAX_TOKENIZER_BYTES: usize = 64 << 20;

/// The result of checking a header. The error says what is wrong with it.
pub(super) type Checked = Result<(), String>;

pub(super) fn check_range(name: &str, value: usize, range: RangeInclusive<usize>) -> Checked {
    let (least, most) = (*range.start(), *range.end());
    let complaint = || format!("{name} is {value}, but must be from {least} to {most}");
    range.contains(&value).then_some(()).ok_or_else(complaint)
}

/// Checks that `value` is a positive multiple of [`BLOCK`], up to `most`.
pub(super) fn check_blocks(name: &str, value: usize, most: usize) -> Checked {
    check_range(name, value, BLOCK..=most)?;
    value.is_multiple_of(BLOCK).then_some(()).ok_or_else(|| format!("{name} is not whole blocks"))
}

/// Checks that every value is from 0 to 1.
pub(super) fn check_shares(values: impl IntoIterator<Item = f32>) -> Checked {
    let sound = values.into_iter().all(|share| (0.0..=1.0).contains(&share));
    sound.then_some(()).ok_or_else(|| "a rate, a usage or a density is not a share".into())
}

/// Checks that every value is finite and above 0.
pub(super) fn check_positive(values: impl IntoIterator<Item = f32>) -> Checked {
    let sound = values.into_iter().all(|value| value.is_finite() && value > 0.0);
    sound.then_some(()).ok_or_else(|| "an epsilon or a multiplier is not positive".into())
}
