//! A KV cache that Python's threads can share.

use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use pyo3::prelude::*;
use pyo3::types::PyList;
use tilewise_flash_core::{CacheConfig, DynView, KvCache, Storage, View, Window};
use tilewise_primitives::dequantize;

use crate::error::{Error, Result, refuse};
use crate::fork::detach;
use crate::memory::filled;
use crate::tensor::Tensor;
use crate::threads::Threads;

/// Every method releases the GIL before it waits for the lock.
#[pyclass(frozen, module = "tilewise._native")]
pub(crate) struct Cache(RwLock<KvCache>);

impl Cache {
    pub(crate) fn read(&self) -> Result<RwLockReadGuard<'_, KvCache>> {
        self.0.read().map_err(|error| Error::new(error.to_string()))
    }

    fn write(&self) -> Result<RwLockWriteGuard<'_, KvCache>> {
        self.0.write().map_err(|error| Error::new(error.to_string()))
    }
}

#[pymethods]
impl Cache {
    #[new]
    fn new(shape: [usize; 4], storage: &str, capacity_bytes: Option<usize>) -> Result<Self> {
        let [layers, kv_heads, head_dim, value_dim] = shape;
        let storage = match storage {
            "f32" => Storage::F32,
            "f16" => Storage::F16,
            "bf16" => Storage::Bf16,
            "int8" => Storage::Int8,
            "int4" => Storage::Int4,
            _ => refuse!("storage is {storage:?}, but f32, f16, bf16, int8 or int4 is expected"),
        };
        let config = CacheConfig::new(layers, kv_heads, head_dim)
            .value_dim(value_dim)
            .storage(storage)
            .capacity_bytes(capacity_bytes.unwrap_or(usize::MAX));
        Ok(Self(RwLock::new(KvCache::new(config)?)))
    }

    fn create(&self, py: Python<'_>, window: Option<usize>) -> Result<u64> {
        detach(py, || {
            let mut cache = self.write()?;
            let sequence = match window {
                Some(left) => cache.create_windowed(Window::new(left)),
                None => cache.create(),
            };
            Ok(sequence?.into())
        })
    }

    fn fork(&self, py: Python<'_>, sequence: u64) -> Result<u64> {
        detach(py, || Ok(self.write()?.fork(sequence.into())?.into()))
    }

    fn free(&self, py: Python<'_>, sequence: u64) -> Result<()> {
        detach(py, || Ok(self.write()?.free(sequence.into())?))
    }

    fn truncate(&self, py: Python<'_>, sequence: u64, length: usize) -> Result<()> {
        detach(py, || Ok(self.write()?.truncate(sequence.into(), length)?))
    }

    fn length(&self, py: Python<'_>, sequence: u64) -> Result<usize> {
        detach(py, || Ok(self.read()?.positions(sequence.into())?.end))
    }

    fn layer_length(&self, py: Python<'_>, sequence: u64, layer: usize) -> Result<usize> {
        detach(py, || Ok(self.read()?.layer_positions(sequence.into(), layer)?.end))
    }

    fn used_bytes(&self, py: Python<'_>) -> Result<usize> {
        detach(py, || Ok(self.read()?.used_bytes()))
    }

    fn allocated_bytes(&self, py: Python<'_>) -> Result<usize> {
        detach(py, || Ok(self.read()?.allocated_bytes()))
    }

    fn shrink_to_fit(&self, py: Python<'_>) -> Result<()> {
        detach(py, || self.write().map(|mut cache| cache.shrink_to_fit()))
    }

    fn append(
        &self,
        sequence: u64,
        layer: usize,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let keys = Tensor::import("key", key)?;
        let values = Tensor::import("value", value)?;
        threads.run(key.py(), || {
            let mut cache = self.write()?;
            Ok(cache.append(sequence.into(), layer, keys.floats()?, values.floats()?)?)
        })
    }

    /// Adds the same number of tokens to layer 0 of each sequence, from `[sequences, heads, tokens, dim]`.
    fn append_batch(
        &self,
        sequences: &Bound<'_, PyList>,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let (keys, values) = (Tensor::import("key", key)?, Tensor::import("value", value)?);
        let tokens = keys.shape().get(2).copied().unwrap_or(0);
        let steps = sequences.iter().map(|handle| Ok((handle.extract::<u64>()?.into(), tokens)));
        let steps = steps.collect::<PyResult<Vec<_>>>()?;
        threads.run(key.py(), || {
            let (mut key_copy, mut value_copy) = (Vec::new(), Vec::new());
            let keys = end_to_end(keys.floats()?, &mut key_copy)?;
            let values = end_to_end(values.floats()?, &mut value_copy)?;
            Ok(self.write()?.append_batch(&steps, 0, keys, values)?)
        })
    }

    /// Copies layer 0 of a sequence, from position `start`, to tensors of `[tokens, heads, dim]`.
    fn export(
        &self,
        sequence: u64,
        start: usize,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let (mut keys, mut values) = (Tensor::import("key", key)?, Tensor::import("value", value)?);
        threads.run(key.py(), || {
            let keys = keys.floats_mut([&values])?;
            Ok(self.read()?.export(sequence.into(), 0, start, keys, values.floats_mut([])?)?)
        })
    }
}

/// `[sequences, heads, tokens, dim]` as `[sequences * tokens, heads, dim]`, in `copy` if no view can be that.
fn end_to_end<'a>(batch: DynView<'a>, copy: &'a mut Vec<f32>) -> Result<DynView<'a>> {
    let &[sequences, heads, tokens, dim] = batch.shape() else {
        refuse!("a tensor has shape {:?}, but four axes are expected", batch.shape())
    };
    let (batch, shape) = (batch.permuted(&[0, 2, 1, 3])?, [sequences * tokens, heads, dim]);
    if let Ok(view) = batch.reshaped(&shape) {
        return Ok(view);
    }
    *copy = filled(shape.iter().product(), 0.0)?;
    dequantize(batch, copy)?;
    Ok(View::new(copy, &shape)?.erased())
}
