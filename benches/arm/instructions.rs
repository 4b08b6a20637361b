//! `instructions KERNEL SET REPEATS`: runs a kernel for an emulator to count its instructions,
//! and prints the units of work in one repeat.

use std::hint::black_box;

use kernels::*;

const WIDTH: usize = 2048;
/// One panel of a matrix, or one group of single rows.
const ROWS: usize = 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, kernel, set, repeats] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: instructions KERNEL SET REPEATS".into());
    };
    let kernels = Kernels::available().find(|k| k.name() == set).ok_or("no such set here")?;
    let (kernel, format) = kernel.split_once('-').unwrap_or((kernel, "4-flat"));
    let encoding =
        Encoding::examples().find(|e| e.to_string() == format).ok_or("no such format")?;
    let bytes = vec![0x2b; encoding.bytes(ROWS, WIDTH)];
    let rows: Vec<_> = bytes.chunks(bytes.len() / ROWS).collect();
    let (mut input, mut out) = (vec![Activation::default(); WIDTH / BLOCK], vec![0.5; WIDTH]);
    let spans = [Interleaved::default(); WIDTH / SPAN];
    let precision = if kernel == "attention_q8" { KvPrecision::Q8 } else { KvPrecision::F16 };
    // A model's head size is not known when the kernels are compiled.
    let (layout, blocks) = (KvTile { head_dim: black_box(64), precision }, WIDTH / BLOCK);
    let tile = vec![0x3c; layout.bytes()];

    let mut run = || match kernel {
        "gemv" | "gemm" => {
            let inputs = &[&input[..]; MAX_INPUTS][..if kernel == "gemv" { 1 } else { MAX_INPUTS }];
            kernels.multiply(Matrix::new(encoding, WIDTH, &bytes), inputs, |input, _, sums| {
                out[input * LANES..][..LANES].copy_from_slice(sums);
            });
            Ok(blocks * inputs.len())
        }
        "dot" => {
            kernels.dot_rows(encoding, &rows, &[&spans], |row, _, dot| out[row] = dot);
            Ok(blocks)
        }
        "axpy" => {
            kernels.add_rows(encoding, &rows, &[1.0; ROWS], &mut out);
            Ok(blocks)
        }
        "quantize" => {
            kernels.quantize(black_box(&out), &mut input);
            Ok(blocks)
        }
        "attention" | "attention_q8" => {
            let (queries, visible) = (&mut [0.1; 4 * 64], &[4 * TILE_POSITIONS; 4]);
            kernels.attend(
                layout,
                Queries::plain(queries, visible),
                &|_| &tile,
                &mut out[..4 * 64],
            );
            Ok(4 * 4 * TILE_POSITIONS)
        }
        _ => Err("no such kernel"),
    };
    let units = (0..repeats.parse()?).try_fold(0, |_, _: usize| black_box(run()))?;
    println!("{units}");
    Ok(())
}
