//! The caller's tensors, checked into views.

use std::ffi::c_void;
use std::slice;

use tilewise_primitives::{
    DynView, DynViewMut, Element, FloatType, View, ViewMut, WeightType, Weights,
};

use crate::arguments::{array, required};
use crate::status::{Failure, Result, require};
use crate::types::{TILEWISE_F32, TILEWISE_I32, weight_type};

/// A view of the caller's memory. The outermost axis comes first, as in NumPy.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tensor {
    /// The first element. Only an output is written to, and an output must not overlap an input.
    pub data: *mut c_void,
    /// The bytes from `data` on that may be touched. Every element is checked to lie within them.
    pub size: usize,
    /// `TILEWISE_F32`, or another of the types.
    pub dtype: u32,
    /// The number of axes, at most 4.
    pub rank: u32,
    /// The extent of each axis.
    pub shape: [usize; 4],
    /// The elements between neighbours along each axis. If all are 0, the tensor is contiguous.
    pub strides: [usize; 4],
}

/// A tensor that is not null and has a valid rank, with its name for messages.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    name: &'static str,
    tensor: &'a Tensor,
    bytes: &'a [u8],
    strides: [usize; 4],
}

impl<'a> Argument<'a> {
    /// # Safety
    ///
    /// The header's rule holds for the tensor's data, for the lifetime `'a`.
    pub(crate) unsafe fn new(name: &'static str, tensor: Option<&'a Tensor>) -> Result<Self> {
        let tensor = required(name, tensor)?;
        let rank = tensor.rank as usize;
        require!(rank <= 4, "{name} has {rank} axes, but the limit is 4");
        // SAFETY: `data` is valid for `size` bytes, by this function's condition.
        let bytes = unsafe { array(name, tensor.data.cast_const().cast(), tensor.size) }?;
        let mut strides = tensor.strides;
        if strides[..rank].iter().all(|&stride| stride == 0) {
            strides = contiguous_strides(&tensor.shape[..rank]);
        }
        Ok(Self { name, tensor, bytes, strides })
    }

    /// Like [`new`](Self::new), for a tensor that may be left out.
    ///
    /// # Safety
    ///
    /// The header's rule holds for the tensor's data, for the lifetime `'a`.
    pub(crate) unsafe fn optional(
        name: &'static str,
        tensor: Option<&'a Tensor>,
    ) -> Result<Option<Self>> {
        // SAFETY: the two functions have the same condition.
        tensor.map(|tensor| unsafe { Self::new(name, Some(tensor)) }).transpose()
    }

    pub(crate) fn shape(&self) -> &'a [usize] {
        &self.tensor.shape[..self.tensor.rank as usize]
    }

    pub(crate) fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    fn strides(&self) -> &[usize] {
        &self.strides[..self.shape().len()]
    }

    fn float_type(&self) -> Result<FloatType> {
        let Self { name, tensor: &Tensor { dtype, .. }, .. } = *self;
        match weight_type(dtype) {
            Some(WeightType::Float(float)) => Ok(float),
            _ => Err(Failure::invalid(format_args!(
                "{name} has type {dtype}, but a float type is expected"
            ))),
        }
    }

    pub(crate) fn floats(&self) -> Result<DynView<'a>> {
        DynView::from_bytes(self.float_type()?, self.bytes, self.shape(), self.strides())
            .map_err(Failure::about(self.name))
    }

    pub(crate) fn integers(&self) -> Result<View<'a, i32>> {
        self.words(TILEWISE_I32, "TILEWISE_I32")
    }

    pub(crate) fn singles(&self) -> Result<View<'a, f32>> {
        self.words(TILEWISE_F32, "TILEWISE_F32")
    }

    /// `T` is the type that `expected` stands for.
    fn words<T: Element>(&self, expected: u32, type_name: &str) -> Result<View<'a, T>> {
        let Self { name, tensor: &Tensor { dtype, .. }, bytes, .. } = *self;
        require!(dtype == expected, "{name} has type {dtype}, but {type_name} is expected");
        // SAFETY: these are the elements within `bytes`, and any bits are valid for an `Element`.
        let words = unsafe { array(name, bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) }?;
        View::strided(words, self.shape(), self.strides()).map_err(Failure::about(name))
    }

    pub(crate) fn check_apart_from(&self, inputs: &[&[u8]]) -> Result<()> {
        let own = self.bytes.as_ptr_range();
        let overlaps =
            |input: &&[u8]| input.as_ptr_range().end.min(own.end) > input.as_ptr().max(own.start);
        require!(!inputs.iter().any(overlaps), "{} overlaps an input", self.name);
        Ok(())
    }

    /// Floats with any strides, or contiguous blocks of exactly the tensor's size.
    pub(crate) fn weights(&self) -> Result<Weights<'a>> {
        let Self { name, tensor: &Tensor { dtype, .. }, .. } = *self;
        match weight_type(dtype) {
            Some(WeightType::Float(_)) => Ok(self.floats()?.into()),
            Some(blocks) => {
                require!(
                    self.strides() == &contiguous_strides(self.shape())[..self.shape().len()],
                    "{name} holds blocks, which must be contiguous"
                );
                Weights::new(blocks, self.bytes, self.shape()).map_err(Failure::about(name))
            }
            None => Err(Failure::invalid(format_args!(
                "{name} has type {dtype}, which is not a type of weights"
            ))),
        }
    }
}

/// The tensor `out`, once it is known to overlap none of the `inputs`.
///
/// # Safety
///
/// The header's rule holds for its data, for the lifetime `'a`. Nothing but the `inputs` may refer to that memory.
pub(crate) unsafe fn output<'a>(
    out: Option<&'a Tensor>,
    inputs: &[&[u8]],
) -> Result<DynViewMut<'a>> {
    // SAFETY: `data` is valid for `size` bytes, by this function's condition.
    let out = unsafe { Argument::new("out", out) }?;
    out.check_apart_from(inputs)?;
    let (float_type, shape, strides) = (out.float_type()?, out.shape(), out.strides);
    let bytes = match *out.tensor {
        Tensor { size: 0, .. } => &mut [],
        // SAFETY: `Argument::new` checked the pointer, its shared slice is not used again, and no input overlaps it.
        Tensor { data, size, .. } => unsafe { slice::from_raw_parts_mut(data.cast(), size) },
    };
    DynViewMut::from_bytes(float_type, bytes, shape, &strides[..shape.len()])
        .map_err(Failure::about("out"))
}

/// A state of `f32`, to write.
///
/// # Safety
///
/// Nothing else refers to its memory for the lifetime `'a`.
pub(crate) unsafe fn state_output<'a>(state: Argument<'a>) -> Result<ViewMut<'a, f32>> {
    state.singles()?;
    let floats = match state.tensor.size / size_of::<f32>() {
        0 => &mut [],
        // SAFETY: `singles` checked the pointer and its alignment, and this function's condition the rest.
        len => unsafe { slice::from_raw_parts_mut(state.tensor.data.cast(), len) },
    };
    ViewMut::strided(floats, state.shape(), state.strides()).map_err(Failure::about(state.name))
}

/// A stride that overflows saturates, and the view that is made with it is then refused.
fn contiguous_strides(shape: &[usize]) -> [usize; 4] {
    std::array::from_fn(|axis| shape.iter().skip(axis + 1).copied().fold(1, usize::saturating_mul))
}
