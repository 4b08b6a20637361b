//! Turns views of a checkpoint into sections of a `.pi2` file. Nothing here knows any kind of block.
//!
//! There is one [`Writer`]. What it gives goes to a [`Sink`], which either stores the sections or
//! only counts their bytes.

mod activity;
mod choice;
mod clusters;
mod run;
mod sink;
mod writer;

pub(crate) use self::activity::{Activity, Bundling, ExpertActivity, Layout, QuantizedPredictor};
pub(crate) use self::run::{ClusterStyle, NeuronMatrices};
pub(crate) use self::sink::{Sink, Storage, Workshop};
pub(crate) use self::writer::Writer;
