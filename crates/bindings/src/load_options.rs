//! The arguments of `load`, once Python has checked them and has a plan.

use std::path::PathBuf;

use engine::{Error, Mode, PromptCacheOptions};
use kernels::Kernels;
use plan::{GpuPlacement, Plan};
use platform::flash::ReaderKind;
use pyo3::prelude::*;

use crate::boundary::{Caller, detached};
use crate::ceiling::Automatic;
use crate::records::extract;

pub fn reader_named(name: &str) -> engine::Result<ReaderKind> {
    match name {
        "auto" => Ok(ReaderKind::Auto),
        "io_uring" => Ok(ReaderKind::IoUring),
        "aio" => Ok(ReaderKind::Aio),
        "pread" => Ok(ReaderKind::Pread),
        _ => Err(Error::Argument(format!(
            "`reader` is {name:?}; choose auto, io_uring, aio or pread"
        ))),
    }
}

pub fn kernels_named(name: &str) -> engine::Result<Kernels> {
    Kernels::available().find(|kernels| name == "auto" || name == kernels.name()).ok_or_else(|| {
        let names = Kernels::available().map(Kernels::name).collect::<Vec<_>>().join(", ");
        Error::Argument(format!("`kernels` is {name:?}; on this CPU choose auto, {names}"))
    })
}

fn mode_named(name: &str) -> engine::Result<Mode> {
    match name {
        "auto" => Ok(Mode::Auto),
        "exact" => Ok(Mode::Exact),
        "fast" => Ok(Mode::Fast),
        _ => Err(Error::Argument(format!("`mode` is {name:?}; choose auto, exact or fast"))),
    }
}

/// See [`engine::LoadOptions`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct LoadOptions {
    /// All but the draft, whose file is opened only when the model loads.
    options: engine::LoadOptions,
    draft: Option<PathBuf>,
}

#[pymethods]
impl LoadOptions {
    #[new]
    #[pyo3(signature = (
        *, plan, lacks_request_room, headroom, automatic, mode, speculate, draft, prompt_cache,
        prompt_cache_bytes, usage_file, reader, kernels, trace,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes each by its name")]
    fn new(
        plan: &Bound<PyAny>,
        lacks_request_room: bool,
        headroom: usize,
        automatic: Option<&Automatic>,
        mode: &str,
        speculate: bool,
        draft: Option<PathBuf>,
        prompt_cache: Option<PathBuf>,
        prompt_cache_bytes: u64,
        usage_file: Option<PathBuf>,
        reader: &str,
        kernels: &str,
        trace: bool,
    ) -> PyResult<Self> {
        let (py, plan) = (plan.py(), extract::<Plan>(plan)?);
        detached(py, |_| {
            let options = engine::LoadOptions {
                memory: Some(plan.memory),
                lacks_request_room,
                headroom,
                automatic: automatic.map(engine::Automatic::from),
                context: Some(plan.context),
                kv: plan.kv,
                schedule: plan.schedule(),
                offload: plan.gpu.as_ref().map(GpuPlacement::offload).unwrap_or_default(),
                reader: reader_named(reader)?,
                kernels: Some(kernels_named(kernels)?),
                mode: mode_named(mode)?,
                speculate,
                draft: None,
                prompt_cache: prompt_cache
                    .map(|folder| PromptCacheOptions { folder, most_bytes: prompt_cache_bytes }),
                usage_file,
                trace,
                stall_limit: None,
                memory_probe: Default::default(),
            };
            Ok(Self { options, draft })
        })
    }
}

impl LoadOptions {
    /// The engine's options, with the draft's file open.
    pub fn open(&self, caller: &mut Caller) -> engine::Result<engine::LoadOptions> {
        let draft = self.draft.as_deref().map(|path| caller.with_file(path, Ok)).transpose()?;
        Ok(engine::LoadOptions { draft, ..self.options.clone() })
    }
}
