//! Conversion among the float types.

use tilewise_simd::{Bf16, F16, Lane, dispatch, lanes_of, lanes_of_mut};

use crate::checks::same_len;
use crate::element::{bytes, bytes_mut};
use crate::format::Format;
use crate::{Float, Result};

/// Converts `x` into `out`.
///
/// Rounding is to nearest, ties to even. Subnormals, infinities and NaN are kept.
///
/// # Errors
///
/// If the lengths differ.
pub fn convert<T: Float, U: Float>(x: &[T], out: &mut [U]) -> Result<()> {
    same_len("out", out.len(), x.len())?;
    by_formats([T::FORMAT, U::FORMAT], bytes(x), bytes_mut(out));
    Ok(())
}

fn by_formats(formats: [Format; 2], x: &[u8], out: &mut [u8]) {
    match formats {
        [Format::F16, Format::F32] => between::<F16, f32>(x, out),
        [Format::F16, Format::Bf16] => between::<F16, Bf16>(x, out),
        [Format::Bf16, Format::F32] => between::<Bf16, f32>(x, out),
        [Format::Bf16, Format::F16] => between::<Bf16, F16>(x, out),
        [Format::F32, Format::F16] => between::<f32, F16>(x, out),
        [Format::F32, Format::Bf16] => between::<f32, Bf16>(x, out),
        _ => out.copy_from_slice(x),
    }
}

fn between<T: Lane, U: Lane>(x: &[u8], out: &mut [u8]) {
    dispatch!(|s| tilewise_simd::convert::<_, T, U>(s, lanes_of(x), lanes_of_mut(out)));
}
