//! `powerinfer2._core`: Python types, GIL release and exceptions, and nothing else.

#![forbid(unsafe_code)]

mod answer;
mod boundary;
mod ceiling;
mod conversion;
mod device;
mod handle;
mod header;
mod load_options;
mod model;
mod origin;
mod planning;
mod records;
mod runs;
mod sha256;
mod smt;
mod tokenizer;

use pyo3::prelude::*;

/// It lets the engine hold a schema to its room.
#[global_allocator]
static ALLOCATOR: platform::MeteredAllocator = platform::MeteredAllocator;

/// The native half of powerinfer2. It is private, and can change in any release.
#[pymodule]
mod _core {
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::answer::{Answers, Cancellation, Guide, Logprob, Request, Stats, Step};
    use crate::boundary::detached;
    #[pymodule_export]
    use crate::ceiling::{Automatic, Budget};
    #[pymodule_export]
    use crate::conversion::{ConversionJob, dequantize, resolve_weights};
    #[pymodule_export]
    use crate::device::{
        Device, Gpu, Measurement, MemoryLimit, Topology, find_gpu, is_busy, measure_device,
        measure_gpu, memory_limit, topology,
    };
    #[pymodule_export]
    use crate::header::{Header, LayerSparsity, read_header, read_header_json};
    #[pymodule_export]
    use crate::load_options::LoadOptions;
    #[pymodule_export]
    use crate::model::{Engine, ModelInfo, Recall};
    #[pymodule_export]
    use crate::planning::{MemoryLayout, ModelCosts, ModelFacts, Planner, Speeds};
    #[pymodule_export]
    use crate::records::{
        check_placement, check_plan, placement_from_json, placement_to_json, plan_from_json,
        plan_to_json,
    };
    #[pymodule_export]
    use crate::runs::{PaceMeter, RunHistory};
    #[pymodule_export]
    use crate::sha256::Sha256;
    #[pymodule_export]
    use crate::smt::{Floor, Ladder, LinearExpression, Program};
    #[pymodule_export]
    use crate::tokenizer::{AddedToken, Tokenizer};

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    /// The files of a checkpoint, besides its config and weights, that conversion reads.
    #[pyfunction]
    fn text_files() -> Vec<&'static str> {
        convert::text_files()
    }

    /// `None` unless `data` is UTF-8, or UTF-16 with a BOM.
    #[pyfunction]
    fn decode_text(data: &[u8]) -> Option<std::borrow::Cow<'_, str>> {
        engine::text::decode(data)
    }

    #[pyfunction]
    fn available_memory() -> Option<u64> {
        platform::available_memory()
    }

    /// What a model gets if `memory` is left out, or 0 where the system does not say.
    #[pyfunction]
    fn automatic_ceiling() -> usize {
        engine::memory::automatic_ceiling().unwrap_or(0)
    }

    #[pyfunction]
    fn weight_files(py: Python, folder: PathBuf) -> PyResult<Vec<String>> {
        detached(py, |_| Ok(convert::weight_files(&folder)?))
    }

    /// Checks all of a model file against its checksums.
    #[pyfunction]
    fn verify(py: Python, path: PathBuf, progress: Py<PyAny>) -> PyResult<()> {
        detached(py, |caller| {
            let (header, file) = caller.with_file(&path, |file| Ok((file.header()?, file)))?;
            let mut report =
                |done, total| caller.call(|py| progress.call1(py, (done, total)).map(drop));
            Ok(file.verify_all(&header, &mut report)?)
        })
    }
}
