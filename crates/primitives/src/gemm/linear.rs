//! A linear layer.

use std::cell::Cell;

use tilewise_dtypes::internal::{Format, reserve, same_len};
use tilewise_dtypes::{
    AnyFloat, DynView, DynViewMut, Result, View, ViewMut, Weights, ensure, has_bf16_products,
};
use tilewise_strided::{Buffer, Raw, RawMut};
use tilewise_tile::WeightKind;
use tilewise_tile::blocks::{CHUNK, GROUP};

use super::plan::SHARED_BYTES;
use super::{Gemm, PackedMatrix, RoundedRows, Rounding};
use crate::copy::copy_raw;
use crate::{Routing, dequantize};

/// `out = x * weightsᵀ + bias`, on a packed copy of weights of any type or block format.
///
/// It rounds its inputs in the way that is fastest for its weights, as llama.cpp does.
/// [`with_f32_activations`](Self::with_f32_activations) turns that off.
///
/// | Weights | Default [`Rounding`] |
/// |---|---|
/// | Blocks of 32 | `I8` |
/// | Blocks of 256 | `I8Per256` |
/// | `i8` with a scale for each output | `I16` |
/// | bf16, if the CPU [multiplies bf16](crate::has_bf16_products) | `Bf16` |
/// | Other floats | `None` |
///
/// A row's bits depend on neither the other rows nor the threads.
///
/// ```
/// use tilewise_primitives::{Linear, View, ViewMut};
///
/// // Two outputs of three inputs.
/// let weights = View::new(&[1.0_f32, 2.0, 3.0, 0.0, -1.0, 0.0], &[2, 3])?;
/// let layer = Linear::new(weights)?.with_bias(&[0.5_f32, 0.0][..])?;
///
/// let mut out = [0.0_f32; 2];
/// layer.run(View::new(&[1.0_f32; 3], &[1, 3])?, ViewMut::new(&mut out, &[1, 2])?)?;
/// assert_eq!(out, [6.5, -1.0]);
/// # Ok::<(), tilewise_primitives::Error>(())
/// ```
#[derive(Debug)]
pub struct Linear {
    /// At least one, all with the same inputs. Their outputs lie side by side.
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    matrix: PackedMatrix,
    bias: Option<Vec<f32>>,
    rounding: Rounding,
}

