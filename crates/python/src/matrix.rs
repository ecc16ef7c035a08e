//! A layer's packed weights.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tilewise_primitives::{
    BlockFormat, DynView, DynViewMut, Gemm, Linear, Rounding, Routing, View, ViewMut, WeightType,
    Weights, dequantize, quantize_blocks,
};

use crate::error::{Result, refuse};
use crate::memory::filled;
use crate::tensor::Tensor;
use crate::threads::Threads;

/// Weights are widened and quantised about this many at a time, which stay in L2 or L3.
const QUANTIZED_AT_ONCE: usize = 1 << 20;

/// Weights of `[outputs, inputs]`. Those of several experts lie one after another. They never change.
#[pyclass(frozen, module = "tilewise._native")]
pub(crate) struct Matrix {
    layer: Linear,
    stored: WeightType,
}

impl Matrix {
    fn of(weights: Weights<'_>) -> Result<Self> {
        Ok(Self { layer: Linear::new(weights)?, stored: weights.weight_type() })
    }

    /// As in PyTorch, floats are multiplied in bf16 only if the activations already are bf16.
    fn options(&self, x: &Tensor) -> Gemm<'static> {
        match self.stored {
            WeightType::Float(_) if !x.is_bf16() => Gemm::new().rounding(Rounding::None),
            _ => Gemm::new(),
        }
    }

    /// The inverse of `from_bytes`.
    fn unpack(&self, bytes: &mut [u8]) -> Result<()> {
        let WeightType::Float(float) = self.stored else { return Ok(self.layer.to_blocks(bytes)?) };
        let (outputs, inputs) = self.shape();
        let mut all = filled(outputs, 0)?;
        all.iter_mut().zip(0..).for_each(|(id, row)| *id = row);
        let out = DynViewMut::from_bytes(float, bytes, &[outputs, inputs], &[inputs, 1])?;
        Ok(self.layer.gather_rows(&all, out)?)
    }
}

#[pymethods]
impl Matrix {
    /// Packs an array of floats as it is, or quantised to `format`.
    #[new]
    fn new(weights: &Bound<'_, PyAny>, format: Option<&str>, threads: Threads) -> Result<Self> {
        let floats = Tensor::import("weight", weights)?;
        let format = format.map(str::parse).transpose()?;
        threads.run(weights.py(), || {
            let floats = floats.floats()?;
            let Some(format) = format else { return Self::of(floats.into()) };
            Self::of(Weights::new(format, &quantized(floats, format)?, floats.shape())?)
        })
    }

    /// From a tensor's bytes as a GGUF file holds them. Pickles call this too.
    #[staticmethod]
    fn from_bytes(
        py: Python<'_>,
        format: &str,
        bytes: &[u8],
        shape: [usize; 2],
        threads: Threads,
    ) -> Result<Self> {
        let stored: WeightType = format.parse()?;
        threads.run(py, || Self::of(Weights::new(stored, bytes, &shape)?))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let (outputs, inputs) = self.shape();
        let bytes = PyBytes::new_with(py, self.stored.size_bytes(&[outputs, inputs])?, |bytes| {
            Ok(Threads::ONE.run(py, || self.unpack(bytes))?)
        })?;
        let arguments = (self.format(), bytes, self.shape(), (1, false));
        Ok((py.get_type::<Self>().getattr("from_bytes")?, arguments).into_bound_py_any(py)?)
    }

    /// The name of the type in GGUF files, such as `BF16` or `Q4_K`.
    #[getter]
    fn format(&self) -> String {
        self.stored.to_string()
    }

    #[getter]
    fn shape(&self) -> (usize, usize) {
        (self.layer.outputs(), self.layer.inputs())
    }

    #[getter]
    fn size_bytes(&self) -> usize {
        self.layer.size_bytes()
    }

    /// `out = x * weightsᵀ + bias`. The bias is no part of the matrix, so that layers can share one.
    fn multiply(
        &self,
        x: &Bound<'_, PyAny>,
        bias: Option<&Bound<'_, PyAny>>,
        out: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let py = x.py();
        let (x, mut out) = (Tensor::import("x", x)?, Tensor::import("out", out)?);
        let bias = bias.map(|bias| Tensor::import("bias", bias)).transpose()?;
        threads.run(py, || {
            let mut gemm = self.options(&x);
            if let Some(bias) = &bias {
                gemm = gemm.residual(bias.floats()?);
            }
            let out = out.floats_mut([&x].into_iter().chain(&bias))?;
            Ok(self.layer.run_with(gemm, x.floats()?, out)?)
        })
    }

