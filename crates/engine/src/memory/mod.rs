//! Where a model's memory goes. No other code adds it up.
//!
//! [`MemoryNeeds`] gives the size of each part from a model's header, for the planner and for
//! loading alike. A [`Schedule`] holds the planner's choices, and a [`Budget`] divides a [`Ceiling`]
//! as the schedule says.

mod budget;
mod needs;
mod outline;
mod schedule;

pub(crate) use budget::margin_of;
pub use budget::{Budget, Ceiling, MemoryLayout, automatic_ceiling};
pub use needs::{ContextRange, MemoryNeeds, NeedsOptions, StateSize};
pub use outline::ModelOutline;
pub use schedule::{BUNDLE_REQUESTS, CHUNKS, MAX_THREADS, Schedule, ThreadPlacement};
