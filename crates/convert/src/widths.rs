//! Chooses the encoding of each matrix: bits go where they lower the expected error most.
//!
//! The choice depends only on the model's shapes. So a projection from the config has the file's
//! real sizes, and a conversion that resumes chooses as it did before.

use kernels::{Encoding, MAX_ROWS, padded};

use crate::blueprint::{Blueprint, Expert, Layer, LayerEncodings, Mixer, OuterEncodings};
use crate::job::Weights;
use crate::quantize::{flat_4, nested};
use crate::sections::Bundling;
use crate::view::View;

/// The KL divergence that a matrix adds for a given relative error of its weights, where that of an
/// FFN's up matrices is 1. These are averages of measurements, which docs/quantization.md has. They
/// depend little on a matrix's size, which is why small matrices are worth more bits.
mod sensitivity {
    /// The query, key, value and output matrices.
    pub const ATTENTION: [f64; 4] = [0.3, 0.45, 1.2, 0.6];
    /// Each input matrix of a mixer that is not plain attention, and its output matrix. These have not
    /// been measured, and count as the value matrix does, because their errors stay in the state.
    pub const OTHER_MIXER: f64 = ATTENTION[2];
    /// The gate, up and down matrices of all of a layer's experts.
    pub const FFN: [f64; 3] = [0.75, 1.0, 0.85];
    /// Factors for the FFNs at the two ends of the model. Of the last two, one stands out in each
    /// model that was measured, but not always the same one.
    pub const FIRST_FFN: f64 = 2.0;
    pub const LAST_TWO_FFNS: f64 = 4.5;
    /// The head's is this times the number of layers.
    pub const HEAD_PER_LAYER: f64 = 2.3;
}

/// The encodings to choose from, by the bits of a code, each with the squared error that it leaves
/// of weights whose variance is 1.
const LADDER: [(u8, f64); 5] = [(3, 0.023), (4, 0.0053), (5, 0.0017), (6, 0.0004), (8, 0.00003)];

/// The encoding of every matrix that is rounded.
pub(crate) struct Widths {
    pub outer: OuterEncodings,
    pub layers: Vec<LayerEncodings>,
}

impl Widths {
    pub fn choose(blueprint: &Blueprint, weights: Weights, bundling: Bundling) -> Self {
        let q4 = Allowance { file_bits: 4.7, ..Allowance::new(4, 4.5) };
        let routed_allowance = match weights {
            Weights::Q8 | Weights::Auto => {
                let layers = vec![LayerEncodings::Q8; blueprint.layers.len()];
                let outer = OuterEncodings { embedding: Encoding::Q8, head: Encoding::Q8 };
                return Self { outer, layers };
            }
            Weights::Q4 => q4,
            Weights::Q3 => Allowance::new(3, 3.6),
        };
        // Of the encodings that bundles can have, none is narrower than this, and the next has 8 bits.
        let bundled = [flat_4(); 3];
        let start = LayerEncodings {
            ffn: bundled,
            shared: bundled,
            other: nested(6),
            ..LayerEncodings::Q8
        };
        let outer = OuterEncodings { embedding: nested(6), head: Encoding::Q8 };
        let mut this = Self { outer, layers: vec![start; blueprint.layers.len()] };

        // Each group goes with the place for its encoding.
        let mut groups = vec![(head_group(blueprint), &mut this.outer.head)];
        for (index, (layer, places)) in blueprint.layers.iter().zip(&mut this.layers).enumerate() {
            let (inputs, output) = mixer_groups(layer);
            groups.extend(
                inputs.into_iter().zip(&mut places.input).chain([(output, &mut places.output)]),
            );
            let (routed, shared) = layer.ffn.experts.split_at(layer.ffn.routed().len());
            if !(routed.is_empty() || bundling.has_bundles) {
                groups.extend(
                    ffn_groups(blueprint, index, routed, routed_allowance)
                        .into_iter()
                        .zip(&mut places.ffn),
                );
            }
            if !(shared.is_empty() || bundling.has_bundles) {
                groups.extend(
                    ffn_groups(blueprint, index, shared, q4).into_iter().zip(&mut places.shared),
                );
            }
        }
        let (groups, places): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
        places
            .into_iter()
            .zip(allocate(&groups))
            .for_each(|(place, rung)| *place = encoding_at(rung));
        this
    }
}

