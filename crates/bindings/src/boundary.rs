//! Running native code for Python: without the GIL, open to Ctrl-C, and with typed errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use engine::format::ModelFile;
use pyo3::prelude::*;

/// Taking the GIL can take milliseconds when other threads want it, so it is not done often.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

/// An error, and the class in `powerinfer2.errors` to raise it as.
pub struct Failure {
    class: &'static str,
    message: String,
    details: Vec<usize>,
}

impl Failure {
    pub fn new(class: &'static str, message: impl ToString) -> Self {
        Self { class, message: message.to_string(), details: Vec::new() }
    }

    pub fn internal(cause: &str) -> Self {
        Self::new("InternalError", format!("a bug in powerinfer2: {cause}; please report it"))
    }

    pub fn into_exception(self, py: Python) -> PyErr {
        self.raise(py).unwrap_or_else(|error| error)
    }

    fn raise(self, py: Python) -> PyResult<PyErr> {
        let class = py.import("powerinfer2.errors")?.getattr(self.class)?;
        let mut arguments = vec![self.message.into_pyobject(py)?.into_any()];
        for detail in self.details {
            arguments.push(detail.into_pyobject(py)?.into_any());
        }
        Ok(PyErr::from_value(class.call1(pyo3::types::PyTuple::new(py, arguments)?)?))
    }
}

impl From<engine::Error> for Failure {
    fn from(error: engine::Error) -> Self {
        use engine::Error::*;
        let (class, details) = match error {
            Argument(_) => ("ArgumentError", vec![]),
            ContextOverflow { tokens, context, .. } => ("ContextError", vec![tokens, context]),
            Budget { minimum, .. } => ("BudgetError", vec![minimum]),
            Damaged { .. } => ("ModelFileError", vec![]),
            Read { .. } => ("StorageError", vec![]),
            Closed | Reentered => ("StateError", vec![]),
            Gpu(_) => ("GpuError", vec![]),
            Resource { .. } | Interrupted => ("PowerInferError", vec![]),
        };
        Self { details, ..Self::new(class, error) }
    }
}

impl From<plan::Error> for Failure {
    fn from(error: plan::Error) -> Self {
        match error {
            plan::Error::Unusable(why) => Self::new("PlanError", why),
            plan::Error::Engine(error) => error.into(),
        }
    }
}

impl From<convert::Error> for Failure {
    fn from(error: convert::Error) -> Self {
        match error {
            convert::Error::Checkpoint { .. } => Self::new("CheckpointError", error),
            convert::Error::Unsupported(_) => Self::new("UnsupportedModelError", error),
            convert::Error::Write { .. } => Self::new("StorageError", error),
            convert::Error::WrongHash { .. } => Self::new("DownloadError", error),
            convert::Error::Engine(error) => error.into(),
        }
    }
}

/// The Python thread on whose behalf native code runs.
pub struct Caller {
    checked: Instant,
    raised: Option<PyErr>,
}

impl Caller {
    /// Runs Python code and any pending signal handlers. An exception interrupts the work, and
    /// is what the call then raises.
    pub fn call(&mut self, code: impl FnOnce(Python) -> PyResult<()>) -> engine::Result<()> {
        // A daemon thread cannot attach while the interpreter shuts down.
        let outcome = Python::try_attach(|py| py.check_signals().and_then(|()| code(py)));
        self.checked = Instant::now();
        outcome.ok_or(engine::Error::Interrupted)?.map_err(|raised| {
            self.raised = Some(raised);
            engine::Error::Interrupted
        })
    }

    /// Opens the model file at `path` and runs `work` on it, open to Ctrl-C if its storage stalls.
    pub fn with_file<T: Send + 'static>(
        &mut self,
        path: &Path,
        work: impl FnOnce(ModelFile) -> engine::Result<T> + Send + 'static,
    ) -> engine::Result<T> {
        let owned = path.to_owned();
        engine::patiently(path, &mut || self.poll(), move || work(ModelFile::open(&owned)?))
    }

    /// Gives a `PowerInferWarning`.
    pub fn warn(&mut self, message: &str) -> engine::Result<()> {
        self.call(|py| {
            let category = py.import("powerinfer2.errors")?.getattr("PowerInferWarning")?;
            py.import("warnings")?.call_method1("warn", (message, category)).map(drop)
        })
    }

    /// Lets Ctrl-C through. It is cheap enough to call all the time.
    pub fn poll(&mut self) -> engine::Result<()> {
        if self.checked.elapsed() < SIGNAL_PERIOD { Ok(()) } else { self.call(|_| Ok(())) }
    }
}

/// Runs `work` without the GIL. Its errors, and any panic, become powerinfer2's exceptions.
pub fn detached<T: Send>(
    py: Python,
    work: impl FnOnce(&mut Caller) -> Result<T, Failure> + Send,
) -> PyResult<T> {
    let mut caller = Caller { checked: Instant::now(), raised: None };
    let outcome = py.detach(|| catch_unwind(AssertUnwindSafe(|| work(&mut caller))));
    let outcome = outcome.unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        Err(Failure::internal(owned.or(panic.downcast_ref().copied()).unwrap_or("a panic")))
    });
    outcome.map_err(|failure| caller.raised.unwrap_or_else(|| failure.into_exception(py)))
}
