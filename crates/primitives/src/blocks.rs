//! Converting between floats and blocks, as GGUF files hold them.

use tilewise_dtypes::internal::same_len;
use tilewise_dtypes::{BlockFormat, Float, Result, ensure};
use tilewise_strided::{MatRef, Placement, RawMut, copy, largest_magnitude};
use tilewise_tile::blocks::{self, CHUNK, Quantizer, bytes_of};

use crate::rows::widened;
use crate::work::{Batches, pieces};

/// Quantising a weight takes about as long as moving this many.
const SEARCH_COST: usize = 16;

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
    same_len("blocks", blocks.len(), size_bytes(format, out.len())?)?;
    dequantize_raw(format, blocks, RawMut::slice(out));
    Ok(())
}

fn dequantize_raw(format: BlockFormat, blocks: &[u8], out: RawMut<'_>) {
    let len = out.layout().count();
    Batches::new(len.div_ceil(CHUNK), CHUNK).run(&|chunks| {
        let mut wide = [0.0; CHUNK];
        for piece in pieces(chunks.start * CHUNK..len.min(chunks.end * CHUNK), CHUNK) {
            let wide = &mut wide[..piece.len()];
            let bytes = &blocks[bytes_of(format, piece.start)..bytes_of(format, piece.end)];
            blocks::dequantize(format, bytes, wide);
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
    let Some(quantizer) = Quantizer::new(format) else {
        let message = format_args!("format is {format}, but only Q8_0, Q4_0 and Q4_K can be made");
        return Err(tilewise_dtypes::internal::error(crate::ErrorKind::Parameter, message));
    };
    let len = weights.shape()[1];
    let mut wide = [0.0; 4 * CHUNK];
    for piece in pieces(0..len, wide.len()) {
        let largest = largest_magnitude(widened(weights.part(0..1, piece), &mut wide));
        let limit = quantizer.limit();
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
                unsafe { out.line(bytes_of(format, piece.start), bytes_of(format, piece.len())) };
            quantizer.quantize(widened(weights.part(0..1, piece), &mut wide), out);
        }
    });
    Ok(())
}

/// The bytes of `len` weights, in a format that the kernels know: `tilewise-dtypes` may be newer.
pub(crate) fn size_bytes(format: BlockFormat, len: usize) -> Result<usize> {
    ensure!(blocks::knows(format), Parameter, "{format} needs a later tilewise-primitives");
    format.size_bytes(len)
}
