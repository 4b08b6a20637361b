//! 64-bit Arm: baseline NEON, with dotprod, and with i8mm as well. They share all but the multiply.

/// Runs instructions of plain NEON.
macro_rules! baseline {
    ($instructions:expr) => {
        // SAFETY: NEON is part of every target that this module is built for.
        unsafe { $instructions }
    };
}

/// An array of four. Unlike a closure, it is sure to be inlined and unrolled.
macro_rules! four {
    (|$index:ident| $value:expr) => {
        [
            {
                let $index = 0;
                $value
            },
            {
                let $index = 1;
                $value
            },
            {
                let $index = 2;
                $value
            },
            {
                let $index = 3;
                $value
            },
        ]
    };
}

mod dots;
mod i8mm;
mod instructions;
mod products;
mod rounding;
mod set;
mod unpack;

pub(crate) use rounding::to_f16;
pub(crate) use set::{Dotprod, I8mm, Neon};
