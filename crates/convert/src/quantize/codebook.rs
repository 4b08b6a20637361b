//! Finds the scale and the codes with which one block errs least.
//!
//! A block's *peak* is its weight of the largest magnitude. A *reach* is the level at which a scale
//! would put the peak. A reach beyond the last level clips the peak but gives the other weights
//! finer steps, and each reach rounds them differently, so 16 are tried.

use std::sync::LazyLock;

use half::f16;
use kernels::{BLOCK, Encoding, Factor, RowBlock};

use super::encodings;

const REACHES: usize = 16;
/// The search sorts weights into this many bins, from minus the peak to the peak.
const BINS: usize = 512;
/// No f16 scale is small enough for a block whose peak is below this.
const SMALLEST_PEAK: f32 = 1e-10;
/// The most eighths that a nested scale can have.
const MAX_EIGHTHS: f32 = 127.0;

/// The levels of one encoding, arranged for looking up.
pub(super) struct Codebook {
    encoding: Encoding,
    /// For each bin, the level that a weight in it gets under each reach. One lookup so serves all
    /// the reaches, and the sums over a block vectorize across them.
    levels_by_bin: Vec<[f32; REACHES]>,
    /// The magnitude of the reach that needs the largest scale.
    shortest_reach: f32,
    /// The code nearest to a value, by `floor(2 * value)` as a byte. That index is exact, because
    /// the midpoints between levels are multiples of a half.
    nearest_codes: [u8; 256],
    /// The levels of `nearest_codes`.
    nearest_levels: [f32; 256],
}

/// A block as it is stored, and the weights that it stands for.
pub(super) struct Rounded {
    pub stored: RowBlock,
    pub values: [f32; BLOCK],
}

impl Codebook {
    pub fn of(encoding: Encoding) -> &'static Self {
        static ALL: LazyLock<Vec<Codebook>> =
            LazyLock::new(|| encodings::all().map(Codebook::new).collect());
        let found = ALL.iter().find(|codebook| codebook.encoding == encoding);
        found.expect("weights are only rounded to the encodings of `encodings.rs`")
    }

    fn new(encoding: Encoding) -> Self {
        let level = |code: u8| f32::from(encoding.level(code));
        let nearest = |value: f32| {
            let distance = |&code: &u8| (level(code) - value).abs();
            let codes = 0..1 << encoding.bits();
            codes.min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or_default()
        };
        let nearest_codes =
            std::array::from_fn(|index| nearest((f32::from(index as i8) + 0.5) / 2.0));
        let (nearest_levels, reaches) = (nearest_codes.map(level), reaches(encoding));
        let levels_in = |bin: usize| {
            let share_of_peak = (2 * bin + 1) as f32 / BINS as f32 - 1.0;
            reaches.map(|reach| nearest_levels[usize::from(lookup_index(share_of_peak * reach))])
        };
        Self {
            encoding,
            levels_by_bin: (0..BINS).map(levels_in).collect(),
            shortest_reach: reaches.iter().fold(f32::MAX, |least, reach| least.min(reach.abs())),
            nearest_codes,
            nearest_levels,
        }
    }

    /// The unit that the blocks of one `superblock` share. `None` unless the scales are nested.
    ///
    /// It is the smallest that lets the block with the largest peak try every reach.
    pub fn unit(&self, superblock: &[[f32; BLOCK]]) -> Option<f16> {
        self.encoding.scales().is_nested().then(|| {
            let peak = superblock.iter().fold(0.0f32, |most, block| most.max(peak(block).abs()));
            let exact = (8.0 * peak / self.shortest_reach / MAX_EIGHTHS).min(f16::MAX.to_f32());
            let unit = f16::from_f32(exact);
            // A subnormal unit is coarse, and rounding it down would clip the largest weights.
            let is_short = unit.to_f32() < exact && peak > SMALLEST_PEAK;
            f16::from_bits(unit.to_bits() + u16::from(is_short))
        })
    }

    /// Rounds a block, whose superblock has this `unit`. The codes are chosen last, for the scale
    /// as it is stored.
    pub fn round(
        &self,
        block: &[f32; BLOCK],
        importance: &[f32; BLOCK],
        unit: Option<f16>,
    ) -> Rounded {
        let factor = match unit {
            Some(unit) => {
                let eighth = unit.to_f32() / 8.0;
                let per_eighth = if eighth > 0.0 { eighth.recip() } else { 0.0 };
                let count = |scale: f32| round_within(scale * per_eighth, MAX_EIGHTHS);
                let storable = |scale| count(scale) as f32 * eighth;
                Factor {
                    unit,
                    eighths: [count(self.best_scale(block, importance, storable)) as i8; 2],
                }
            }
            None => Factor::whole(f16::from_f32(self.best_scale(block, importance, |any| any))),
        };
        let [scale, _] = factor.values();
        let per_level = if scale == 0.0 { 0.0 } else { scale.recip() };
        let (mut indices, mut codes, mut values) = ([0; BLOCK], [0; BLOCK], [0.0; BLOCK]);
        for column in 0..BLOCK {
            indices[column] = lookup_index(block[column] * per_level);
        }
        for column in 0..BLOCK {
            codes[column] = self.nearest_codes[usize::from(indices[column])];
            values[column] = self.nearest_levels[usize::from(indices[column])] * scale;
        }
        Rounded { stored: RowBlock { codes, scale: factor, minimum: Factor::default() }, values }
    }

    /// Each reach gives the weights levels, and those have a least-squares scale, which `storable`
    /// rounds. Returns the rounded scale that leaves the least weighted error.
    fn best_scale(
        &self,
        block: &[f32; BLOCK],
        importance: &[f32; BLOCK],
        storable: impl Fn(f32) -> f32,
    ) -> f32 {
        let peak = peak(block);
        if peak.abs() <= SMALLEST_PEAK {
            return 0.0;
        }
        // Just under half of the bins, so that the peak itself stays within the last one.
        let (per_bin, middle) = ((BINS as f32 / 2.0 - 0.01) / peak, (BINS - 1) as f32 / 2.0);
        let mut bins = [0; BLOCK];
        for column in 0..BLOCK {
            bins[column] = round_within(block[column] * per_bin + middle, BINS as f32);
        }
        let levels_by_bin = &self.levels_by_bin[..BINS];
        let (mut agreements, mut energies) = ([0.0f32; REACHES], [0.0f32; REACHES]);
        for column in 0..BLOCK {
            let levels = &levels_by_bin[bins[column] as usize % BINS];
            for reach in 0..REACHES {
                let weighted = levels[reach] * importance[column];
                agreements[reach] += weighted * block[column];
                energies[reach] += weighted * levels[reach];
            }
        }
        let (mut scales, mut explained) = ([0.0; REACHES], [0.0; REACHES]);
        for reach in 0..REACHES {
            let scale = storable(agreements[reach] / energies[reach]);
            scales[reach] = scale;
            explained[reach] = scale * (2.0 * agreements[reach] - scale * energies[reach]);
        }
        let (mut best, mut most) = (0.0, 0.0);
        for (scale, explained) in scales.into_iter().zip(explained) {
            (best, most) = if explained > most { (scale, explained) } else { (best, most) };
        }
        best
    }
}

