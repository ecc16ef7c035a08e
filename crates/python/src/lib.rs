//! `tilewise._native`, which the Python sources wrap. It is private, but no call of it is unsafe.

mod arguments;
mod cache;
mod error;
mod fork;
mod gguf;
mod matrix;
mod memory;
mod openmp;
mod tensor;
mod threads;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::{PyByteArray, PyList};
    use tilewise_flash_core::{ShardState, attention};

    use crate::arguments::{Keys, Options, float_list};
    #[pymodule_export]
    use crate::cache::Cache;
    use crate::error::{Result, refuse};
    #[pymodule_export]
    use crate::gguf::Gguf;
    #[pymodule_export]
    use crate::matrix::Matrix;
    #[pymodule_export]
    use crate::memory::release_freed_memory;
    use crate::tensor::Tensor;
    use crate::threads::Threads;

    #[pymodule_export]
    const KEY_MULTIPLE: usize = ShardState::KEY_MULTIPLE;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::openmp::note_process();
        crate::fork::register_hooks(module.py())
    }

    /// The instruction set that the kernels use: "avx512", "avx2", "neon" or "portable".
    #[pyfunction]
    fn simd_tier() -> &'static str {
        tilewise_flash_core::simd_tier()
    }

    #[pyfunction]
    fn attend(
        query: &Bound<'_, PyAny>,
        keys: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        options: Options,
        threads: Threads,
        is_head_major: bool,
    ) -> Result<()> {
        let py = query.py();
        let mut query = Tensor::import("query", query)?;
        let mut keys = Keys::import(keys)?;
        let mut out = Tensor::import("out", out)?;
        if is_head_major {
            let all = keys.tensors_mut().iter_mut().chain([&mut query, &mut out]);
            all.for_each(Tensor::swap_heads_and_tokens);
        }
        threads.run(py, || {
            keys.check_appended()?;
            let inputs = keys.tensors().iter().chain([&query]).chain(&options.mask);
            let out = out.floats_mut(inputs)?;
            let visibility = options.visibility();
            let is_all_bf16 = query.is_bf16() && keys.is_bf16()?;
            keys.with_context(|context| {
                options.with_scoring(is_all_bf16, |scoring| {
                    Ok(attention(query.floats()?, context, out, visibility, scoring)?)
                })
            })
        })
    }

    #[pyfunction]
    fn shard_state<'py>(
        query: &Bound<'py, PyAny>,
        keys: &Bound<'py, PyAny>,
        first_key: usize,
        options: Options,
        threads: Threads,
    ) -> Result<Bound<'py, PyByteArray>> {
        let py = query.py();
        let query = Tensor::import("query", query)?;
        let keys = Keys::import(keys)?;
        let bytes = threads.run(py, || {
            let is_all_bf16 = query.is_bf16() && keys.is_bf16()?;
            keys.with_context(|context| {
                options.with_scoring(is_all_bf16, |scoring| {
                    let state = ShardState::new(
                        query.floats()?,
                        context,
                        first_key,
                        options.visibility(),
                        scoring,
                    );
                    Ok(state?.to_bytes()?)
                })
            })
        })?;
        Ok(PyByteArray::new_with(py, bytes.len(), |room| {
            room.copy_from_slice(&bytes);
            Ok(())
        })?)
    }

    #[pyfunction]
    fn finish_shards(
        states: &Bound<'_, PyList>,
        #[pyo3(from_py_with = float_list)] sinks: Option<Vec<f32>>,
        out: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let py = out.py();
        let states = states.iter().map(|state| Tensor::import("a state", &state));
        let states = states.collect::<Result<Vec<_>>>()?;
        let mut out = Tensor::import("out", out)?;
        crate::fork::detach(py, || {
            let [first, later @ ..] = &states[..] else { refuse!("there are no states") };
            let mut merged = ShardState::from_bytes(first.bytes()?)?;
            for state in later {
                merged.append(ShardState::from_bytes(state.bytes()?)?)?;
            }
            Ok(merged.finish(sinks.as_deref(), out.floats_mut(&states)?)?)
        })
    }
}
