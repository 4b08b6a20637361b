//! A loaded model's memory ceiling, which can move.

use pyo3::prelude::*;

/// See [`engine::Automatic`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Automatic {
    reserved: usize,
    /// `None` leaves the limit to the system.
    most: Option<usize>,
}

#[pymethods]
impl Automatic {
    #[new]
    #[pyo3(signature = (*, reserved, most))]
    fn new(reserved: usize, most: Option<usize>) -> Self {
        Self { reserved, most }
    }
}

impl From<&Automatic> for engine::Automatic {
    fn from(automatic: &Automatic) -> Self {
        Self { reserved: automatic.reserved, most: automatic.most.unwrap_or(usize::MAX) }
    }
}

/// The sizes of an [`engine::memory::Budget`] at one moment.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Budget {
    ceiling: usize,
    claimed_bytes: usize,
}

impl From<engine::memory::Budget> for Budget {
    fn from(budget: engine::memory::Budget) -> Self {
        Self { ceiling: budget.ceiling, claimed_bytes: budget.claimed_bytes }
    }
}
