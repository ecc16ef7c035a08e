//! A KV cache that Python's threads can share.

use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use pyo3::prelude::*;
use tilewise_flash_core::{CacheConfig, KvCache, Storage, Window};

use crate::error::{Error, Result, refuse};
use crate::fork::detach;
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
}
