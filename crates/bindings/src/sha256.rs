//! A SHA-256 that one process can save and another go on with, which `hashlib`'s cannot.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sha2::Digest;
use sha2::digest::common::hazmat::SerializableState;

/// The hash of the bytes so far.
#[pyclass]
pub struct Sha256(sha2::Sha256);

#[pymethods]
impl Sha256 {
    /// Goes on from a saved `state`, or else starts with no bytes.
    #[new]
    #[pyo3(signature = (state=None))]
    fn new(state: Option<&[u8]>) -> PyResult<Self> {
        let Some(state) = state else { return Ok(Self(sha2::Sha256::new())) };
        let restored = state.try_into().ok().and_then(|own| sha2::Sha256::deserialize(own).ok());
        restored.map(Self).ok_or_else(|| PyValueError::new_err("not the state of a SHA-256"))
    }

    fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn state(&self) -> Vec<u8> {
        self.0.serialize().to_vec()
    }

    fn digest(&self) -> Vec<u8> {
        self.0.clone().finalize().to_vec()
    }
}
