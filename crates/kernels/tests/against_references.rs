//! Every instruction set that the host runs, against f64 arithmetic and the scalar kernels' bits.

mod comparing;

use comparing::*;
use pi2_kernels::*;
use proptest::prelude::*;

#[test]
fn extreme_rows_and_factors_do_not_overflow() {
    let q4 = Encoding::q4(std::array::from_fn(|code| if code < 8 { -32 } else { 32 }));
    for (encoding, code) in [(q4, 0), (q4, 15), (Encoding::Q8, 128), (Encoding::Q8, 127)] {
        let mut bytes = vec![0; encoding.row_bytes(SPAN)];
        let mut stored = MatrixMut::new(encoding, BLOCK, &mut bytes);
        (0..LANES)
            .for_each(|lane| stored.set(lane, 0, &[RowBlock::scaled(f16::ONE, [code; BLOCK])]));
        let (rows, weight) = ([&bytes[..]; 19], f32::from(encoding.level(code)));
        for factor in [127.0, -127.0] {
            let mut input = [Interleaved::default()];
            interleave(&quantized(Kernels::scalar(), &[factor; SPAN]), &mut input);
            let got = agreed(|kernels| {
                let mut sums = vec![0.0; SPAN];
                kernels.add_rows(encoding, &rows, &[factor; 19], &mut sums);
                kernels.dot_rows(encoding, &rows[..1], &[&input], |_, _, dot| sums.push(dot));
                sums
            });
            assert_eq!(got[..SPAN], [19.0 * factor * weight; SPAN]);
            assert_eq!(got[SPAN], SPAN as f32 * factor * weight);
        }
    }
}

#[test]
fn the_cache_rounds_to_the_nearest_f16() {
    let (layout, mut noise) = (KvTile { head_dim: 32, precision: KvPrecision::F16 }, Noise(3));
    for scale in [1e-7, 1e-4, 1.0, 1e5] {
        let (values, mut tile) = (noise.floats(32, scale), vec![f16::ZERO; layout.bytes() / 2]);
        Kernels::best().store_kv(layout, bytemuck::cast_slice_mut(&mut tile), 0, &values, &values);
        let nearest = values.iter().map(|v| f16::from_f32_const(v.clamp(-65504.0, 65504.0)));
        assert!(nearest.eq(tile[32 * TILE_POSITIONS..][..32].iter().copied()));
    }
}

/// Under emulation the CPU is known, and so a set that went undetected cannot pass unnoticed.
#[test]
fn the_sets_that_are_expected_are_there() {
    let names: Vec<_> = Kernels::available().map(Kernels::name).collect();
    match std::env::var("EXPECTED_KERNELS") {
        Ok(expected) => assert_eq!(names.join(" "), expected),
        Err(_) => assert_eq!(names.last(), Some(&"scalar")),
    }
}

#[test]
fn a_value_that_is_not_finite_poisons_its_block() {
    for (kernels, bad) in Kernels::available().flat_map(|k| [(k, f32::NAN), (k, f32::INFINITY)]) {
        let mut values = [1.0; BLOCK];
        values[13] = bad;
        assert!(quantized(kernels, &values)[0].values().iter().all(|value| !value.is_finite()));
    }
}

#[test]
fn exp_is_exact_where_masking_needs_it() {
    let got = agreed(|kernels| {
        let mut values = [0.0, f32::NEG_INFINITY, -89.0, 1e9].repeat(4);
        kernels.exp(&mut values, 0.0, 1.0);
        values
    });
    assert_eq!(got[..3], [1.0, 0.0, 0.0]);
    assert!(got[3].is_finite());
}

