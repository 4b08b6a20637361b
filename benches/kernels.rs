//! One core's speed on each kernel, for every SIMD instruction set that it has.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use kernels::*;

fn simd() -> impl Iterator<Item = Kernels> {
    Kernels::available().filter(|kernels| kernels.name() != Kernels::scalar().name())
}

fn wave(count: usize) -> Vec<f32> {
    (0..count).map(|i| (i as f32 * 0.37).sin()).collect()
}

/// `gemv-memory` streams far more than any cache holds; the other shapes stay in cache.
fn products(criterion: &mut Criterion) {
    let shapes = [
        ("gemv-memory", 256 * 1024, 2048, 1),
        ("gemv", 128, 2048, 1),
        ("gemm-4", 128, 2048, 4),
        ("gemm-32", 128, 2048, MAX_INPUTS),
        ("gemm-32-down", 2048, 128, MAX_INPUTS),
    ];
    for (name, rows, columns, batch) in shapes {
        let mut group = criterion.benchmark_group(name);
        let blocks = columns / BLOCK;
        let mut activations = vec![Activation::default(); batch * (blocks + 1)];
        Kernels::best().quantize(&wave(activations.len() * BLOCK), &mut activations);
        let inputs: Vec<_> = activations.chunks(blocks + 1).map(|row| &row[..blocks]).collect();
        let mut out = vec![0.0; batch * rows];
        for encoding in Encoding::examples() {
            let bytes = vec![0x2b; encoding.bytes(rows, columns)];
            let weights = Matrix::new(encoding, columns, &bytes);
            group.throughput(match batch {
                1 => Throughput::Bytes(bytes.len() as u64),
                _ => Throughput::Elements((rows * columns * batch) as u64),
            });
            for kernels in simd() {
                group.bench_function(format!("{encoding}/{}", kernels.name()), |bencher| {
                    bencher.iter(|| {
                        kernels.multiply(weights, black_box(&inputs), |input, row, sums| {
                            out[input * rows + row..][..LANES].copy_from_slice(sums);
                        });
                    });
                });
            }
        }
    }
}

/// Throughput is in bytes, on 32 rows of 4,096 that stay in cache.
fn single_rows(criterion: &mut Criterion) {
    let (encoding, width) = (Encoding::q4([3; 16]), 4096);
    let bytes = vec![0x2b; 32 * encoding.row_bytes(width)];
    let rows: Vec<_> = bytes.chunks(encoding.row_bytes(width)).collect();
    let (input, factors, mut out) =
        (vec![Interleaved::default(); width / SPAN], wave(32), wave(width));
    let mut group = criterion.benchmark_group("rows");
    group.throughput(Throughput::Bytes(bytes.len() as u64));
    for kernels in simd() {
        group.bench_function(format!("dot/{}", kernels.name()), |bencher| {
            bencher.iter(|| {
                kernels.dot_rows(encoding, &rows, &[&input], |row, _, dot| out[row] = dot)
            });
        });
        group.bench_function(format!("axpy/{}", kernels.name()), |bencher| {
            bencher.iter(|| kernels.add_rows(encoding, &rows, &factors, &mut out));
        });
    }
}

/// Throughput is in multiply-adds, at 2,048 positions. `attention` sweeps one head, which stays in
/// the CPU's cache. `attention-memory` takes turns among far more heads than any cache holds.
fn attention(criterion: &mut Criterion) {
    let (head_dim, positions) = (64, 2048);
    for (name, heads) in [("attention", 1), ("attention-memory", 1024)] {
        let mut group = criterion.benchmark_group(name);
        for (label, precision) in [("f16", KvPrecision::F16), ("q8", KvPrecision::Q8)] {
            let layout = KvTile { head_dim, precision };
            let mut tile = vec![0; layout.bytes()];
            for (slot, row) in wave(TILE_POSITIONS * head_dim).chunks(head_dim).enumerate() {
                Kernels::best().store_kv(layout, &mut tile, slot, row, row);
            }
            let cache = tile.repeat(heads * positions / TILE_POSITIONS);
            for count in [1, 4, MAX_QUERIES] {
                let (queries, visible) = (wave(count * head_dim), vec![positions; count]);
                let (mut rows, mut out, mut head) = (queries.clone(), queries.clone(), 0);
                group.throughput(Throughput::Elements((2 * queries.len() * positions) as u64));
                for kernels in simd() {
                    group.bench_function(
                        format!("{label}/{count}/{}", kernels.name()),
                        |bencher| {
                            bencher.iter(|| {
                                head = (head + 1) % heads;
                                let tile =
                                    |run| &cache[(run * heads + head) * tile.len()..][..tile.len()];
                                rows.copy_from_slice(&queries);
                                kernels.attend(
                                    layout,
                                    Queries::plain(&mut rows, &visible),
                                    &tile,
                                    &mut out,
                                );
                            });
                        },
                    );
                }
            }
        }
    }
}

fn quantization(criterion: &mut Criterion) {
    let (values, mut blocks) = (wave(2048), [Activation::default(); 2048 / BLOCK]);
    let mut group = criterion.benchmark_group("quantize");
    group.throughput(Throughput::Elements(values.len() as u64));
    for kernels in simd() {
        group.bench_function(kernels.name(), |bencher| {
            bencher.iter(|| kernels.quantize(black_box(&values), &mut blocks));
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    products(&mut criterion);
    single_rows(&mut criterion);
    attention(&mut criterion);
    quantization(&mut criterion);
    criterion.final_summary();
}