fn encoding_at(rung: usize) -> Encoding {
    match LADDER[rung] {
        (8, _) => Encoding::Q8,
        (bits, _) => nested(bits),
    }
}

/// What a group of matrices is given, and what it brings to the model's budget.
#[derive(Clone, Copy)]
struct Allowance {
    /// The narrowest code that it may get.
    least_bits: u8,
    /// The bits, scales included, that each of its weights adds to the limit of the file.
    file_bits: f64,
    /// The bits that each weight which a token reads adds to the limit of a token's reading.
    token_bits: f64,
}

impl Allowance {
    /// Adds the same `bits` to both limits.
    const fn new(least_bits: u8, bits: f64) -> Self {
        Self { least_bits, file_bits: bits, token_bits: bits }
    }
}

/// Matrices that must share an encoding.
struct Group {
    /// The rows of all the matrices together. Rows and columns are padded.
    rows: usize,
    columns: usize,
    /// The share of the group that one token reads.
    usage: f64,
    sensitivity: f64,
    allowance: Allowance,
}

impl Group {
    fn of(view: &View, sensitivity: f64, allowance: Allowance) -> Self {
        let (rows, columns) = (padded(view.rows.len()), padded(view.columns()));
        Self { rows, columns, usage: 1.0, sensitivity, allowance }
    }

    fn bytes(&self, rung: usize) -> f64 {
        encoding_at(rung).bytes(self.rows, self.columns) as f64
    }

    fn allowed_file_bytes(&self) -> f64 {
        self.rows as f64 * self.columns as f64 * self.allowance.file_bits / 8.0
    }

    fn allowed_token_bytes(&self) -> f64 {
        self.usage * self.rows as f64 * self.columns as f64 * self.allowance.token_bits / 8.0
    }

    fn lowest_rung(&self) -> usize {
        LADDER.partition_point(|&(bits, _)| bits < self.allowance.least_bits)
    }
}

/// Each logit is one row of the head, so its errors are not averaged away: it gets at least 6 bits.
fn head_group(blueprint: &Blueprint) -> Group {
    let sensitivity = sensitivity::HEAD_PER_LAYER * blueprint.layers.len() as f64;
    Group::of(&blueprint.head.weights, sensitivity, Allowance::new(6, 8.5))
}

/// A mixer's input matrices, and its output matrix.
///
/// Attention's value matrix and then its output matrix bring 8.5 bits to the budget, as long as that
/// is for no more than a small share of the layer. Other mixers' output matrices get at least 5.
fn mixer_groups(layer: &Layer) -> (Vec<Group>, Group) {
    const SMALL_SHARE: f64 = 0.04;
    let (inputs, output) =
        (layer.input.iter().map(|module| &module.weights), &layer.output.weights);
    let Mixer::Attention(_) = layer.mixer else {
        let group = |view, allowance| Group::of(view, sensitivity::OTHER_MIXER, allowance);
        let inputs = inputs.map(|view| group(view, Allowance::new(4, 4.5)));
        return (inputs.collect(), group(output, Allowance::new(5, 5.5)));
    };
    let parameters = layer.parameters() as f64;
    let widened = |weights: u64| {
        Allowance::new(4, if weights as f64 <= SMALL_SHARE * parameters { 8.5 } else { 4.5 })
    };
    // Where there is no value matrix, the key matrix does its work too.
    let value_index = layer.input.len().min(3) - 1;
    let values = if value_index > 0 { layer.input[value_index].weights.weights() } else { 0 };
    let [query, key, value, of_output] = sensitivity::ATTENTION;
    let plain = Allowance::new(4, 4.5);
    let mut roles = [(query, plain), (key, plain), (value, widened(values)), (query, plain)];
    if value_index == 1 {
        roles[1] = (key + value, widened(values));
    }
    let inputs = inputs
        .zip(roles)
        .map(|(view, (sensitivity, allowance))| Group::of(view, sensitivity, allowance));
    (inputs.collect(), Group::of(output, of_output, widened(values + output.weights())))
}

