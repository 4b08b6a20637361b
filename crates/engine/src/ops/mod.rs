//! What every kind of block is built from: tensors in memory, the batch, the residual stream, and
//! norms, rope and matrix products that are shared out among the threads.

mod allocator;
mod batch;
mod linear;
mod matmul;
mod matrices;
mod norm;
mod observer;
mod pass;
mod recall;
mod rope;
mod stream;
mod tensors;

pub(crate) use self::allocator::ScratchAllocator;
pub(crate) use self::batch::{Batch, Member, Segment};
pub(crate) use self::linear::{Linear, Output, program_rows};
pub(crate) use self::matmul::{add_weighted, multiply, quantize_input, stripe_width};
pub(crate) use self::matrices::Matrices;
pub(crate) use self::norm::Norm;
pub(crate) use self::observer::Observer;
pub use self::observer::Site;
pub(crate) use self::pass::{Pass, Predictors, Shortcuts, Worker};
pub(crate) use self::recall::Audit;
pub use self::recall::Recall;
pub(crate) use self::rope::{Angles, Rope};
pub(crate) use self::stream::{Stream, StreamSizes};
pub(crate) use self::tensors::{FixedSegment, HeldMatrix, Values};
