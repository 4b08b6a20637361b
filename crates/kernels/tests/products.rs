//! GEMV and GEMM in every format and on every instruction set that the host runs, against f64
//! arithmetic and the scalar kernels' bits.

mod comparing;

use std::array::from_fn;

use comparing::*;
use pi2_kernels::*;
use proptest::prelude::*;

const SUPERBLOCK_BLOCKS: usize = SUPERBLOCK / BLOCK;

fn product(kernels: Kernels, weights: Matrix, inputs: &[&[Activation]]) -> Vec<f32> {
    let mut out = vec![f32::NAN; inputs.len() * weights.height()];
    kernels.multiply(weights, inputs, |input, row, sums| {
        out[input * weights.height() + row..][..LANES].copy_from_slice(sums);
    });
    out
}

/// A factor with the given parts, as far as the layout can store them.
fn factor(layout: ScaleLayout, unit: f16, [front, back]: [i8; 2]) -> Factor {
    match layout {
        ScaleLayout::Flat | ScaleLayout::FlatMinimum => Factor::whole(unit),
        ScaleLayout::Nested | ScaleLayout::NestedMinimum => Factor { unit, eighths: [front; 2] },
        ScaleLayout::Halves => Factor { unit, eighths: [front, back] },
        ScaleLayout::HalvesMinimum => Factor { unit, eighths: [front & 15, back & 15] },
    }
}

/// A row of so many `blocks`, in which every stored bit is random.
fn random_row(encoding: Encoding, blocks: usize, noise: &mut Noise) -> Vec<RowBlock> {
    let (layout, mut units) = (encoding.scales(), [f16::ZERO; 2]);
    let block = |index: usize| {
        if !layout.is_nested() || index.is_multiple_of(SUPERBLOCK_BLOCKS) {
            units = from_fn(|_| f16::from_f32(noise.floats(1, 0.1)[0]));
        }
        let [scale, minimum] =
            units.map(|unit| factor(layout, unit, from_fn(|_| noise.bits() as i8)));
        let codes = from_fn(|_| (noise.bits() >> (32 - encoding.bits())) as u8);
        let minimum = if layout.has_minimum() { minimum } else { Factor::default() };
        RowBlock { codes, scale, minimum }
    };
    (0..blocks).map(block).collect()
}

/// Stores `rows`, and checks what is read back and the products with `inputs`.
fn check_product(encoding: Encoding, rows: &[Vec<RowBlock>], inputs: &[Vec<f32>]) {
    let columns = inputs[0].len();
    let mut bytes = vec![0xa5; encoding.bytes(rows.len(), columns)];
    let mut stored = MatrixMut::new(encoding, columns, &mut bytes);
    rows.iter().enumerate().for_each(|(row, blocks)| stored.set(row, 0, blocks));
    let weights = Matrix::new(encoding, columns, &bytes);
    let mut floats = vec![0.0; rows.len() * columns];
    for ((row, blocks), floats) in rows.iter().enumerate().zip(floats.chunks_mut(columns)) {
        let read_back = Vec::from_iter((0..blocks.len()).map(|block| weights.get(row, block)));
        assert_eq!(&read_back, blocks, "{encoding}");
        weights.dequantize_row(row, floats);
    }
    // A weight can be the small difference of its scaled level and its minimum, which both round.
    let minimums = |block: &RowBlock| block.minimum.values().map(|m| 16.0 * f64::from(m).powi(2));
    let energies = rows.iter().zip(floats.chunks(columns));
    let energies = Vec::from_iter(
        energies.map(|(blocks, row)| dot(row, row) + blocks.iter().flat_map(minimums).sum::<f64>()),
    );

    let blocks: Vec<_> = inputs.iter().map(|input| quantized(Kernels::scalar(), input)).collect();
    let blocks: Vec<&[Activation]> = blocks.iter().map(Vec::as_slice).collect();
    let batched = agreed(|kernels| product(kernels, weights, &blocks));
    for (input, batched) in blocks.iter().zip(batched.chunks(rows.len())) {
        assert_eq!(bits(&agreed(|kernels| product(kernels, weights, &[input]))), bits(batched));
        let input: Vec<f32> = input.iter().flat_map(Activation::values).collect();
        for ((row, &got), energy) in floats.chunks(columns).zip(batched).zip(&energies) {
            let tolerance = 1e-6 * (energy * dot(&input, &input)).sqrt();
            assert!((f64::from(got) - dot(row, &input)).abs() <= tolerance, "{encoding}");
        }
    }
}

