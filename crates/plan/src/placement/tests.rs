//! The knapsack against brute force, and the policy on a made-up model.

use proptest::prelude::*;

use super::knapsack::{by_table, is_possible};
use super::*;
use crate::record::Record;

struct NoPacker;

impl Packer for NoPacker {
    fn pack(&mut self, _: &[Ladder], _: usize) -> Result<Option<Vec<usize>>> {
        Ok(None)
    }
}

fn ladder() -> impl Strategy<Value = Ladder> {
    let gains = prop_oneof![Just(3u64), Just(1000)]
        .prop_flat_map(|top| prop::collection::vec(1..=top, 0..=6));
    (prop::sample::select(vec![1, 1, 1, 2, 5]), gains, 1..=5usize).prop_map(
        |(size, mut gains, least)| {
            gains.sort_by(|a, b| b.cmp(a));
            Ladder { size, gains, least }
        },
    )
}

fn brute_force(ladders: &[Ladder], capacity: usize) -> u64 {
    let Some((ladder, rest)) = ladders.split_first() else { return 0 };
    let counts = (0..=ladder.gains.len()).filter(|&n| n == 0 || n >= ladder.least);
    let total = |n: usize| {
        let room = capacity.checked_sub(n * ladder.size)?;
        Some(ladder.gains[..n].iter().sum::<u64>() + brute_force(rest, room))
    };
    counts.filter_map(total).max().unwrap_or(0)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::property_config() })]

    #[test]
    fn the_table_matches_brute_force_with_and_without_presolve(
        mut ladders in prop::collection::vec(ladder(), 1..=4),
        has_twins: bool,
        share in 0.0..1.1f64,
    ) {
        ladders.extend(has_twins.then(|| ladders[0].clone()));
        let capacity = (share * ladders.iter().map(Ladder::full_size).sum::<usize>() as f64) as _;
        let presolved = presolve::solve(&ladders, capacity, &mut NoPacker).unwrap();
        for counts in [by_table(&ladders, capacity), presolved] {
            prop_assert!(is_possible(&ladders, capacity, &counts));
            let gains = ladders.iter().zip(counts).flat_map(|(own, count)| &own.gains[..count]);
            prop_assert_eq!(gains.sum::<u64>(), brute_force(&ladders, capacity));
        }
    }
}

/// The GPU saves as much on each firing as on one byte.
fn layer(cluster_bytes: usize, firings: [f64; 4]) -> LayerCandidates {
    let cluster =
        |firings| ClusterCandidate { neurons: 100, firings, dense_bytes: firings, row_bytes: 0.0 };
    LayerCandidates {
        attention: MatrixCandidate::default(),
        predictors: MatrixCandidate::default(),
        cluster_bytes,
        clusters: firings.map(cluster).into(),
    }
}

/// How many of each layer's clusters go to a card on which a synchronization costs `toll` firings.
fn placed(layers: Vec<LayerCandidates>, memory: usize, toll: f64) -> Vec<usize> {
    let head = MatrixCandidate::default();
    let candidates = GpuCandidates { working_bytes: 0, dense: Mass::default(), head, layers };
    let profile =
        include_str!("../../../../python/powerinfer2/_planning/devices/snapdragon-8-gen-3.json");
    let mut device = Device::from_json(profile).unwrap();
    let (name, kind) = ("made up".into(), Kind::Discrete);
    let card = Gpu { name, kind, stream: 4e11, rows: 2e11, gemm: 5e12, sync_seconds: 0.0 };
    let sync_seconds = toll * Savings::of(&card, &device, &candidates.dense).dense;
    device.gpu = Some(Gpu { sync_seconds, ..card });
    place(&candidates, &device, memory, &mut NoPacker).unwrap().clusters
}

#[test]
fn a_layer_gets_none_or_enough_to_repay_a_synchronization() {
    let firings = [[90.0, 30.0, 20.0, 10.0], [80.0, 70.0, 5.0, 5.0], [60.0, 10.0, 10.0, 10.0]];
    for (toll, expected) in
        [(0.0, [1, 2, 1]), (100.0, [2, 2, 0]), (130.0, [0, 4, 0]), (170.0, [0, 0, 0])]
    {
        let layers = firings.map(|firings| layer(10_000, firings));
        assert_eq!(placed(layers.into(), 40_000, toll), expected);
    }
}

#[test]
fn clusters_far_wider_than_the_average_still_fill_the_gpu() {
    let mut layers = vec![layer(80_000, [90.0, 80.0, 70.0, 60.0])];
    layers.extend((0..7).map(|_| layer(10_000, [4.0, 3.0, 2.0, 1.0])));
    assert_eq!(placed(layers, 170_000, 0.0)[0], 2);
}
