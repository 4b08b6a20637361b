//! AVX-512 with VNNI. One register spans a panel, and `vpdpbusd` does four columns of it.

mod products;
mod set;

pub(crate) use set::Avx512;
