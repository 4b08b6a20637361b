//! Sums up the inputs of a matrix as they pass: their squares, and their strongest directions.

use ndarray::{Array1, Array2, ArrayView2};

use crate::columns::{Columns, FLOOR, Squares};
use crate::linear_algebra::{orthonormalize, product};
use crate::quantize::DIRECTIONS;

/// The inputs that are gathered before they are reduced to directions.
const BATCH_ROWS: usize = 512;
const ITERATIONS: usize = 2;

/// A summary of a matrix's inputs, whose size does not depend on the number of tokens.
pub(super) struct InputSketch<'a> {
    pool: &'a rayon::ThreadPool,
    squares: Squares,
    tokens: usize,
    /// The directions so far, and then the inputs since. `None` if no directions are wanted.
    rows: Option<Vec<f32>>,
}

impl<'a> InputSketch<'a> {
    pub fn new(pool: &'a rayon::ThreadPool, width: usize, finds_directions: bool) -> Self {
        Self {
            pool,
            squares: Squares::zeros(width),
            tokens: 0,
            rows: finds_directions.then(Vec::new),
        }
    }

    /// Adds one token's input, whose squares count `emphasis` times.
    pub fn add(&mut self, input: &[f32], emphasis: f32) {
        self.squares.add_row(input, emphasis);
        self.tokens += 1;
        let (Some(rows), factor) = (&mut self.rows, emphasis.sqrt()) else { return };
        rows.extend(input.iter().map(|value| factor * value));
        if rows.len() == BATCH_ROWS * input.len() {
            self.reduce();
        }
    }

    /// `weights` are the squares of the columns of the matrices that read these inputs.
    pub fn into_columns(mut self, weights: Squares) -> Columns {
        self.reduce();
        let directions = self.rows.unwrap_or_default();
        Columns { inputs: self.squares, weights, tokens: self.tokens, directions }
    }

    /// Replaces the rows by the [`DIRECTIONS`] orthonormal mixtures of them that keep the most,
    /// which orthogonal iteration finds. No column's sum of squares can grow by that.
    fn reduce(&mut self) {
        let (pool, width) = (self.pool, self.squares.0.len());
        let Some(rows) = self.rows.as_mut().filter(|rows| rows.len() > DIRECTIONS * width) else {
            return;
        };
        let all = ArrayView2::from_shape((rows.len() / width, width), rows).expect("whole rows");
        // Column scales take care of large columns, so what counts is correlation and not size.
        let sizes = Array1::from_vec(self.squares.relative(FLOOR).0);
        let mut directions = all.slice_axis(ndarray::Axis(0), (..DIRECTIONS).into()).to_owned();
        for _ in 0..ITERATIONS {
            let mut mixtures: Array2<f32> = product(pool, (directions / &sizes).view(), all.t());
            orthonormalize(pool, &mut mixtures);
            directions = product(pool, mixtures.view(), all);
        }
        rows.clear();
        rows.extend(&directions);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDTH: usize = 256;

    /// The sign of `column` in the one pattern that all inputs share.
    fn sign(column: usize) -> f32 {
        if column.count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
    }

    /// Each input is noise, plus a random multiple of the pattern.
    fn sketched(tokens: usize, threads: usize) -> Columns {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let (mut sketch, mut state) = (InputSketch::new(&pool, WIDTH, true), 1u32);
        let mut uniform = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            state as f32 / u32::MAX as f32 - 0.5
        };
        for _ in 0..tokens {
            let shared = uniform();
            sketch.add(&Vec::from_iter((0..WIDTH).map(|at| shared * sign(at) + uniform())), 4.0);
        }
        sketch.into_columns(Squares::zeros(WIDTH))
    }

    #[test]
    fn it_keeps_a_shared_pattern_and_never_more_than_it_saw() {
        for tokens in [DIRECTIONS, BATCH_ROWS, 3 * BATCH_ROWS + 7] {
            let Columns { inputs, directions, .. } = sketched(tokens, 1);
            assert_eq!(directions.len(), DIRECTIONS * WIDTH);
            let kept = Squares::of(&directions, WIDTH);
            assert!(kept.0.iter().zip(&inputs.0).all(|(kept, seen)| *kept <= 1.001 * seen));
            let along = |row: &[f32]| (0..WIDTH).map(|at| row[at] * sign(at)).sum::<f32>();
            let pattern: f32 = directions.chunks(WIDTH).map(|row| along(row).powi(2)).sum();
            // The pattern is half of the inputs' energy.
            let share = pattern / WIDTH as f32 / inputs.0.iter().sum::<f32>();
            assert!((0.4..0.6).contains(&share), "{tokens} tokens: {share}");
        }
    }

    #[test]
    fn the_directions_do_not_depend_on_the_threads() {
        for threads in [2, 5] {
            assert_eq!(sketched(700, threads).directions, sketched(700, 1).directions);
        }
    }
}
