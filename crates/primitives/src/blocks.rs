//! Converting between floats and blocks, as GGUF files hold them.

use std::fmt::Display;

use tilewise_dtypes::internal::{error, same_len};
use tilewise_dtypes::{BlockFormat, Error, ErrorKind, Float, Result, ViewMut, Weights, ensure};
use tilewise_strided::{MatRef, Placement, Raw, RawMut, copy, largest_magnitude};
use tilewise_tile::blocks::{BlockSpec, CHUNK};

use crate::copy::copy_raw;
use crate::rows::widened;
use crate::work::{Batches, pieces};

/// Quantising a weight takes about as long as moving this many.
const SEARCH_COST: usize = 16;

/// Writes a tensor of any type or block format as floats, in row-major order.
///
/// # Errors
///
/// Unless `out` has an element for each weight.
pub fn dequantize<'a, T: Float>(weights: impl Into<Weights<'a>>, out: &mut [T]) -> Result<()> {
    let weights = weights.into();
    same_len("out", out.len(), weights.shape().iter().product())?;
    match (weights.floats(), weights.blocks()) {
        (Some(view), _) => copy_raw(&Raw::new(view), RawMut::new(ViewMut::new(out, view.shape())?)),
        (_, Some((format, blocks))) => dequantize_blocks(format, blocks, out),
        _ => Err(too_new(weights.weight_type())),
    }
}

/// Writes the weights that `blocks` stand for. In `f32` they are exactly ggml's.
///
/// # Errors
///
/// Unless `out` is whole blocks, and `blocks` has their [size](BlockFormat::size_bytes).
pub fn dequantize_blocks<T: Float>(
    format: BlockFormat,
    blocks: &[u8],
    out: &mut [T],
) -> Result<()> {
    same_len("blocks", blocks.len(), format.size_bytes(out.len())?)?;
    dequantize_raw(spec_of(format)?, blocks, RawMut::slice(out));
    Ok(())
}

fn dequantize_raw(spec: &'static BlockSpec, blocks: &[u8], out: RawMut<'_>) {
    let len = out.layout().count();
    Batches::new(len.div_ceil(CHUNK), CHUNK).run(&|chunks| {
        let mut wide = [0.0; CHUNK];
        for piece in pieces(chunks.start * CHUNK..len.min(chunks.end * CHUNK), CHUNK) {
            let wide = &mut wide[..piece.len()];
            let bytes = &blocks[spec.file_bytes(piece.start)..spec.file_bytes(piece.end)];
            spec.dequantize(bytes, wide);
            // SAFETY: batches, and pieces of them, do not overlap.
            let out = unsafe { out.matrix(Placement::line(piece.start, piece.len())) };
            copy(MatRef::row(wide), out);
        }
    });
}

/// Quantises `weights` to Q8_0, Q4_0 or Q4_K. A matrix is quantised as its `[n, k]` rows, end to end.
///
/// The scales are chosen for the least squared error. The blocks do not depend on the tier.
///
/// # Errors
///
/// For another format; unless `weights` is whole blocks, and `out` has their
/// [size](BlockFormat::size_bytes); or if a weight is not finite, or too large for an `f16` scale.
pub fn quantize_blocks<T: Float>(format: BlockFormat, weights: &[T], out: &mut [u8]) -> Result<()> {
    same_len("out", out.len(), format.size_bytes(weights.len())?)?;
    quantize_raw(format, MatRef::row(weights), RawMut::slice(out))
}

fn quantize_raw(format: BlockFormat, weights: MatRef<'_>, out: RawMut<'_>) -> Result<()> {
    let spec = spec_of(format)?;
    let Some(quantizer) = spec.quantizer else {
        let message = format_args!("format is {format}, but only Q8_0, Q4_0 and Q4_K can be made");
        return Err(error(ErrorKind::Parameter, message));
    };
    let len = weights.shape()[1];
    let mut wide = [0.0; 4 * CHUNK];
    for piece in pieces(0..len, wide.len()) {
        let largest = largest_magnitude(widened(weights.part(0..1, piece), &mut wide));
        let limit = quantizer.limit;
        ensure!(
            largest <= limit,
            Parameter,
            "weights has a magnitude of {largest}, but {format} holds at most {limit}"
        );
    }
    Batches::new(len.div_ceil(CHUNK), CHUNK * SEARCH_COST).run(&|chunks| {
        let mut wide = [0.0; CHUNK];
        for piece in pieces(chunks.start * CHUNK..len.min(chunks.end * CHUNK), CHUNK) {
            // SAFETY: batches, and pieces of them, do not overlap, and so neither do their blocks.
            let out =
                unsafe { out.line(spec.file_bytes(piece.start), spec.file_bytes(piece.len())) };
            quantizer.quantize(widened(weights.part(0..1, piece), &mut wide), out);
        }
    });
    Ok(())
}

pub(crate) fn spec_of(format: BlockFormat) -> Result<&'static BlockSpec> {
    BlockSpec::of(format).ok_or_else(|| too_new(format))
}

/// The program's `tilewise-dtypes` may know types that this crate has no kernels for.
pub(crate) fn too_new(name: impl Display) -> Error {
    error(ErrorKind::Parameter, format_args!("{name} needs a later tilewise-primitives"))
}