/// The gate, up and down matrices of some `experts` of the `index`-th layer, which are routed among
/// themselves. An up that is absent has no rows.
fn ffn_groups(
    blueprint: &Blueprint,
    index: usize,
    experts: &[Expert],
    allowance: Allowance,
) -> [Group; 3] {
    let shape = blueprint.architecture;
    let neurons: usize = experts.iter().map(|expert| padded(expert.gate.rows.len())).sum();
    let usage = shape.active_experts.min(experts.len()) as f64 / experts.len() as f64;
    let factor = match index {
        _ if index + 2 >= blueprint.layers.len() => sensitivity::LAST_TWO_FFNS,
        0 => sensitivity::FIRST_FFN,
        _ => 1.0,
    };
    let ups = if experts[0].up.is_some() { neurons } else { 0 };
    // Down is stored cluster by cluster, and the smallest clusters have the most units.
    let down_columns = MAX_ROWS.min(neurons / experts.len());
    let shapes = [
        (neurons, shape.width()),
        (ups, shape.width()),
        (padded(shape.width() * neurons / down_columns), down_columns),
    ];
    std::array::from_fn(|role| {
        let ((rows, columns), sensitivity) = (shapes[role], factor * sensitivity::FFN[role]);
        Group { rows, columns, usage, sensitivity, allowance }
    })
}

/// Each group's rung of the [`LADDER`].
///
/// There are two limits: the bytes in the file, and the bytes that one token reads. Neither may
/// exceed what the groups' allowances come to. In a mixture, attention is a small part of the first
/// and a large part of the second. Which limit binds is not known beforehand, so several ways of
/// pricing a byte are tried.
fn allocate(groups: &[Group]) -> Vec<usize> {
    let error = |rungs: &[usize]| expected_error(groups, rungs);
    let trials = [0.0, 0.25, 0.5, 0.75, 1.0].map(|share| widen_greedily(groups, share));
    trials.into_iter().min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or_default()
}

fn expected_error(groups: &[Group], rungs: &[usize]) -> f64 {
    groups.iter().zip(rungs).map(|(group, &rung)| group.sensitivity * LADDER[rung].1).sum()
}

/// Starts each group at its lowest rung, and takes the steps that gain most for their price and
/// still fit. `token_share` is how much of the price is for a token's reading, and not the file.
fn widen_greedily(groups: &[Group], token_share: f64) -> Vec<usize> {
    let total = |bytes: &dyn Fn(&Group) -> f64| groups.iter().map(bytes).sum::<f64>();
    let file_limit = total(&Group::allowed_file_bytes);
    let token_limit = total(&Group::allowed_token_bytes);
    let mut file_room = file_limit - total(&|group| group.bytes(group.lowest_rung()));
    let mut token_room =
        token_limit - total(&|group| group.usage * group.bytes(group.lowest_rung()));

    struct Step {
        group: usize,
        from: usize,
        bytes: f64,
        worth: f64,
    }
    let mut steps = Vec::new();
    for (index, group) in groups.iter().enumerate().filter(|(_, group)| group.rows > 0) {
        let price = (1.0 - token_share) / file_limit + token_share * group.usage / token_limit;
        for from in group.lowest_rung()..LADDER.len() - 1 {
            let bytes = group.bytes(from + 1) - group.bytes(from);
            let gain = group.sensitivity * (LADDER[from].1 - LADDER[from + 1].1);
            steps.push(Step { group: index, from, bytes, worth: gain / (price * bytes) });
        }
    }
    // The sort is stable, so among equals the earlier layers go first. They measure a little higher.
    steps.sort_by(|a, b| b.worth.total_cmp(&a.worth));
    let mut rungs = Vec::from_iter(groups.iter().map(Group::lowest_rung));
    for Step { group, from, bytes, .. } in steps {
        let token_bytes = groups[group].usage * bytes;
        if rungs[group] == from && bytes <= file_room && token_bytes <= token_room {
            rungs[group] += 1;
            (file_room, token_room) = (file_room - bytes, token_room - token_bytes);
        }
    }
    rungs
}

