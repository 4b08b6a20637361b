//! The work that the engine does for one token, as facts for the planner's cost model.
//!
//! The sums and constants come from the code that does the work, so the two cannot drift apart.

mod gpu_candidates;
mod mass;
mod miss_curve;
mod state_work;
mod workload;

pub use gpu_candidates::{ClusterCandidate, GpuCandidates, LayerCandidates, MatrixCandidate};
pub use mass::Mass;
pub use workload::{Foresight, Side, Workload};

pub use self::state_work::{StateCost, StateWork};
pub use crate::pipeline::{MAX_MERGED_BUNDLES, longest_merged_gap};
