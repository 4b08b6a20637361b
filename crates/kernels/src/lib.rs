//! Single-threaded maths on slices, for any weight format on any instruction set.
//!
//! Every kernel gives the same bits on every instruction set and at every batch size. Integer
//! block sums are exact, each output adds its blocks in column order, and float kernels are
//! written once over a vector of 16 lanes whatever the width of the registers.

#[macro_use]
mod unroll;

mod activation;
mod attention;
mod axpy;
mod blocks;
mod dispatch;
mod formats;
mod grid;
mod heads;
mod isa;
mod matmul;
mod matrix;
mod recurrence;
mod rows;
mod vector;

pub use activation::{Activation, Operand};
pub use attention::{KvPrecision, KvTile, LatentTile, MAX_QUERIES, Queries, TILE_POSITIONS};
pub use blocks::{BLOCK, LANES, SUPERBLOCK, padded};
pub use dispatch::Kernels;
pub use formats::{Encoding, Factor, NARROW_LIMIT, RowBlock, ScaleLayout, Table};
pub use grid::{Grid, Stripe, prefetch};
pub use half::f16;
pub use heads::{inverse_rms, normalize_heads, rotate};
pub use matmul::MAX_INPUTS;
pub use matrix::{Matrix, MatrixMut};
pub use recurrence::{Filter, ScanRule, ScanStep};
pub use rows::{Interleaved, MAX_ROWS, SPAN, fold_row, interleave};
