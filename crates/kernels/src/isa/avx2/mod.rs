//! AVX2 with FMA and F16C. A panel is handled as two *sides* of eight rows.

mod axpy;
mod products;
mod rounding;
mod set;
mod unpack;

pub(crate) use set::Avx2;
