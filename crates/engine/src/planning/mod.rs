//! The engine's side of planning. It states the facts, and obeys the choices.
//!
//! A [`Survey`] says what a model needs and does, and [`Hardware`] what this device can do. The
//! planner, which is in Python beside Z3, turns the two into a [`Schedule`], and a [`Budget`] then
//! divides the memory as that says. With a GPU, it first chooses from the [`Stock`] what goes there.

mod budget;
mod demands;
mod flash_probe;
mod hardware;
mod schedule;
mod stock;
mod survey;
mod workload;

pub use budget::{Budget, automatic_ceiling};
pub(crate) use demands::{Demands, Storage};
pub use gpu::{Adapter, Profile as GpuProfile};
pub use hardware::Hardware;
pub use schedule::{Placement, Schedule};
pub use stock::Stock;
pub use survey::{Survey, SurveyOptions};