impl Linear {
    /// Packs `weights` of `[outputs, inputs]`, as files store them. Further leading axes, such as
    /// those of `[experts, outputs, inputs]`, count as outputs.
    ///
    /// # Errors
    ///
    /// If they have fewer than two axes or leading ones that cannot merge, or memory runs out.
    pub fn new<'a>(weights: impl Into<Weights<'a>>) -> Result<Self> {
        Self::from_packed(pack(weights.into())?)
    }

    /// One layer from several that read the same input, such as Q, K and V, with their outputs side
    /// by side. They may differ in type. Neighbours of one type are multiplied as one matrix.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new) and [`concat`](Self::concat).
    pub fn from_parts(parts: &[Weights<'_>]) -> Result<Self> {
        let kind = |part: &Weights<'_>| (part.weight_type(), part.shape().last().copied());
        let mut layers = Vec::new();
        reserve(&mut layers, parts.len())?;
        for alike in parts.chunk_by(|a, b| kind(a) == kind(b)) {
            layers.push(Self::from_packed(pack_together(alike)?)?);
        }
        Self::concat(layers)
    }

    /// From `i8` weights of `[outputs, inputs]`, where row `i` stands for its values times `scales[i]`.
    ///
    /// # Errors
    ///
    /// As [`PackedMatrix::from_quantized`].
    pub fn from_int8(weights: View<'_, i8>, scales: &[f32]) -> Result<Self> {
        Self::from_packed(PackedMatrix::from_quantized(weights.transposed(), scales)?)
    }

    /// From a matrix of `[inputs, outputs]` that is packed already.
    ///
    /// # Errors
    ///
    /// If it holds integers with no scales.
    pub fn from_packed(matrix: PackedMatrix) -> Result<Self> {
        let b = matrix.as_b();
        b.check_is_real()?;
        let fastest = match b.kind() {
            WeightKind::Blocks(CHUNK) => Rounding::I8Per256,
            WeightKind::Blocks(_) => Rounding::I8,
            WeightKind::Elements(Format::I8) => Rounding::I16,
            WeightKind::Elements(Format::Bf16) if has_bf16_products() => Rounding::Bf16,
            _ => Rounding::None,
        };
        // Integer sums would overflow at a very great depth.
        let rounding = if fastest.product_with(&b).is_ok() { fastest } else { Rounding::None };
        let mut parts = Vec::new();
        reserve(&mut parts, 1)?;
        parts.push(Part { matrix, bias: None, rounding });
        Ok(Self { parts })
    }

    /// Puts the outputs of several layers side by side. Each keeps its bias and its rounding.
    ///
    /// # Errors
    ///
    /// If there are none, or they differ in their inputs.
    pub fn concat(layers: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut parts = Vec::<Part>::new();
        for (index, layer) in layers.into_iter().enumerate() {
            let (inputs, total) = (layer.inputs(), parts.len() + layer.parts.len());
            let first = parts.first().map_or(inputs, |part| part.matrix.shape()[0]);
            ensure!(
                inputs == first,
                Shape,
                "part {index} has {inputs} inputs, but the first has {first}"
            );
            reserve(&mut parts, total)?;
            parts.extend(layer.parts);
        }
        ensure!(!parts.is_empty(), Shape, "there are 0 parts, but at least 1 is expected");
        Ok(Self { parts })
    }

    /// Adds one value to each output, in place of any earlier bias.
    ///
    /// # Errors
    ///
    /// Unless there is one for each.
    pub fn with_bias<'a>(self, bias: impl Into<Weights<'a>>) -> Result<Self> {
        self.with_bias_of(bias.into())
    }

    fn with_bias_of(mut self, bias: Weights<'_>) -> Result<Self> {
        same_len("bias", bias.shape().iter().product(), self.outputs())?;
        let mut all = zeros(self.outputs())?;
        dequantize(bias, &mut all)?;
        let mut rest = &all[..];
        for part in &mut self.parts {
            let own = part.bias.insert(zeros(part.matrix.shape()[1])?);
            let len = own.len();
            own.copy_from_slice(&rest[..len]);
            rest = &rest[len..];
        }
        Ok(self)
    }

    /// Leaves the inputs unrounded. That is more accurate, and on block weights slower.
    #[must_use]
    pub fn with_f32_activations(mut self) -> Self {
        self.parts.iter_mut().for_each(|part| part.rounding = Rounding::None);
        self
    }

    /// Chooses how the inputs are rounded.
    ///
    /// # Errors
    ///
    /// If that does not suit the weights. `None` and `Bf16` suit all.
    pub fn with_rounding(mut self, rounding: Rounding) -> Result<Self> {
        for part in &mut self.parts {
            rounding.product_with(&part.matrix.as_b())?;
            part.rounding = rounding;
        }
        Ok(self)
    }

    /// The length of a row of `x`.
    pub fn inputs(&self) -> usize {
        self.parts[0].matrix.shape()[0]
    }

    /// The length of a row of the result.
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.matrix.shape()[1]).sum()
    }

    /// The memory that the packed weights take.
    pub fn size_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.matrix.size_bytes()).sum()
    }

    /// Multiplies `x` of `[.., inputs]` into `out` of `[.., outputs]`.
    ///
    /// # Errors
    ///
    /// Unless they have those shapes, or if memory runs out. In that last case alone, a layer with
    /// parts of several types may have written the outputs of the first.
    pub fn run<T: AnyFloat, U: AnyFloat>(&self, x: View<'_, T>, out: ViewMut<'_, U>) -> Result<()> {
        self.run_with(Gemm::new(), x, out)
    }

    /// Like [`run`](Self::run), with the activation, residual, alpha and beta of `gemm` fused into the
    /// product. `Gemm::new().beta(1.0)` adds to `out`. A rounding in `gemm` replaces the layer's.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run) and [`Gemm::run`], and if `gemm` has a bias.
    pub fn run_with<T: AnyFloat, U: AnyFloat>(
        &self,
        gemm: Gemm<'_>,
        x: View<'_, T>,
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        self.run_erased(gemm, x.erased(), out.erased())
    }

    /// [`Gemm::run_routed`], for a layer of `[experts, outputs, inputs]`.
    ///
    /// # Errors
    ///
    /// As that, and if the layer has parts of several types.
    pub fn run_routed<T: AnyFloat, U: AnyFloat>(
        &self,
        x: View<'_, T>,
        routing: &Routing,
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        self.run_routed_with(Gemm::new(), x, routing, out)
    }

    /// Like [`run_routed`](Self::run_routed), with the options of `gemm`.
    ///
    /// # Errors
    ///
    /// As that, and if `gemm` has a bias.
    pub fn run_routed_with<T: AnyFloat, U: AnyFloat>(
        &self,
        gemm: Gemm<'_>,
        x: View<'_, T>,
        routing: &Routing,
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        check_no_bias(&gemm)?;
        let part = self.only_part()?;
        part.options(gemm).run_routed(x, routing, &part.matrix, out)
    }

    /// [`Gemm::run_grouped`], for a layer of `[experts, outputs, inputs]`.
    ///
    /// # Errors
    ///
    /// As that, and if the layer has parts of several types.
    pub fn run_grouped<T: AnyFloat, U: AnyFloat>(
        &self,
        x: View<'_, T>,
        routing: &Routing,
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        self.run_grouped_with(Gemm::new(), x, routing, out)
    }

    /// Like [`run_grouped`](Self::run_grouped), with the options of `gemm`.
    ///
    /// # Errors
    ///
    /// As that, and if `gemm` has a bias.
    pub fn run_grouped_with<T: AnyFloat, U: AnyFloat>(
        &self,
        gemm: Gemm<'_>,
        x: View<'_, T>,
        routing: &Routing,
        out: ViewMut<'_, U>,
    ) -> Result<()> {
        check_no_bias(&gemm)?;
        let part = self.only_part()?;
        part.options(gemm).run_grouped(x, routing, &part.matrix, out)
    }

    /// Copies row `ids[i]` of the weights to row `i` of `out`: an embedding lookup, so that a tied
    /// embedding is held only once.
    ///
    /// # Errors
    ///
    /// As [`PackedMatrix::gather_columns`], and if the layer has parts of several types.
    pub fn gather_rows<T: AnyFloat>(&self, ids: &[u32], out: ViewMut<'_, T>) -> Result<()> {
        self.only_part()?.matrix.gather_columns(ids, out)
    }

    /// Writes the very blocks that the layer was made from, so that nobody need keep a second copy.
    ///
    /// # Errors
    ///
    /// As [`PackedMatrix::to_blocks`], and if the layer has parts of several types.
    pub fn to_blocks(&self, blocks: &mut [u8]) -> Result<()> {
        self.only_part()?.matrix.to_blocks(blocks)
    }

    fn only_part(&self) -> Result<&Part> {
        let count = self.parts.len();
        ensure!(
            count == 1,
            Parameter,
            "the layer is {count} matrices, but this needs weights of one type"
        );
        Ok(&self.parts[0])
    }

    fn run_erased(
        &self,
        gemm: Gemm<'_>,
        mut x: DynView<'_>,
        mut out: DynViewMut<'_>,
    ) -> Result<()> {
        let (inputs, outputs) = (self.inputs(), self.outputs());
        check_no_bias(&gemm)?;
        let rows = x.shape().strip_suffix(&[inputs]);
        ensure!(
            rows.is_some(),
            Shape,
            "x has shape {:?}, but the layer takes {inputs} inputs",
            x.shape()
        );
        ensure!(
            out.shape().strip_suffix(&[outputs]) == rows,
            Shape,
            "out has shape {:?}, but x has shape {:?} and the layer has {outputs} outputs",
            out.shape(),
            x.shape()
        );
        if x.shape().len() == 1 {
            (x, out) = (x.reshaped(&[1, inputs])?, out.reshaped(&[1, outputs])?);
        }
        if let [part] = &self.parts[..] {
            return part.options(gemm).run(x, &part.matrix, out);
        }

        // Parts that round alike share one rounded copy of `x`, unless that would be large.
        thread_local!(static ROUNDED: Cell<RoundedRows> = Cell::default());
        let rounding = |part: &Part| gemm.rounding.unwrap_or(part.rounding);
        self.parts
            .iter()
            .try_for_each(|part| rounding(part).product_with(&part.matrix.as_b()).map(drop))?;
        let rows = x.shape().iter().rev().skip(1).product();
        let can_share = inputs.is_multiple_of(GROUP)
            && RoundedRows::size_bytes(rows, inputs) <= SHARED_BYTES.start;
        let is_common = |&shared: &Rounding| {
            self.parts.iter().filter(|part| rounding(part) == shared).count() > 1
        };
        let shared =
            [Rounding::I8Per256, Rounding::I8].into_iter().find(is_common).filter(|_| can_share);
        gemm.fitted_epilogue(outputs, out.shape())?;
        let residual = gemm.residual.map(|residual| residual.broadcast(out.shape())).transpose()?;
        tilewise_tasks::with_spare(&ROUNDED, |rounded| {
            if let Some(shared) = shared {
                rounded.round_with(shared, x)?;
            }
            let (last_axis, mut columns) = (x.shape().len() - 1, 0..0);
            for part in &self.parts {
                columns = columns.end..columns.end + part.matrix.shape()[1];
                let residual =
                    residual.map(|all| all.narrowed(last_axis, columns.clone())).transpose()?;
                let options = Gemm { residual, ..part.options(gemm) };
                let out = out.reborrow().narrowed(last_axis, columns.clone())?;
                match shared == Some(rounding(part)) {
                    true => options.run_rounded(rounded, &part.matrix, out)?,
                    false => options.run(x, &part.matrix, out)?,
                }
            }
            Ok(())
        })
    }
}

