//! The shaders against f64 arithmetic. They need an adapter, for which a software one will do.

use std::sync::LazyLock;

use kernels::{
    Activation, BLOCK, Encoding, Factor, Kernels, LANES, MatrixMut, RowBlock, SPAN, f16,
};
use pi2_gpu::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

static ADAPTER: LazyLock<Adapter> = LazyLock::new(|| Adapter::find().unwrap());
/// So small that matrices are cut into pieces, and that slabs lie in different buffers.
const BUFFER_LIMIT: usize = 100_000;

fn config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig {
        cases: 12,
        max_shrink_iters: 0,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

type Rows = Vec<Vec<f32>>;

struct Noise(u64);

impl Noise {
    fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    fn floats(&mut self, count: usize, scale: f32) -> Vec<f32> {
        (0..count).map(|_| self.bits().cast_signed() as f32 / i32::MAX as f32 * scale).collect()
    }

    fn encoding(&mut self, form: Form) -> Encoding {
        let suits = |encoding: &Encoding| form == Form::Dense || encoding.suits_rows();
        let choices = Vec::from_iter(Encoding::examples().filter(suits));
        choices[self.bits() as usize % choices.len()]
    }

    /// Random codes, and factors that give weights of about 0.05 in any encoding.
    fn block(&mut self, encoding: Encoding) -> RowBlock {
        let last_code = u8::MAX >> (8 - encoding.bits());
        let reach =
            f32::from(encoding.level(last_code / 2).abs().max(encoding.level(last_code).abs()));
        let counts = if encoding.scales().is_nested() { 16.0 } else { 1.0 };
        let mut factor = |size: f32| Factor {
            unit: f16::from_f32(self.floats(1, size / counts)[0]),
            eighths: [(); 2].map(|()| self.bits() as i8),
        };
        let (scale, minimum) = (factor(0.1 / reach), factor(0.05));
        RowBlock { codes: std::array::from_fn(|_| self.bits() as u8), scale, minimum }
    }

    fn inputs(&mut self, count: usize, width: usize) -> Vec<Vec<Activation>> {
        (0..count).map(|_| quantized(&self.floats(width, 2.0))).collect()
    }

    /// Stored bytes, and the rows that they stand for. Many scales are subnormal.
    fn weights(
        &mut self,
        encoding: Encoding,
        form: Form,
        rows: usize,
        columns: usize,
    ) -> (Vec<u8>, Rows) {
        let stored = match form {
            Form::Dense => (rows, columns),
            Form::Bundles => (LANES * rows, columns.div_ceil(SPAN) * BLOCK),
        };
        let mut bytes = vec![0; encoding.bytes(stored.0, stored.1)];
        let place = |row: usize, block: usize| match form {
            Form::Dense => (row, block),
            Form::Bundles => (LANES * row + block % LANES, block / LANES),
        };
        let places = |row| (0..columns / BLOCK).map(move |block| place(row, block));
        let mut matrix = MatrixMut::new(encoding, stored.1, &mut bytes);
        for (row, block) in (0..rows).flat_map(places) {
            matrix.set(row, block, &[self.block(encoding)]);
        }
        // The layout keeps only what it can of a random block, so the weights are read back.
        let matrix = kernels::Matrix::new(encoding, stored.1, &bytes);
        let weights = |(row, block)| encoding.values(&matrix.get(row, block));
        let values = (0..rows).map(|row| places(row).flat_map(weights).collect()).collect();
        (bytes, values)
    }
}

fn quantized(values: &[f32]) -> Vec<Activation> {
    let mut blocks = vec![Activation::default(); values.len() / BLOCK];
    Kernels::scalar().quantize(values, &mut blocks);
    blocks
}

fn dot(row: &[f32], input: &[Activation]) -> f32 {
    let terms = row.iter().zip(input.iter().flat_map(Activation::values));
    terms.map(|(&a, b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn distance(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
    let error = squares(&mut found.iter().zip(expected).map(|(a, b)| a - b));
    (error / squares(&mut expected.iter().copied()).max(f32::MIN_POSITIVE)).sqrt()
}

fn collect(device: &mut Device) -> (Vec<f32>, u32) {
    let mut values = Vec::new();
    device.submit().unwrap();
    let firings = device.collect(|results| values.extend(results)).unwrap();
    (values, firings)
}

/// One cluster, as it is stored and as plain numbers.
struct Cluster {
    bytes: Vec<u8>,
    biases: Vec<f32>,
    thresholds: Vec<f32>,
    gate: Rows,
    up: Option<Rows>,
    down: Rows,
}

impl Cluster {
    fn new(noise: &mut Noise, shape: &Shape) -> Self {
        let Shape { form, encodings: (gate, up, down), inputs, neurons, outputs, .. } = *shape;
        let gate = noise.weights(gate, form, neurons, inputs);
        let up = up.map(|up| noise.weights(up, form, neurons, inputs));
        let (down, runs, limit) = match form {
            Form::Dense => (noise.weights(down, form, outputs, neurons), 1, 0.0),
            Form::Bundles => (noise.weights(down, form, neurons, outputs), neurons, 0.1),
        };
        let parts = || [Some(&gate), up.as_ref(), Some(&down)].into_iter().flatten();
        let run = |i| {
            parts()
                .flat_map(move |(bytes, _)| &bytes[i * bytes.len() / runs..][..bytes.len() / runs])
        };
        Self {
            bytes: (0..runs).flat_map(run).copied().collect(),
            biases: noise.floats(neurons, 0.3),
            thresholds: noise.floats(neurons, limit).into_iter().map(f32::abs).collect(),
            gate: gate.1,
            up: up.map(|up| up.1),
            down: down.1,
        }
    }

    /// The cluster's output, and the number of neurons that fired.
    fn apply(&self, shape: &Shape, input: &[Activation], picked: u128) -> (Vec<f32>, usize) {
        let gates = self.gate.iter().zip(&self.biases).map(|(row, bias)| dot(row, input) + bias);
        let mut values: Vec<_> = gates.collect();
        match shape.function.gate {
            Gate::Above(line) => values.iter_mut().filter(|x| **x <= line).for_each(|x| *x = 0.0),
            Gate::Silu => Kernels::scalar().silu(&mut values),
            Gate::Gelu => Kernels::scalar().gelu(&mut values),
        }
        for (n, value) in values.iter_mut().enumerate() {
            let skipped = shape.form == Form::Bundles && picked >> n & 1 == 0;
            let up = self.up.as_ref().map_or(1.0, |up| dot(&up[n], input));
            let silent = skipped
                || value.abs() <= self.thresholds[n]
                || shape.function.rectifies_up && up < 0.0;
            *value = if silent { 0.0 } else { *value * up };
        }
        let axpy =
            |column: usize| self.down.iter().zip(&values).map(|(row, x)| row[column] * x).sum();
        let output = match shape.form {
            Form::Dense => self.down.iter().map(|row| dot(row, &quantized(&values))).collect(),
            Form::Bundles => (0..shape.outputs).map(axpy).collect(),
        };
        (output, values.iter().filter(|&&value| value != 0.0).count())
    }
}

fn check_slabs(noise: &mut Noise, function: Function, has_up: bool, width: usize, tokens: usize) {
    let (mut layout, mut slabs) = (Layout::new(4 * BUFFER_LIMIT), Vec::new());
    for form in [Form::Dense, Form::Bundles, Form::Bundles, Form::Dense] {
        let encodings =
            (noise.encoding(form), has_up.then(|| noise.encoding(form)), noise.encoding(form));
        let most_blocks = if form == Form::Dense { 12 } else { 4 };
        let neurons = BLOCK * (1 + noise.bits() as usize % most_blocks);
        let shape = Shape { form, function, encodings, inputs: width, neurons, outputs: width };
        let count = layout.slab_clusters(&shape).min(3);
        let clusters: Vec<_> = (0..count).map(|_| Cluster::new(noise, &shape)).collect();
        slabs.push((layout.slab(shape, count), shape, clusters));
    }
    let visits = slabs.iter().map(|(slab, ..)| Room::visit(slab, width));
    let room = visits.fold(Room::row(width, width), Room::and).times(tokens);
    let mut device = ADAPTER.open(&layout, room, room).unwrap();
    for (slab, _, clusters) in &slabs {
        for (index, cluster) in clusters.iter().enumerate() {
            device.write(slab.cluster(index), &cluster.bytes).unwrap();
            device.write(slab.biases(index), bytemuck::cast_slice(&cluster.biases)).unwrap();
            device
                .write(slab.thresholds(index), bytemuck::cast_slice(&cluster.thresholds))
                .unwrap();
        }
    }

    // Each token skips one slab, and some masks are empty or full.
    let (inputs, weights) = (noise.inputs(tokens, width), noise.floats(tokens, 1.0));
    let mut draw = || [0, u32::MAX, noise.bits(), noise.bits()][noise.bits() as usize % 4];
    let masks: Vec<u128> =
        (0..3 * tokens).map(|_| bytemuck::cast([(); 4].map(|()| draw()))).collect();
    let mut program = Program::new(room);
    let mut add = |device: &mut Device, batch: std::ops::Range<usize>| {
        program.begin(inputs[batch.clone()].iter().map(Vec::as_slice), batch.len(), width);
        for (index, (slab, ..)) in slabs.iter().enumerate() {
            let own: Vec<_> = batch.clone().filter(|token| token % 4 != index).collect();
            let row = |i: usize| own[i] - batch.start;
            let visit = |i| Visit { input: row(i), output: row(i), weight: weights[own[i]] };
            program.visit(slab, own.len(), visit, |i, cluster| masks[3 * own[i] + cluster]);
        }
        device.add(&mut program).unwrap();
    };
    add(&mut device, 0..tokens);
    let (together, firings) = collect(&mut device);
    (0..tokens).for_each(|token| add(&mut device, token..token + 1));
    assert_eq!(collect(&mut device), (together.clone(), firings), "a batch changes no bit");

    let mut expected_firings = 0;
    for (token, found) in together.chunks(width).enumerate() {
        let mut expected = vec![0.0; width];
        for (_, (_, shape, clusters)) in slabs.iter().enumerate().filter(|(i, _)| token % 4 != *i) {
            for (cluster, &picked) in clusters.iter().zip(&masks[3 * token..]) {
                let (output, fired) = cluster.apply(shape, &inputs[token], picked);
                expected.iter_mut().zip(output).for_each(|(sum, x)| *sum += weights[token] * x);
                expected_firings += fired;
            }
        }
        // One of down's inputs may round to the next int8.
        assert!(distance(found, &expected) < 3e-3, "{}", distance(found, &expected));
    }
    assert_eq!(firings as usize, expected_firings);
}

/// Multiplies one matrix in each of `encodings`, in a batch and one token at a time.
fn check_products(
    noise: &mut Noise,
    encodings: &[Encoding],
    rows: usize,
    columns: usize,
    tokens: usize,
) {
    let mut layout = Layout::new(BUFFER_LIMIT);
    let matrices = Vec::from_iter(encodings.iter().map(|&encoding| {
        (
            layout.matrix(encoding, rows, columns),
            noise.weights(encoding, Form::Dense, rows, columns),
        )
    }));
    let outputs = matrices.len() * rows;
    let products = matrices.iter().map(|(matrix, _)| Room::product(matrix));
    let room = products.fold(Room::row(columns, outputs), Room::and).times(tokens);
    let mut device = ADAPTER.open(&layout, room, room.times(2)).unwrap();
    for (matrix, (bytes, _)) in &matrices {
        let mut rest = &bytes[..];
        for (place, size) in matrix.places() {
            assert!(size <= BUFFER_LIMIT);
            device.write(place, rest.split_off(..size).unwrap()).unwrap();
        }
    }
    let (inputs, mut program) = (noise.inputs(tokens, columns), Program::new(room));
    let [together, singly] = [tokens, 1].map(|size| {
        for batch in inputs.chunks(size) {
            program.begin(batch.iter().map(Vec::as_slice), size, outputs);
            for (index, (matrix, _)) in matrices.iter().enumerate() {
                program.multiply(matrix, index * rows);
            }
            device.add(&mut program).unwrap();
        }
        collect(&mut device).0
    });
    let all_rows = || matrices.iter().flat_map(|(_, (_, rows))| rows);
    let expected: Vec<_> = inputs.iter().flat_map(|x| all_rows().map(|row| dot(row, x))).collect();
    for ((found, expected), encoding) in
        together.chunks(rows).zip(expected.chunks(rows)).zip(encodings.iter().cycle())
    {
        assert!(distance(found, expected) < 2e-6, "{encoding}");
    }
    assert_eq!(together, singly);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn products_are_right_in_any_batch(seed: u64, blocks in 1..40usize, groups in 1..12usize, tokens in 1..20usize) {
        let noise = &mut Noise(seed);
        let encodings = [(); 2].map(|()| noise.encoding(Form::Dense));
        check_products(noise, &encodings, groups * BLOCK, blocks * BLOCK, tokens);
    }
}

#[test]
fn every_format_has_a_shader() {
    let encodings = Vec::from_iter(Encoding::examples());
    check_products(&mut Noise(2), &encodings, 2 * BLOCK, 19 * BLOCK, 3);
}

#[test]
fn clusters_and_bundles_are_right_with_every_activation() {
    let noise = &mut Noise(1);
    for (gate, up, width, tokens) in [
        (Gate::Silu, Some(false), 576, 19),
        (Gate::Above(0.05), Some(false), 32, 9),
        (Gate::Above(0.0), Some(true), 1568, 5),
        (Gate::Above(0.0), None, 512, 1),
        (Gate::Gelu, None, 96, 12),
    ] {
        let function = Function { gate, rectifies_up: up == Some(true) };
        check_slabs(noise, function, up.is_some(), width, tokens);
    }
}

#[test]
fn a_buffer_beyond_the_adapters_limit_is_refused() {
    let room = Room::row(BLOCK, 1 << 50);
    assert!(matches!(ADAPTER.open(&Layout::default(), room, room), Err(Error::TooLarge { .. })));
}
