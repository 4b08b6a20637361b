//! Moving the ceiling of a loaded model: when the user asks, or as the system's free memory changes.
//!
//! The [`Resizer`] moves it. A `Watcher` is a thread that reads the system's figures, and asks its
//! `Policy` where to. The [`CeilingControl`] starts and stops that thread.

mod control;
mod fill_guard;
mod policy;
mod resizer;
mod watcher;

pub(crate) use control::CeilingControl;
pub(crate) use fill_guard::FillGuard;
pub use policy::Automatic;
pub(crate) use resizer::Resizer;
pub(crate) use watcher::WatchedModel;