    /// Copies the rows that `ids` names to `out`, as floats.
    fn gather(
        &self,
        ids: &Bound<'_, PyAny>,
        out: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let py = ids.py();
        let (ids, mut out) = (Tensor::import("ids", ids)?, Tensor::import("out", out)?);
        threads.run(py, || Ok(self.layer.gather_rows(&ids.indices()?, out.floats_mut([])?)?))
    }

    /// Multiplies each row of `x` by the experts that its row of `ids` names. `out` gets a row for each
    /// choice, in the order of the experts.
    fn routed(
        &self,
        x: &Bound<'_, PyAny>,
        ids: &Bound<'_, PyAny>,
        experts: usize,
        out: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let py = x.py();
        let (x, ids) = (Tensor::import("x", x)?, Tensor::import("ids", ids)?);
        let mut out = Tensor::import("out", out)?;
        threads.run(py, || {
            let (routing, out) = (routing(&ids, experts)?, out.floats_mut([&x])?);
            Ok(self.layer.run_routed_with(self.options(&x), x.floats()?, &routing, out)?)
        })
    }

    /// Multiplies rows in the order of `routed`, each by its expert, and adds each product, times its
    /// share, to its token's row of `out`.
    fn grouped(
        &self,
        x: &Bound<'_, PyAny>,
        choices: (Bound<'_, PyAny>, Bound<'_, PyAny>),
        experts: usize,
        out: &Bound<'_, PyAny>,
        threads: Threads,
    ) -> Result<()> {
        let (py, (ids, shares)) = (x.py(), choices);
        let (x, ids) = (Tensor::import("x", x)?, Tensor::import("ids", &ids)?);
        let (shares, mut out) = (Tensor::import("shares", &shares)?, Tensor::import("out", out)?);
        threads.run(py, || {
            let routing = routing(&ids, experts)?;
            let shape = [routing.slots().len(), self.layer.outputs() / experts.max(1)];
            let mut wide_shares = filled(shape[0], 0.0_f32)?;
            dequantize(shares.floats()?, &mut wide_shares)?;
            let mut products = filled(shape[0].saturating_mul(shape[1]), 0.0_f32)?;
            let rows = ViewMut::new(&mut products, &shape)?;
            self.layer.run_grouped_with(self.options(&x), x.floats()?, &routing, rows)?;
            let out = out.floats_mut([&x])?;
            Ok(routing.scatter_add(View::new(&products, &shape)?, &wide_shares, out)?)
        })
    }
}

fn routing(ids: &Tensor, experts: usize) -> Result<Routing> {
    let &[_, choices] = ids.shape() else {
        refuse!("ids has shape {:?}, but [tokens, choices] is expected", ids.shape())
    };
    let mut routing = Routing::new();
    routing.assign(&ids.indices()?, choices, experts)?;
    Ok(routing)
}

fn quantized(floats: DynView<'_>, format: BlockFormat) -> Result<Vec<u8>> {
    let &[outputs, inputs @ (1..)] = floats.shape() else {
        refuse!("weight has shape {:?}, but [outputs, inputs] is expected", floats.shape())
    };
    let row_bytes = format.size_bytes(inputs)?;
    let rows = QUANTIZED_AT_ONCE.div_ceil(inputs).min(outputs).max(1);
    let mut blocks = filled(outputs.saturating_mul(row_bytes), 0)?;
    let mut wide = filled(rows.saturating_mul(inputs), 0.0_f32)?;
    for (first, blocks) in (0..).step_by(rows).zip(blocks.chunks_mut(rows * row_bytes)) {
        let count = blocks.len() / row_bytes;
        let wide = &mut wide[..count * inputs];
        dequantize(floats.narrowed(0, first..first + count)?, wide)?;
        quantize_blocks(format, wide, blocks)?;
    }
    Ok(blocks)
}
