//! Turns a checkpoint into one `.pi2` file, piece by piece, in little memory.
//!
//! A family's mapping reads the config and gives a blueprint: the architecture, and which rows of
//! which tensors fill each place in it. Everything after that is the same for all families: each
//! block of the blueprint writes its own sections, guided by what calibration saw.

#![forbid(unsafe_code)]

mod adapter;
mod blueprint;
mod calibration;
mod checkpoint;
mod columns;
mod conversion;
mod error;
mod families;
mod freshness;
mod head;
mod inventory;
mod job;
mod journal;
mod origin;
mod output;
mod pieces;
mod predictor;
mod progress;
mod quantize;
mod rows;
mod sections;
mod settings;
mod text;
mod view;
mod writing;

pub use crate::conversion::{Projection, convert, project, text_files, weight_files};
pub use crate::error::{Error, Result};
pub use crate::freshness::is_done;
pub use crate::job::{Job, Weights};
pub use crate::origin::{Host, Listing, Origin};
pub use crate::progress::Progress;
pub use crate::text::{Scheme, SpacePrefix, Strings, TokenKind, TokenList};
