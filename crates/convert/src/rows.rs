//! A row of floats for each of some tokens.

use kernels::{Activation, BLOCK, Kernels};

#[derive(Clone)]
pub(crate) struct Rows {
    pub values: Vec<f32>,
    pub width: usize,
}

impl Rows {
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    pub fn quantized(&self) -> Vec<Activation> {
        let mut blocks = vec![Activation::default(); self.values.len() / BLOCK];
        Kernels::best().quantize(&self.values, &mut blocks);
        blocks
    }
}
