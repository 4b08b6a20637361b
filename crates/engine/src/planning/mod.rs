//! The engine's side of planning. It states the facts, and obeys the choices.
//!
//! A [`Survey`] says what a model needs and does, and [`Hardware`] what this device can do. The
//! planner, which is in Python beside Z3, turns the two into a schedule, and a budget then
//! divides the memory as that says. With a GPU, it first chooses from the [`Stock`] what goes there.

mod flash_probe;
mod hardware;
mod stock;
mod survey;
mod workload;

pub use gpu::{Adapter, Profile as GpuProfile};
pub use hardware::Hardware;
pub use stock::Stock;
pub use survey::{Survey, SurveyOptions};
