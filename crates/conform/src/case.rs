//! One `.safetensors` case: its inputs, its parameters and its judgement.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tilewise_primitives::{View, bf16, f16};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Case {
    pub(crate) op: String,
    #[serde(default)]
    params: BTreeMap<String, Value>,
    #[serde(default)]
    atol: f64,
    #[serde(default)]
    rtol: f64,
    ulp: Option<u32>,
    /// Bounds the root mean square of the differences, in place of each one.
    rms: Option<f64>,
    #[serde(default)]
    refused: bool,
    #[serde(skip)]
    tensors: BTreeMap<String, Tensor>,
    /// What the runner has looked at. Anything else is unknown to it.
    #[serde(skip)]
    used: RefCell<BTreeSet<String>>,
}

pub(crate) struct Tensor {
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Data,
}

pub(crate) enum Data {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
    I8(Vec<i8>),
    U8(Vec<u8>),
    I16(Vec<i16>),
    I32(Vec<i32>),
    Bool(Vec<bool>),
}

/// Evaluates `body` with `view` bound to a tensor that has one of the listed types.
macro_rules! with_view {
    ($tensor:expr, floats, |$view:ident| $body:expr) => {
        with_view!($tensor, [F32 F16 Bf16], |$view| $body)
    };
    ($tensor:expr, numbers, |$view:ident| $body:expr) => {
        with_view!($tensor, [F32 F16 Bf16 I8 U8 I16 I32], |$view| $body)
    };
    ($tensor:expr, [$($variant:ident)*], |$view:ident| $body:expr) => {
        match &$tensor.data {
            $($crate::case::Data::$variant(values) => {
                let $view = tilewise_primitives::View::new(values, &$tensor.shape)?;
                $body
            })*
            _ => anyhow::bail!("a tensor is not one of: {}", stringify!($($variant)*)),
        }
    };
}
pub(crate) use with_view;

/// The elements of a view, in row-major order.
pub(crate) fn elements<T: Copy>(view: View<'_, T>) -> Vec<T> {
    match view.shape().first() {
        None => view.get(&[]).copied().into_iter().collect(),
        Some(&extent) => (0..extent)
            .flat_map(|i| view.selected(0, i).map(elements).unwrap_or_default())
            .collect(),
    }
}

pub(crate) fn widen<T: Into<f64>>(values: Vec<T>) -> Vec<f64> {
    values.into_iter().map(Into::into).collect()
}

impl Tensor {
    pub(crate) fn numbers(&self) -> Result<Vec<f64>> {
        Ok(with_view!(self, numbers, |view| widen(elements(view))))
    }

    pub(crate) fn floats(&self) -> Result<Vec<f32>> {
        Ok(self.numbers()?.into_iter().map(|x| x as f32).collect())
    }
}

impl Case {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        fn decode<T, const SIZE: usize>(bytes: &[u8], from: fn([u8; SIZE]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().map(|&bytes| from(bytes)).collect()
        }
        let bytes = std::fs::read(path)?;
        let (_, header) = SafeTensors::read_metadata(&bytes)?;
        let description = header.metadata().as_ref().and_then(|metadata| metadata.get("case"));
        let mut case: Self =
            serde_json::from_str(description.context("the metadata has no case")?)?;
        for (name, tensor) in SafeTensors::deserialize(&bytes)?.iter() {
            let bytes = tensor.data();
            let data = match tensor.dtype() {
                Dtype::F32 => Data::F32(decode(bytes, f32::from_le_bytes)),
                Dtype::F16 => Data::F16(decode(bytes, f16::from_le_bytes)),
                Dtype::BF16 => Data::Bf16(decode(bytes, bf16::from_le_bytes)),
                Dtype::I8 => Data::I8(decode(bytes, i8::from_le_bytes)),
                Dtype::U8 => Data::U8(bytes.to_vec()),
                Dtype::I16 => Data::I16(decode(bytes, i16::from_le_bytes)),
                Dtype::I32 => Data::I32(decode(bytes, i32::from_le_bytes)),
                Dtype::BOOL => Data::Bool(decode(bytes, |[byte]| byte != 0)),
                other => bail!("{name} has the unknown type {other}"),
            };
            case.tensors.insert(name.to_owned(), Tensor { shape: tensor.shape().to_vec(), data });
        }
        Ok(case)
    }

    pub(crate) fn optional_tensor(&self, name: &str) -> Option<&Tensor> {
        self.used.borrow_mut().insert(format!("tensor {name}"));
        self.tensors.get(name)
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.optional_tensor(name).with_context(|| format!("no tensor {name}"))
    }

    /// Use an `Option` for a parameter that may be absent.
    pub(crate) fn param<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.used.borrow_mut().insert(format!("parameter {name}"));
        T::deserialize(self.params.get(name).unwrap_or(&Value::Null))
            .with_context(|| format!("parameter {name}"))
    }

    pub(crate) fn check_all_used(&self) -> Result<()> {
        let given = self
            .tensors
            .keys()
            .map(|name| format!("tensor {name}"))
            .chain(self.params.keys().map(|name| format!("parameter {name}")));
        given.into_iter().try_for_each(|item| {
            if self.used.borrow().contains(&item) { Ok(()) } else { bail!("unknown {item}") }
        })
    }

    /// Judges a run that gives `want.out`, and perhaps `want.lse` or `want.state`. Only the product's own error
    /// counts as a refusal.
    pub(crate) fn judge(&self, outcome: Result<Vec<Vec<f64>>>) -> Result<()> {
        match outcome {
            Err(error) if self.refused && error.is::<tilewise_primitives::Error>() => Ok(()),
            Err(error) => Err(error),
            Ok(_) if self.refused => bail!("the input was accepted"),
            Ok(results) => {
                self.tensor("want.out")?;
                let second =
                    if self.tensors.contains_key("want.state") { "want.state" } else { "want.lse" };
                let wanted = ["want.out", second]
                    .into_iter()
                    .zip(results)
                    .filter_map(|(name, got)| Some((name, self.optional_tensor(name)?, got)));
                wanted.into_iter().try_for_each(|(name, want, got)| {
                    self.compare(&got, &want.numbers()?).context(name)
                })
            }
        }
    }

    fn compare(&self, got: &[f64], want: &[f64]) -> Result<()> {
        ensure!(got.len() == want.len(), "{} elements, not {}", got.len(), want.len());
        if let Some(bound) = self.rms {
            let squares: f64 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
            let rms = (squares / got.len().max(1) as f64).sqrt();
            ensure!(rms <= bound, "the root mean square error is {rms:e}, above {bound:e}");
            return Ok(());
        }
        let step = |x: f64| i64::from((x.abs() as f32).to_bits()) * x.signum() as i64;
        for (i, (&got, &want)) in got.iter().zip(want).enumerate() {
            let near = (got - want).abs() <= self.atol + self.rtol * want.abs()
                || self.ulp.is_some_and(|ulp| step(got).abs_diff(step(want)) <= ulp.into());
            let same = if got.is_finite() && want.is_finite() {
                near
            } else {
                got == want || (got.is_nan() && want.is_nan())
            };
            ensure!(same, "element {i} is {got:e}, not {want:e}");
        }
        Ok(())
    }
}
