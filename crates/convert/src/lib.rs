//! Turns a checkpoint into one `.pi2` file, piece by piece, in little memory.
//!
//! A source lists the tensors of a folder of safetensors or of a GGUF file. A family reads the
//! config and gives a blueprint: the architecture, and which rows of which tensors fill each place
//! in it. Everything after that is the same for all families and both formats: each block of the
//! blueprint writes its own sections, guided by what calibration saw.

#![forbid(unsafe_code)]

mod adapter;
mod blueprint;
mod calibration;
mod checkpoint;
mod columns;
mod conversion;
mod description;
mod error;
mod families;
mod files;
mod freshness;
mod head;
mod import;
mod inventory;
mod job;
mod journal;
mod linear_algebra;
mod mapping;
mod origin;
mod output;
mod pieces;
mod predictor;
mod progress;
mod quantize;
mod rows;
mod sections;
mod settings;
mod source;
mod staging;
mod strings;
mod text;
mod view;
mod widths;
mod writing;

pub use crate::conversion::{Estimate, convert, project, text_files, weight_files};
pub use crate::error::{Error, Result};
pub use crate::freshness::is_done;
pub use crate::import::resolve_weights;
pub use crate::job::{Job, Weights};
pub use crate::origin::{Host, HostEncoding, Origin, RangedFile, ShardRange, StageRequest};
pub use crate::progress::Progress;
pub use crate::source::{BlockSize, Quantized, SourceEncoding};
