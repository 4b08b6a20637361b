//! What guides the writing of a layer: what calibration text showed, or an assumption without it.
//!
//! The text runs on the engine's own layers, with weights that are rounded to 8 bits as they are
//! read. The memory that this takes depends on the number of tokens and on one layer's widths, and
//! not on the size of the model.

mod assumed;
mod calibrator;
mod expert;
mod firing;
mod miss_curve;
mod observation;
mod observed;
mod sketch;
mod text;
mod weights;

pub(crate) use self::assumed::{AssumedActivity, scalings_from_gains};
pub(crate) use self::calibrator::Calibrator;
pub(crate) use self::firing::Firings;
pub(crate) use self::miss_curve::MissCurve;
pub(crate) use self::observation::Observation;
pub(crate) use self::observed::{ObservedActivity, observed_scalings};
pub(crate) use self::text::{DEFAULT_TEXT, MAX_TOKENS, MIN_TOKENS, Visit};
