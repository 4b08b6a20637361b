//! Copies of the values inside a pass, which calibration looks at.

use std::sync::Mutex;

use kernels::Grid;
use platform::lock;

/// A place in a layer where values can be observed, before they are scaled and rounded to int8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// The normalized residual, which the mixer's input projection reads.
    MixerInput,
    /// What the mixer gathered, which its output projection reads.
    MixerOutput,
    /// The normalized residual, which the FFN's gate and up rows read.
    FfnInput,
    /// The normalized residual, which a shared expert's gate and up rows read.
    SharedInput,
    /// The outputs of a cluster's gates, after the activation function. A row is one route.
    Gates,
    /// The outputs of a cluster's up rows. A row is one route.
    Ups,
}

/// A grid for each site that is watched. Workers fill them in any order.
pub(crate) struct Observer(Vec<(Site, Mutex<Grid<f32>>)>);

impl Observer {
    /// Watches each of the `sites`, whose rows have the given width.
    pub fn new(rows: usize, sites: impl IntoIterator<Item = (Site, usize)>) -> Self {
        let watch = |(site, width)| (site, Mutex::new(Grid::new(rows, width)));
        Self(sites.into_iter().map(watch).collect())
    }

    pub fn record(&self, site: Site, row: usize, first_column: usize, values: &[f32]) {
        for (_, grid) in self.0.iter().filter(|(watched, _)| *watched == site) {
            for cells in lock(grid).rows_mut(row..row + 1) {
                cells[first_column..][..values.len()].copy_from_slice(values);
            }
        }
    }

    /// What was recorded, in the order in which the sites were given.
    pub fn into_grids(self) -> impl Iterator<Item = (Site, Grid<f32>)> {
        self.0
            .into_iter()
            .map(|(site, grid)| (site, grid.into_inner().expect("no worker panicked")))
    }
}