#[test]
fn extreme_weights_and_activations_do_not_overflow() {
    let alternating = (0..64).map(|i| if i % 4 < 2 { 1.0 } else { -1.0 }).collect();
    let inputs = [vec![1.0; 64], vec![-1.0; 64], alternating, vec![0.0; 64]];
    for encoding in Encoding::examples().chain([Encoding::q4([i8::MIN; 16])]) {
        let (layout, last) = (encoding.scales(), u8::MAX >> (8 - encoding.bits()));
        let scale = factor(layout, f16::MAX, [127, -128]);
        let minimum = if layout.has_minimum() { scale } else { Factor::default() };
        for code in [0, last / 2, last / 2 + 1, last] {
            let row = vec![RowBlock { codes: [code; BLOCK], scale, minimum }; 2];
            check_product(encoding, &vec![row; LANES], &inputs);
        }
    }
}

#[test]
fn every_size_of_a_leading_tile_and_uneven_streams() {
    // The last shape is long enough for two streams, which fill more than one batch of results.
    let shapes = (2..=9).map(|batch| (1, 9, batch)).chain([(19, 12, 1)]);
    for (panels, blocks, batch) in shapes {
        let mut noise = Noise(batch);
        let inputs: Vec<_> = (0..batch).map(|_| noise.floats(blocks * BLOCK, 5.0)).collect();
        for encoding in Encoding::examples() {
            let rows = (0..panels * LANES).map(|_| random_row(encoding, blocks, &mut noise));
            check_product(encoding, &Vec::from_iter(rows), &inputs);
        }
    }
}

#[test]
fn sizes_are_as_documented() {
    let bits_per_weight = |bits, scales| {
        let encoding = Encoding::examples().find(|e| (e.bits(), e.scales()) == (bits, scales));
        encoding.unwrap().bytes(LANES, 2 * SUPERBLOCK) as f32 / (LANES * 2 * SUPERBLOCK / 8) as f32
    };
    assert_eq!(bits_per_weight(8, ScaleLayout::Flat), 8.5);
    assert_eq!(bits_per_weight(5, ScaleLayout::FlatMinimum), 6.0);
    assert_eq!(bits_per_weight(3, ScaleLayout::Nested), 3.3125);
    assert_eq!(bits_per_weight(4, ScaleLayout::NestedMinimum), 4.625);
    assert_eq!(bits_per_weight(6, ScaleLayout::Halves), 6.5625);
    assert_eq!(bits_per_weight(2, ScaleLayout::HalvesMinimum), 2.625);
}

#[test]
fn an_encoding_without_kernels_is_refused() {
    assert_eq!(Encoding::examples().count(), 18);
    for (bits, scales, table) in [
        (7, ScaleLayout::Flat, None),
        (255, ScaleLayout::Flat, Some([0; 16])),
        (4, ScaleLayout::Flat, None),
        (4, ScaleLayout::NestedMinimum, Some([0; 16])),
        (3, ScaleLayout::Nested, Some([1; 16])),
    ] {
        assert_eq!(Encoding::new(bits, scales, table), None);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..config() })]

    #[test]
    fn products(seed: u64, panels in 1..3usize, blocks in 1..20usize, batch in 1..=MAX_INPUTS) {
        let mut noise = Noise(seed);
        let inputs: Vec<_> = (0..batch).map(|_| noise.floats(blocks * BLOCK, 5.0)).collect();
        for encoding in Encoding::examples() {
            let rows = (0..panels * LANES).map(|_| random_row(encoding, blocks, &mut noise));
            check_product(encoding, &Vec::from_iter(rows), &inputs);
        }
    }
}
