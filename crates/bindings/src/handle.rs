//! A loaded model as Python's objects share it: it can be closed, and it does not survive fork.

use std::sync::{Arc, Mutex};

use engine::{Error, Interrupt, Model};
use platform::lock;
use pyo3::prelude::*;

use crate::boundary::{Failure, detached};

#[derive(Clone)]
pub struct ModelHandle(Arc<Shared>);

struct Shared {
    /// `None` once the model is closed. Each call in progress holds the model too.
    model: Mutex<Option<Arc<Model>>>,
    /// The process that loaded it. A forked child has neither the threads nor the memory.
    process: u32,
}

impl ModelHandle {
    pub fn new(model: Model) -> Self {
        let model = Mutex::new(Some(Arc::new(model)));
        Self(Arc::new(Shared { model, process: std::process::id() }))
    }

    /// Runs `work` without the GIL, and then gives the model's notices as warnings.
    pub fn run<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&Model, &mut Interrupt) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        detached(py, |caller| {
            if self.0.is_forked() {
                let complaint = "a model does not survive fork; load it in the child";
                return Err(Failure::new("StateError", complaint));
            }
            let model = lock(&self.0.model).clone().ok_or(Error::Closed)?;
            let result = work(&model, &mut || caller.poll())?;
            model.take_notices().iter().try_for_each(|notice| caller.warn(notice))?;
            Ok(result)
        })
    }

    /// Reads from the model without the GIL, and leaves its notices for a later call. `None` if
    /// the model is closed, or in a forked child.
    pub fn peek<T: Send>(
        &self,
        py: Python,
        read: impl FnOnce(&Model) -> T + Send,
    ) -> PyResult<Option<T>> {
        if self.0.is_forked() {
            return Ok(None);
        }
        detached(py, |_| {
            let model = lock(&self.0.model).clone();
            Ok(model.as_deref().map(read))
        })
    }

    /// Frees the model. It does nothing in a forked child, or a second time.
    pub fn close(&self, py: Python) -> PyResult<()> {
        if self.0.is_forked() {
            return Ok(());
        }
        detached(py, |caller| {
            let model = lock(&self.0.model).clone();
            model.map(|model| model.close(&mut || caller.poll())).transpose()?;
            *lock(&self.0.model) = None;
            platform::trim_heap();
            Ok(())
        })
    }
}

impl Shared {
    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.is_forked() {
            std::mem::forget(std::mem::take(&mut self.model));
        }
    }
}
