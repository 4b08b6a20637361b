//! Carries plans between Rust's structs and Python's dataclasses of the same names and fields.
//!
//! `Plan` has to stay a dataclass, so that `dataclasses.replace` works on it. A user can then put
//! any object in any field, so every field is checked on its way here, as a stored plan's is.

use plan::{Error, GpuPlacement, Plan, Record};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde_json::{Number, Value};

use crate::boundary::{Failure, detached};

/// A plan holds a placement, which holds lists of numbers. Anything deeper is not a plan.
const MOST_DEPTH: usize = 4;

/// A record that has a dataclass in `powerinfer2._planning.plan`.
pub trait Dataclass: Record {
    const CLASS: &str;
    /// What errors put before the name of a field.
    const PREFIX: &str;
}

impl Dataclass for Plan {
    const CLASS: &str = "Plan";
    const PREFIX: &str = "";
}

impl Dataclass for GpuPlacement {
    const CLASS: &str = "GpuPlacement";
    const PREFIX: &str = "gpu.";
}

/// Raises `PlanError` if a field of the dataclass is wrong.
pub fn extract<R: Dataclass>(object: &Bound<PyAny>) -> PyResult<R> {
    let record = to_value(object, R::PREFIX.trim_end_matches('.'), 0)
        .and_then(|fields| R::from_fields(&fields, R::PREFIX));
    record.map_err(|why| {
        Failure::new("PlanError", format!("in the plan, {why}")).into_exception(object.py())
    })
}

pub fn to_dataclass<'py, R: Dataclass>(py: Python<'py>, record: &R) -> PyResult<Bound<'py, PyAny>> {
    let class = py.import("powerinfer2._planning.plan")?.getattr(R::CLASS)?;
    class.call((), Some(to_object(py, &record.fields())?.cast::<PyDict>()?))
}

fn to_object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => (*flag).into_bound_py_any(py),
        Value::Number(number) => match number.as_u64() {
            Some(whole) => whole.into_bound_py_any(py),
            None => number.as_f64().into_bound_py_any(py),
        },
        Value::String(text) => text.as_str().into_bound_py_any(py),
        Value::Array(items) => {
            let items: PyResult<Vec<_>> = items.iter().map(|item| to_object(py, item)).collect();
            Ok(PyTuple::new(py, items?)?.into_any())
        }
        Value::Object(fields) => {
            let dict = PyDict::new(py);
            for (name, field) in fields {
                dict.set_item(name.as_str(), to_object(py, field)?)?;
            }
            Ok(dict.into_any())
        }
    }
}

/// `name` is the path of the field that holds `object`.
fn to_value(object: &Bound<PyAny>, name: &str, depth: usize) -> plan::Result<Value> {
    let foreign = || {
        let spelled = object.repr().map(|repr| repr.to_string()).unwrap_or_default();
        let brief = String::from_iter(spelled.chars().take(40));
        Error::Unusable(format!("`{name}` is {brief}, which a plan cannot hold"))
    };
    if object.is_none() {
        Ok(Value::Null)
    } else if object.is_instance_of::<PyBool>() {
        object.extract().map(Value::Bool).map_err(|_| foreign())
    } else if object.is_instance_of::<PyInt>() {
        object.extract::<i64>().map(Value::from).map_err(|_| foreign())
    } else if object.is_instance_of::<PyFloat>() {
        object.extract().ok().and_then(Number::from_f64).map(Value::Number).ok_or_else(foreign)
    } else if object.is_instance_of::<PyString>() {
        object.extract().map(Value::String).map_err(|_| foreign())
    } else if depth == MOST_DEPTH {
        Err(foreign())
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let item = |(index, item): (usize, PyResult<Bound<PyAny>>)| {
            to_value(&item.map_err(|_| foreign())?, &format!("{name}[{index}]"), depth + 1)
        };
        object.try_iter().map_err(|_| foreign())?.enumerate().map(item).collect()
    } else {
        let field = |(key, field): (String, Bound<PyAny>)| -> plan::Result<_> {
            let path = format!("{name}.{key}");
            Ok((key, to_value(&field, path.trim_start_matches('.'), depth + 1)?))
        };
        fields_of(object).map_err(|_| foreign())?.into_iter().map(field).collect()
    }
}

/// The items of a dict, or the fields of a dataclass.
fn fields_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    let is_dict = object.is_instance_of::<PyDict>();
    let keys = if is_dict { object.clone() } else { object.getattr("__dataclass_fields__")? };
    let mut fields = Vec::new();
    for key in keys.try_iter()? {
        let key: String = key?.extract()?;
        let field = if is_dict { object.get_item(&*key)? } else { object.getattr(&*key)? };
        fields.push((key, field));
    }
    Ok(fields)
}

#[pyfunction]
pub fn check_plan(plan: &Bound<PyAny>) -> PyResult<()> {
    extract::<Plan>(plan).map(drop)
}

#[pyfunction]
pub fn plan_to_json(plan: &Bound<PyAny>) -> PyResult<String> {
    Ok(extract::<Plan>(plan)?.to_json())
}

#[pyfunction]
pub fn plan_from_json<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyAny>> {
    to_dataclass(py, &detached(py, |_| Ok(Plan::from_json(text)?))?)
}

#[pyfunction]
pub fn check_placement(placement: &Bound<PyAny>) -> PyResult<()> {
    extract::<GpuPlacement>(placement).map(drop)
}

#[pyfunction]
pub fn placement_to_json(placement: &Bound<PyAny>) -> PyResult<String> {
    Ok(extract::<GpuPlacement>(placement)?.to_json())
}

#[pyfunction]
pub fn placement_from_json<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyAny>> {
    to_dataclass(py, &detached(py, |_| Ok(GpuPlacement::from_json(text)?))?)
}
