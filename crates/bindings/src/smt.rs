//! The tables that the planner hands to Z3, and the calls to the Python object that runs it.

use std::collections::BTreeMap;

use plan::{Optimizer, Optimum, Packer};
use pyo3::prelude::*;

use crate::boundary::{Caller, Failure, detached};

/// See [`plan::Program`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Program {
    option_counts: Vec<usize>,
    floors: Vec<Vec<Floor>>,
    excesses: Vec<LinearExpression>,
    goal: LinearExpression,
}

/// See [`plan::Floor`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct Floor {
    value: LinearExpression,
    condition: Option<(usize, usize)>,
}

/// See [`plan::LinearExpression`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct LinearExpression {
    constant: f64,
    factors: BTreeMap<usize, f64>,
}

/// See [`plan::Ladder`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Ladder {
    size: usize,
    gains: Vec<u64>,
    least: usize,
}

impl From<&plan::Program> for Program {
    fn from(program: &plan::Program) -> Self {
        let linear = |own: &plan::LinearExpression| LinearExpression {
            constant: own.constant,
            factors: own.factors.clone(),
        };
        let floor =
            |own: &plan::Floor| Floor { value: linear(&own.value), condition: own.condition };
        Self {
            option_counts: program.option_counts.clone(),
            floors: program.floors.iter().map(|own| own.iter().map(floor).collect()).collect(),
            excesses: program.excesses.iter().map(linear).collect(),
            goal: linear(&program.goal),
        }
    }
}

/// A `powerinfer2._planning.smt.Z3`, or none.
pub struct Z3<'a> {
    object: Option<&'a Py<PyAny>>,
    caller: &'a mut Caller,
    /// Whether Z3 has solved every problem so far. After one failure it is asked no more.
    is_available: bool,
}

impl Z3<'_> {
    /// Runs `work` as [`detached`] does, and then tells `object` whether Z3 is still available.
    pub fn with<T: Send>(
        py: Python,
        object: Option<Py<PyAny>>,
        work: impl FnOnce(&mut Z3) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let is_available = match &object {
            Some(object) => object.bind(py).getattr("is_available")?.is_truthy()?,
            None => false,
        };
        let (result, is_available) = detached(py, |caller| {
            let mut z3 = Z3 { object: object.as_ref(), caller, is_available };
            Ok((work(&mut z3)?, z3.is_available))
        })?;
        if let Some(object) = object {
            object.bind(py).setattr("is_available", is_available)?;
        }
        Ok(result)
    }

    fn ask<T>(
        &mut self,
        question: impl FnOnce(&Bound<PyAny>) -> PyResult<Option<T>>,
    ) -> plan::Result<Option<T>> {
        let mut answer = None;
        if let Some(object) = self.object.filter(|_| self.is_available) {
            self.caller.call(|py| question(object.bind(py)).map(|own| answer = own))?;
        }
        self.is_available = answer.is_some();
        Ok(answer)
    }
}

impl Optimizer for Z3<'_> {
    fn minimize(&mut self, program: &plan::Program) -> plan::Result<Option<Optimum>> {
        self.ask(|z3| {
            let optimum = z3.call_method1("minimize", (Program::from(program),))?;
            if optimum.is_none() {
                return Ok(None);
            }
            let value = optimum.getattr("value")?.extract()?;
            Ok(Some(Optimum { value, options: optimum.getattr("options")?.extract()? }))
        })
    }

    fn is_available(&self) -> bool {
        self.is_available
    }

    fn reject(&mut self) {
        self.is_available = false;
    }
}

impl Packer for Z3<'_> {
    fn pack(
        &mut self,
        ladders: &[plan::Ladder],
        capacity: usize,
    ) -> plan::Result<Option<Vec<usize>>> {
        let ladder = |plan::Ladder { size, gains, least }| Ladder { size, gains, least };
        let ladders = Vec::from_iter(ladders.iter().cloned().map(ladder));
        self.ask(|z3| {
            let counts: Option<Vec<usize>> =
                z3.call_method1("pack", (ladders, capacity))?.extract()?;
            Ok(counts)
        })
    }
}
