//! What guides the writing of a layer: what calibration text showed, or an assumption without it.

mod assumed;
mod observed;

pub(crate) use self::assumed::{AssumedActivity, scalings_from_gains};
pub(crate) use self::observed::{ObservedActivity, observed_scalings};