impl Part {
    fn options<'a>(&'a self, gemm: Gemm<'a>) -> Gemm<'a> {
        let gemm = gemm.rounding(gemm.rounding.unwrap_or(self.rounding));
        self.bias.as_ref().map_or(gemm, |bias| gemm.bias(bias))
    }
}

fn check_no_bias(gemm: &Gemm<'_>) -> Result<()> {
    ensure!(
        gemm.epilogue.bias.is_none(),
        Parameter,
        "gemm has a bias: give it to the layer's with_bias"
    );
    Ok(())
}

fn outputs_and_inputs(weights: &Weights<'_>) -> Result<[usize; 2]> {
    let shape = weights.shape();
    ensure!(
        shape.len() >= 2,
        Shape,
        "weights has shape {shape:?}, but [outputs, inputs] is expected"
    );
    Ok([shape.iter().rev().skip(1).product(), shape[shape.len() - 1]])
}

fn pack(weights: Weights<'_>) -> Result<PackedMatrix> {
    let [outputs, inputs] = outputs_and_inputs(&weights)?;
    match (weights.floats(), weights.blocks()) {
        (Some(view), _) => PackedMatrix::new(view.reshaped(&[outputs, inputs])?.transposed()),
        (_, Some((format, blocks))) => PackedMatrix::from_blocks(format, blocks, [inputs, outputs]),
        _ => Err(crate::blocks::too_new(weights.weight_type())),
    }
}