/// The reaches that are worth trying: the fewer the levels, the more clipping pays.
///
/// A table's two ends each get half. Even levels are the same when mirrored, so all go to one end.
fn reaches(encoding: Encoding) -> [f32; REACHES] {
    let (least, most) = match encoding.bits() {
        3 => (0.85, 1.35),
        4 => (0.8, 1.15),
        5 => (0.8, 1.08),
        _ => (0.85, 1.03),
    };
    let ends = [0, (1 << encoding.bits()) - 1].map(|code| f32::from(encoding.level(code)));
    let per_end = if encoding.table().is_some() { REACHES / 2 } else { REACHES };
    std::array::from_fn(|index| {
        let along = (index % per_end) as f32 / (per_end - 1) as f32;
        ends[index / per_end] * (least + (most - least) * along)
    })
}

/// Where a value, in levels, is in [`Codebook::nearest_codes`].
#[inline(always)]
fn lookup_index(value: f32) -> u8 {
    round_within(2.0 * value - 0.5, 127.0) as u8
}

/// The weight of the largest magnitude.
#[inline]
pub(super) fn peak(block: &[f32; BLOCK]) -> f32 {
    let (mut least, mut most) = ([0.0f32; 8], [0.0f32; 8]);
    for weights in block.as_chunks::<8>().0 {
        for lane in 0..8 {
            least[lane] = if weights[lane] < least[lane] { weights[lane] } else { least[lane] };
            most[lane] = if weights[lane] > most[lane] { weights[lane] } else { most[lane] };
        }
    }
    let least = least.into_iter().fold(0.0, |a, b| if b < a { b } else { a });
    let most = most.into_iter().fold(0.0, |a, b| if b > a { b } else { a });
    if most > -least { most } else { least }
}

/// `value` rounded to an integer in `-limit..=limit`, with no call to libm, so that it vectorizes.
#[inline(always)]
pub(super) fn round_within(value: f32, limit: f32) -> i32 {
    /// Floats of this size have no fraction, and their low bits count in ones.
    const SHIFT: f32 = 12_582_912.0;
    (value.clamp(-limit, limit) + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()).cast_signed()
}
