//! 64-bit Arm: baseline NEON, with dotprod, and with i8mm as well. They share all but the multiply.

/// Runs instructions of plain NEON.
macro_rules! baseline {
    ($instructions:expr) => {
        // SAFETY: NEON is part of every target that this module is built for.
        unsafe { $instructions }
    };
}

mod dots;
mod entries;
mod i8mm;
mod instructions;
mod lanes;
mod products;
mod rounding;
mod set;
mod unpack;

pub(crate) use rounding::to_f16;
pub(crate) use set::{Dotprod, I8mm, Neon};