/// `parts` have one type and the same inputs. Several are first copied end to end.
fn pack_together(parts: &[Weights<'_>]) -> Result<PackedMatrix> {
    let [first, _, ..] = parts else { return pack(parts[0]) };
    let (weight_type, [_, inputs]) = (first.weight_type(), outputs_and_inputs(first)?);
    let mut outputs = 0_usize;
    for part in parts {
        outputs = outputs.saturating_add(outputs_and_inputs(part)?[0]);
    }
    let mut joined = Buffer::zeroed(weight_type.size_bytes(&[outputs, inputs])?)?;
    let mut rest = joined.as_mut_slice::<u8>();
    for part in parts {
        let own;
        (own, rest) = rest.split_at_mut(weight_type.size_bytes(part.shape())?);
        if let Some(view) = part.floats() {
            let all = DynViewMut::from_bytes(
                view.float_type(),
                own,
                &[view.shape().iter().product()],
                &[1],
            )?;
            copy_raw(&Raw::new(view), RawMut::new(all.reshaped(view.shape())?))?;
        } else if let Some((_, blocks)) = part.blocks() {
            own.copy_from_slice(blocks);
        }
    }
    pack(Weights::new(weight_type, joined.as_slice(), &[outputs, inputs])?)
}

fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    reserve(&mut values, len)?;
    values.resize(len, 0.0);
    Ok(values)
}