#[test]
fn stripes_cover_a_grid_once() {
    let mut grid = Grid::<usize>::new(3, 10);
    for mut stripe in grid.stripes(9, 4) {
        for row in 0..3 {
            let columns = stripe.columns();
            stripe.row(row).iter_mut().zip(columns).for_each(|(cell, c)| *cell += 10 * row + c);
        }
    }
    assert_eq!(grid.row(2), [20, 21, 22, 23, 24, 25, 26, 27, 28, 0]);
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn quantizing_errs_by_half_a_step(seed: u64, exponent in -40..30i32) {
        let values = Noise(seed).floats(3 * BLOCK, 10f32.powi(exponent));
        let reference = quantized(Kernels::scalar(), &values);
        for kernels in Kernels::available() {
            prop_assert_eq!(&quantized(kernels, &values), &reference);
        }
        for (block, values) in reference.iter().zip(values.chunks(BLOCK)) {
            let step = values.iter().fold(0f32, |peak, v| peak.max(v.abs())) / 127.0;
            for (got, want) in block.values().iter().zip(values) {
                prop_assert!((got - want).abs() <= (0.501 * step).max(1e-30));
            }
        }
    }

    #[test]
    fn single_rows(
        seed: u64,
        table in proptest::option::of(proptest::array::uniform16(-32..=32i8)),
        blocks in 1..40usize,
        count in prop::sample::select(vec![1, 2, 9, MAX_ROWS]),
    ) {
        let (mut noise, width, spans) = (Noise(seed), blocks * BLOCK, blocks.div_ceil(LANES));
        let encoding = table.map_or(Encoding::Q8, Encoding::q4);
        let mut draw = || {
            let mut bytes = vec![0; encoding.row_bytes(width)];
            let mut stored = MatrixMut::new(encoding, spans * BLOCK, &mut bytes);
            let mut floats = Vec::new();
            for block in 0..blocks {
                let scale = f16::from_f32(noise.floats(1, 0.1)[0]);
                let contents = RowBlock::scaled(scale, std::array::from_fn(|_| noise.bits() as u8));
                stored.set(block % LANES, block / LANES, &[contents]);
                floats.extend(encoding.values(&contents));
            }
            (bytes, floats)
        };
        let (stored, floats): (Vec<_>, Vec<_>) = (0..count).map(|_| draw()).unzip();
        let rows: Vec<_> = stored.iter().map(Vec::as_slice).collect();

        let mut lane = vec![0.0; spans * BLOCK];
        Matrix::new(encoding, lane.len(), rows[0]).dequantize_row(0, &mut lane);
        prop_assert_eq!(&fold_row(&floats[0])[..lane.len()], lane);

        let inputs = [(); 3].map(|()| quantized(Kernels::scalar(), &noise.floats(width, 3.0)));
        let mut spread = [(); 3].map(|()| vec![Interleaved::default(); spans]);
        inputs.iter().zip(&mut spread).for_each(|(input, spread)| interleave(input, spread));
        let dots = |inputs: &[&[Interleaved]]| agreed(|kernels| {
            let mut out = vec![f32::NAN; inputs.len() * count];
            kernels.dot_rows(encoding, &rows, inputs, |row, input, dot| out[input * count + row] = dot);
            out
        });
        let batched = dots(&spread.each_ref().map(Vec::as_slice));
        for ((input, spread), batched) in inputs.iter().zip(&spread).zip(batched.chunks(count)) {
            prop_assert_eq!(bits(&dots(&[spread])), bits(batched));
            let input: Vec<_> = input.iter().flat_map(Activation::values).collect();
            for (row, &got) in floats.iter().zip(batched) {
                let tolerance = 1e-6 * (dot(row, row) * dot(&input, &input)).sqrt();
                prop_assert!((f64::from(got) - dot(row, &input)).abs() <= tolerance);
            }
        }

        let factors = noise.floats(count, 2.0);
        let added = agreed(|kernels| {
            let mut sums = vec![1.0; spans * SPAN];
            kernels.add_rows(encoding, &rows, &factors, &mut sums);
            sums
        });
        prop_assert!(added[width..].iter().all(|&padding| padding == 1.0));
        // Rounding moves each factor, times a block's scale, by at most 1/254 of the largest.
        let peak = f64::from(factors.iter().fold(0f32, |peak, factor| peak.max(factor.abs())));
        let largest = floats.iter().flatten().fold(0f32, |peak, weight| peak.max(weight.abs()));
        let (mut error, mut signal) = (0.0, 0.0);
        for (column, &got) in added[..width].iter().enumerate() {
            let column: Vec<_> = floats.iter().map(|row| row[column]).collect();
            let (got, exact) = (f64::from(got - 1.0), dot(&column, &factors));
            prop_assert!((got - exact).abs() <= 1e-5 + count as f64 * peak * f64::from(largest) / 100.0);
            (error, signal) = (error + (got - exact).powi(2), signal + exact * exact);
        }
        prop_assert!(error.sqrt() <= 1e-4 + 0.015 * signal.sqrt());
    }

    #[test]
    fn float_kernels(seed: u64, width in 1..200usize, scale in 0.01..100f32) {
        let mut noise = Noise(seed);
        let (mut x, other) = (noise.floats(width, scale), noise.floats(padded(width), 2.0));
        x.resize(padded(width), 0.0);
        let in_place = |kernel: &dyn Fn(Kernels, &mut [f32])| agreed(|kernels| {
            let mut out = x.clone();
            kernel(kernels, &mut out);
            out
        });
        let normed = in_place(&|kernels, out| kernels.rms_norm(&x, &other, width, 1e-5, out));
        let gated = in_place(&|kernels, out| kernels.silu(out));
        let squashed = in_place(&|kernels, out| kernels.sigmoid(out, 0.7));
        let approximated = in_place(&|kernels, out| kernels.gelu_tanh(out));
        let raised = in_place(&|kernels, out| kernels.exp(out, 1.0, 0.5));

        let close = |got: f32, want: f64| (f64::from(got) - want).abs() <= 2e-5 * want.abs() + 1e-30;
        let rms = (dot(&x, &x) / width as f64 + 1e-5).sqrt();
        for i in 0..x.len() {
            let (x, other) = (f64::from(x[i]), f64::from(other[i]));
            prop_assert!(close(normed[i], x / rms * other));
            prop_assert!(close(gated[i], x / (1.0 + (-x).exp())));
            prop_assert!(close(squashed[i], 1.0 / (1.0 + (-0.7 * x).exp())));
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3));
            prop_assert!((f64::from(approximated[i]) - 0.5 * x * (1.0 + inner.tanh())).abs() < 1e-4);
            prop_assert!(close(raised[i], ((x - 1.0) * 0.5).exp()));
        }

        let biases = noise.floats(x.len(), 1.0);
        let centred = in_place(&|kernels, out| kernels.layer_norm(&x, [&other, &biases], (width, 0.1), out));
        let mean = x.iter().map(|&x| f64::from(x)).sum::<f64>() / width as f64;
        let deviation = (dot(&x, &x) / width as f64 - mean * mean + 0.1).sqrt();
        let smoothed = in_place(&|kernels, out| kernels.gelu(out));
        for i in 0..width {
            let (x, other, bias) = (f64::from(x[i]), f64::from(other[i]), f64::from(biases[i]));
            prop_assert!((f64::from(centred[i]) - (x - mean) / deviation * other - bias).abs() < 1e-4);
            let (step, density) = (x.clamp(-8.0, 8.0) / 500.0, |t: f64| (-t * t / 2.0).exp());
            let area: f64 = (0..500).map(|k| step * density((f64::from(k) + 0.5) * step)).sum();
            let below = 0.5 + area / std::f64::consts::TAU.sqrt();
            prop_assert!((f64::from(smoothed[i]) - x * below).abs() < 1e-5);
        }

        let halves: Vec<_> = other.iter().map(|&v| f16::from_f32(v)).collect();
        let rounded: Vec<_> = halves.iter().map(|v| v.to_f32()).collect();
        let got = agreed(|kernels| vec![kernels.dot_f16(&halves, &x)])[0];
        prop_assert!((f64::from(got) - dot(&rounded, &x)).abs() < 1e-4 * f64::from(scale));
    }
}
