//! What the caller asks of a conversion.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use crate::origin::Origin;

/// The precision of the bulk of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    /// As `Q4`, with 3 or 4 bits for the FFNs. A sparse FFN stays at 4.
    Q3,
    /// 4 bits, and more for the matrices whose errors cost most for their size.
    Q4,
    /// 8 bits throughout.
    Q8,
    /// A quantized source keeps its values, and its float matrices get 8 bits. For a source that
    /// is all floats, a conversion starts by turning this into `Q4`.
    Auto,
}

impl Weights {
    /// Whether floats are rounded to under 8 bits, which takes calibration to do well.
    pub(crate) fn is_narrow(self) -> bool {
        matches!(self, Self::Q3 | Self::Q4)
    }
}

impl FromStr for Weights {
    type Err = engine::Error;

    fn from_str(name: &str) -> engine::Result<Self> {
        let complaint =
            || format!("`weights` is {name:?}, but must be \"auto\", \"q3\", \"q4\" or \"q8\"");
        let known = [Self::Auto, Self::Q3, Self::Q4, Self::Q8]
            .into_iter()
            .find(|weights| weights.to_string() == name);
        known.ok_or_else(|| engine::Error::Argument(complaint()))
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Q3 => "q3",
            Self::Q4 => "q4",
            Self::Q8 => "q8",
            Self::Auto => "auto",
        })
    }
}

/// One conversion.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The checkpoint.
    pub origin: Origin<'a>,
    /// What to call the model.
    pub name: &'a str,
    /// The file to write.
    pub output: &'a Path,
    /// The precision of the weights.
    pub weights: Weights,
    /// For a SwiGLU model: the share of gates to treat as closed. This is lossy.
    pub sparsity: Option<f32>,
    /// For a model with a squared ReLU: whether its FFNs skip the down columns of silent neurons.
    pub skip_zeros: bool,
    /// The text to profile with, instead of the built-in one.
    pub calibration: Option<&'a str>,
    /// Keep `output` if it was made in this way from the checkpoint as it is now.
    pub reuse: bool,
    /// The memory to stay within, if less than the system has.
    pub memory: Option<usize>,
}
