//! Writing constants.

use tilewise_dtypes::internal::{parts_mut, same_len};
use tilewise_dtypes::{Element, Result, View, ViewMut, ensure};
use tilewise_strided::{Raw, RawMut};

use crate::copy::{check_ids, copy_raw};

/// Sets every element of a view, which may be strided, to `value`.
pub fn fill<T: Element>(out: ViewMut<'_, T>, value: T) {
    let value = [value];
    let out = RawMut::new(out);
    let repeated = View::new(&value, &[]).and_then(|value| value.broadcast(out.shape()));
    repeated
        .and_then(|x| copy_raw(&Raw::new(x), out))
        .expect("a scalar broadcasts to any valid shape");
}

/// Sets `out[id] = value` for each id, as when banning tokens.
///
/// # Errors
///
/// If an id is out of range.
pub fn fill_indexed<T: Element>(out: &mut [T], ids: &[u32], value: T) -> Result<()> {
    check_ids("ids", ids, out.len())?;
    ids.iter().for_each(|&id| out[id as usize] = value);
    Ok(())
}

/// Writes how many keys each softmax row sees, for [`Softmax::lengths`](crate::Softmax::lengths).
///
/// `out` is `[sequences, heads, queries]`; permute the view for any other order. Each entry is its
/// sequence's length or, with a `causal_start`, at most `causal_start + query + 1`.
///
/// # Errors
///
/// Unless `out` has three axes, and there is a length for each sequence.
pub fn length_mask(
    lengths: &[usize],
    causal_start: Option<usize>,
    out: ViewMut<'_, usize>,
) -> Result<()> {
    let (data, layout) = parts_mut(out);
    let shape = layout.shape();
    ensure!(shape.len() == 3, Shape, "out has {} axes, but 3 are expected", shape.len());
    same_len("lengths", lengths.len(), shape[0])?;
    for row in 0..layout.count() {
        let visible =
            causal_start.map_or(usize::MAX, |start| start.saturating_add(row % shape[2] + 1));
        data[layout.offset_of(3, row)] = lengths[row / (shape[1] * shape[2])].min(visible);
    }
    Ok(())
}