#[cfg(test)]
mod tests {
    use super::*;

    const Q4: Allowance = Allowance::new(4, 4.5);

    fn group(rows: usize, usage: f64, sensitivity: f64, allowance: Allowance) -> Group {
        Group { rows, columns: 1024, usage, sensitivity, allowance }
    }

    fn bits(groups: &[Group]) -> Vec<u8> {
        allocate(groups).into_iter().map(|rung| encoding_at(rung).bits()).collect()
    }

    fn fits(groups: &[Group], rungs: &[usize]) -> bool {
        let (mut file_room, mut token_room) = (0.0, 0.0);
        for (group, &rung) in groups.iter().zip(rungs) {
            file_room += group.allowed_file_bytes() - group.bytes(rung);
            token_room += group.allowed_token_bytes() - group.usage * group.bytes(rung);
        }
        file_room > -1e-3 && token_room > -1e-3
    }

    #[test]
    fn of_equally_sensitive_matrices_the_smaller_get_more_bits() {
        assert_eq!(bits(&[32, 512, 8192].map(|rows| group(rows, 1.0, 1.0, Q4))), [8, 6, 4]);
    }

    #[test]
    fn of_equally_large_matrices_the_more_sensitive_get_more_bits() {
        let mut groups = Vec::from_iter((0..12).map(|_| group(1024, 1.0, 1.0, Q4)));
        groups[7].sensitivity = 10.0;
        assert_eq!(bits(&groups), [4, 4, 4, 4, 4, 4, 4, 6, 4, 4, 4, 4]);
    }

    #[test]
    fn what_every_token_reads_is_not_widened_with_the_bytes_of_rare_experts() {
        let attention_bits =
            |usage| bits(&[group(1024, 1.0, 1.0, Q4), group(65536, usage, 1.0, Q4)])[0];
        assert_eq!([1.0, 1.0 / 8.0, 1.0 / 64.0].map(attention_bits), [8, 5, 4]);
    }

    #[test]
    fn random_models_stay_within_both_limits_and_near_the_best_choice() {
        let mut state = 1u32;
        let mut below = |limit: u32| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 16) % limit
        };
        let (mut total_excess, trials) = (0.0, 40);
        for _ in 0..trials {
            let groups: [Group; 6] = std::array::from_fn(|_| {
                let (least_bits, bits) = [(3, 3.6), (4, 4.5), (5, 8.5)][below(3) as usize];
                let (usage, sensitivity) = (0.25f64.powi(below(2) as i32), f64::from(1 + below(8)));
                group(256 << below(3), usage, sensitivity, Allowance::new(least_bits, bits))
            });
            let is_allowed = |rungs: &[usize]| {
                groups.iter().zip(rungs).all(|(group, &rung)| rung >= group.lowest_rung())
                    && fits(&groups, rungs)
            };
            let chosen = allocate(&groups);
            assert!(is_allowed(&chosen));
            let digits = |number: usize| [1, 5, 25, 125, 625, 3125].map(|place| number / place % 5);
            let every_choice = (0..5usize.pow(6)).map(digits).filter(|rungs| is_allowed(rungs));
            let least =
                every_choice.map(|rungs| expected_error(&groups, &rungs)).fold(f64::MAX, f64::min);
            total_excess += expected_error(&groups, &chosen) / least - 1.0;
        }
        assert!(total_excess / f64::from(trials) < 0.05, "{total_excess}");
    }
}
