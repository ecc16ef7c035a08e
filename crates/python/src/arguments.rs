//! Attention's keys and options, as Python gives them.

use std::slice;

use pyo3::prelude::*;
use pyo3::types::PyList;
use tilewise_flash_core::{Context, Scoring, SequenceId, Storage, Visibility, has_bf16_products};

use crate::cache::Cache;
use crate::error::{Result, refuse};
use crate::memory::filled;
use crate::tensor::{ElementKind, Tensor};

pub(crate) enum Keys {
    /// Keys and values.
    Tensors([Tensor; 2]),
    Cached {
        cache: Py<Cache>,
        sequences: Vec<SequenceId>,
        layer: usize,
    },
}

impl Keys {
    /// From `(key, value)` or `(cache, sequences, layer)`.
    pub(crate) fn import(keys: &Bound<'_, PyAny>) -> Result<Self> {
        if keys.len()? == 2 {
            let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = keys.extract()?;
            return Ok(Self::Tensors([
                Tensor::import("key", &key)?,
                Tensor::import("value", &value)?,
            ]));
        }
        let (cache, sequences, layer): (_, Bound<'_, PyList>, _) = keys.extract()?;
        let sequences = sequences.iter().map(|handle| handle.extract::<u64>().map(Into::into));
        Ok(Self::Cached { cache, sequences: sequences.collect::<PyResult<_>>()?, layer })
    }

    pub(crate) fn tensors(&self) -> &[Tensor] {
        if let Self::Tensors(tensors) = self { tensors } else { &[] }
    }

    pub(crate) fn tensors_mut(&mut self) -> &mut [Tensor] {
        if let Self::Tensors(tensors) = self { tensors } else { &mut [] }
    }

    /// It may wait for a cache, so the caller has released the GIL.
    pub(crate) fn is_bf16(&self) -> Result<bool> {
        Ok(match self {
            Self::Tensors(tensors) => tensors.iter().all(Tensor::is_bf16),
            Self::Cached { cache, .. } => cache.get().read()?.storage() == Storage::Bf16,
        })
    }

    /// Attention over no keys gives zeros, which would hide a forgotten `append` or a wrong layer.
    pub(crate) fn check_appended(&self) -> Result<()> {
        let Self::Cached { cache, sequences, layer } = self else { return Ok(()) };
        let cache = cache.get().read()?;
        for &sequence in sequences {
            if cache.layer_positions(sequence, *layer)?.end == 0 {
                let sequence = u64::from(sequence);
                refuse!("layer {layer} of sequence {sequence} has no keys: append to it first");
            }
        }
        Ok(())
    }

    /// It may wait for a cache, so the caller has released the GIL.
    pub(crate) fn with_context<R>(&self, task: impl FnOnce(Context<'_>) -> Result<R>) -> Result<R> {
        match self {
            Self::Tensors([keys, values]) => {
                task(Context::tensors(keys.floats()?, values.floats()?))
            }
            Self::Cached { cache, sequences, layer } => {
                task(Context::cached(&*cache.get().read()?, *layer, sequences))
            }
        }
    }
}

/// The fields of `tilewise._options.Options`.
#[derive(FromPyObject)]
pub(crate) struct Options {
    causal: bool,
    window: Option<(Option<usize>, Option<usize>)>,
    query_start: Option<i64>,
    scale: Option<f32>,
    soft_cap: Option<f32>,
    #[pyo3(from_py_with = import_mask)]
    pub(crate) mask: Option<Tensor>,
    #[pyo3(from_py_with = float_list)]
    alibi: Option<Vec<f32>>,
    #[pyo3(from_py_with = float_list)]
    sinks: Option<Vec<f32>>,
    round_to_bf16: Option<bool>,
}

fn import_mask(mask: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    Ok(if mask.is_none() { None } else { Some(Tensor::import("mask", mask)?) })
}

/// Only a real list will do: pyo3 believes any sequence's length, and aborts if it cannot allocate that.
pub(crate) fn float_list(list: &Bound<'_, PyAny>) -> PyResult<Option<Vec<f32>>> {
    let list: Option<Bound<'_, PyList>> = list.extract()?;
    list.map(|list| list.iter().map(|item| item.extract()).collect()).transpose()
}

impl Options {
    pub(crate) fn visibility(&self) -> Visibility<'static> {
        let (left, right) = self.window.unwrap_or_default();
        let visibility = Visibility::window(left, if self.causal { Some(0) } else { right });
        self.query_start.map_or(visibility, |start| visibility.query_start(start))
    }

    pub(crate) fn with_scoring<R>(
        &self,
        is_all_bf16: bool,
        task: impl FnOnce(&Scoring<'_>) -> Result<R>,
    ) -> Result<R> {
        let mut scoring = Scoring::new();
        scoring = self.scale.map_or(scoring, |scale| scoring.scale(scale));
        scoring = self.soft_cap.map_or(scoring, |cap| scoring.soft_cap(cap));
        scoring = self.alibi.as_ref().map_or(scoring, |slopes| scoring.alibi(slopes));
        scoring = self.sinks.as_ref().map_or(scoring, |sinks| scoring.sinks(sinks));
        let rounds = self.round_to_bf16.unwrap_or(is_all_bf16 && has_bf16_products());
        scoring = if rounds { scoring.round_to_bf16() } else { scoring };
        match &self.mask {
            None => task(&scoring),
            Some(mask) if mask.kind == ElementKind::Bool => {
                with_booleans(mask.span(), |keep| task(&scoring.mask(mask.view_of(keep)?)))
            }
            Some(bias) => task(&scoring.bias(bias.floats()?)),
        }
    }
}

/// Python takes any byte but 0 for true, and Rust only 1, so a mask with another is copied.
fn with_booleans<R>(bytes: &[u8], task: impl FnOnce(&[bool]) -> Result<R>) -> Result<R> {
    if bytes.iter().fold(0, |bits, byte| bits | byte) <= 1 {
        // SAFETY: every byte was just found to be 0 or 1.
        return task(unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) });
    }
    let mut copy = filled(bytes.len(), false)?;
    copy.iter_mut().zip(bytes).for_each(|(keep, &byte)| *keep = byte != 0);
    task(&copy)
}
