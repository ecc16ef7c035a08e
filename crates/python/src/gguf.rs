//! Reading GGUF files.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tilewise_gguf::Value;

use crate::error::Result;

#[pyclass(module = "tilewise._native")]
pub(crate) struct Gguf(tilewise_gguf::Gguf);

#[pymethods]
impl Gguf {
    #[new]
    fn new(path: PathBuf) -> Result<Self> {
        Ok(Self(tilewise_gguf::Gguf::open(path)?))
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<HashMap<&str, Bound<'py, PyAny>>> {
        self.0.metadata().map(|(key, value)| Ok((key, to_python(py, value)?))).collect()
    }

    /// Each tensor's shape, with the outermost axis first.
    fn shapes(&self) -> HashMap<&str, &[usize]> {
        self.0.tensors().map(|tensor| (tensor.name(), tensor.shape())).collect()
    }

    /// The name of a tensor's type, and its bytes.
    fn read<'py>(&mut self, py: Python<'py>, name: &str) -> Result<(String, Bound<'py, PyBytes>)> {
        let tensor = self.0.read(name)?;
        let bytes = PyBytes::new_with(py, tensor.bytes().len(), |room| {
            room.copy_from_slice(tensor.bytes());
            Ok(())
        })?;
        Ok((tensor.weights().weight_type().to_string(), bytes))
    }
}

fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Integer(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(values) => {
            let values = values.iter().map(|value| to_python(py, value));
            PyList::new(py, values.collect::<PyResult<Vec<_>>>()?).map(Bound::into_any)
        }
        _ => Ok(py.None().into_bound(py)),
    }
}
