//! Refusing integer products that could overflow.

use tilewise_dtypes::internal::{Format, cast};
use tilewise_dtypes::{MAX_RANK, Result, View, ViewMut, ensure};
use tilewise_reduce::Reduction;
use tilewise_strided::Raw;

/// Refuses a depth at which products of these magnitudes could overflow.
pub(super) fn check_depth(k: usize, largest: [u64; 2]) -> Result<()> {
    let bound = u128::from(largest[0] * largest[1]) * k as u128;
    ensure!(
        bound <= i32::MAX as u128,
        Overflow,
        "k is {k}, so with magnitudes of up to {largest:?} a sum could reach {bound}, beyond {}",
        i32::MAX
    );
    Ok(())
}

/// The largest magnitude in an `i16` view, and 0 for any other type.
pub(super) fn largest_magnitude(view: &Raw<'_>) -> Result<u64> {
    let mut largest = [0];
    if view.format == Format::I16 {
        let axes: [usize; MAX_RANK] = std::array::from_fn(|axis| axis);
        let typed = View::<i16>::strided(cast(view.bytes), view.shape(), view.layout.strides())?;
        Reduction::over(&axes[..view.shape().len()])
            .abs_max(typed, ViewMut::new(&mut largest, &[])?)?;
    }
    Ok(largest[0].into())
}
