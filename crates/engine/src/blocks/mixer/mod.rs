//! The mixers, through which tokens see each other.
//!
//! Each works in two steps. It *remembers* every row of the batch in its sequence's state, and then
//! *gathers* an output for the rows that still need one.

mod attention;
mod block;
mod convolution;
mod latent;
mod recurrent;
mod scan;
mod scratch;
mod sweeps;

pub(super) use self::block::Mixer;
pub(crate) use self::scratch::{MixerScratch, MixerSizes};
