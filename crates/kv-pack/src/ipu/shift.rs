//! A cache that is a shift register.

use tilewise_dtypes::internal::{element_count, reserve, same_len};
use tilewise_dtypes::{Element, Result, ensure};

/// Which axis of a shift cache the tokens lie along.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SequenceAxis {
    /// Each slot is `[heads, max_len, head_dim]`.
    Rows,
    /// Each slot is `[heads, head_dim, max_len]`.
    Last,
}

/// The sizes of a [`ShiftCache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ShiftShape {
    slots: usize,
    heads: usize,
    max_len: usize,
    head_dim: usize,
    axis: SequenceAxis,
}

impl ShiftShape {
    /// One slot, with the sequence along rows.
    pub fn new(heads: usize, max_len: usize, head_dim: usize) -> Self {
        Self { slots: 1, heads, max_len, head_dim, axis: SequenceAxis::Rows }
    }

    /// Sets the number of batch slots. Each has a cache of its own, and they are stepped in
    /// rotation.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// Sets the axis of the sequence.
    pub fn axis(self, axis: SequenceAxis) -> Self {
        Self { axis, ..self }
    }

    /// The checked sizes `[slots, lines, max_len, width]`: a token adds `width` elements to the
    /// front of each line. For `tilewise-ipu-sim`; internal.
    #[doc(hidden)]
    pub fn dims(&self) -> Result<([usize; 4], SequenceAxis)> {
        let Self { slots, heads, max_len, head_dim, axis } = *self;
        let sizes = [slots, heads, max_len, head_dim];
        ensure!(
            !sizes.contains(&0),
            Parameter,
            "slots, heads, max_len and head_dim are {sizes:?}, but none may be 0"
        );
        element_count("the shift cache", &sizes)?;
        Ok((
            if axis == SequenceAxis::Rows { sizes } else { [slots, heads * head_dim, max_len, 1] },
            axis,
        ))
    }
}

/// One cache for each batch slot, with the newest token first and zeros in unfilled places.
///
/// Use `f16`, or `u8` for FP8 bytes.
#[derive(Clone, Debug)]
pub struct ShiftCache<T> {
    dims: [usize; 4],
    data: Vec<T>,
}

impl<T: Element> ShiftCache<T> {
    /// Caches full of zeros.
    ///
    /// # Errors
    ///
    /// If a size is zero, or memory runs out.
    pub fn new(shape: ShiftShape) -> Result<Self> {
        let dims = shape.dims()?.0;
        let mut data = Vec::new();
        reserve(&mut data, dims.iter().product())?;
        data.resize(dims.iter().product(), T::default());
        Ok(Self { dims, data })
    }

    /// Puts `token`, which is `[heads, head_dim]`, at the front of slot `step % slots`, drops that
    /// slot's oldest token, and returns the slot. Step 0 first clears every slot.
    ///
    /// # Errors
    ///
    /// If `token` has the wrong length.
    pub fn step(&mut self, step: usize, token: &[T]) -> Result<&[T]> {
        let [slots, lines, max_len, width] = self.dims;
        same_len("token", token.len(), lines * width)?;
        if step == 0 {
            self.data.fill(T::default());
        }
        let line_len = max_len * width;
        let slot = &mut self.data[step % slots * lines * line_len..][..lines * line_len];
        for (line, newest) in slot.chunks_exact_mut(line_len).zip(token.chunks_exact(width)) {
            line.copy_within(..line_len - width, width);
            line[..width].copy_from_slice(newest);
        }
        Ok(slot)
    }
}
