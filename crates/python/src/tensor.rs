//! Python's arrays as views, through DLPack.

use std::ops::Range;
use std::ptr;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use tilewise_flash_core::{DynView, DynViewMut, FloatType, View};

use crate::error::{Error, Result, refuse};
use crate::memory::{filled, prefer_huge_pages};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ElementKind {
    Float(FloatType),
    Bool,
    Byte,
    Int64,
}

impl ElementKind {
    fn of(name: &str, dtype: DLDataType) -> Result<Self> {
        Ok(match (dtype.code, dtype.bits, dtype.lanes) {
            (DLDataTypeCode::FLOAT, 32, 1) => Self::Float(FloatType::F32),
            (DLDataTypeCode::FLOAT, 16, 1) => Self::Float(FloatType::F16),
            (DLDataTypeCode::BFLOAT, 16, 1) => Self::Float(FloatType::Bf16),
            (DLDataTypeCode::BOOL, 8, 1) => Self::Bool,
            (DLDataTypeCode::UINT, 8, 1) => Self::Byte,
            (DLDataTypeCode::INT, 64, 1) => Self::Int64,
            (DLDataTypeCode::FLOAT, bits, _) => {
                return Err(wrong_type(name, &format!("float{bits}")));
            }
            (DLDataTypeCode::INT | DLDataTypeCode::UINT, ..) => {
                return Err(wrong_type(name, "integers"));
            }
            _ => return Err(wrong_type(name, "another type")),
        })
    }

    fn size(self) -> usize {
        match self {
            Self::Float(float) => float.size(),
            Self::Bool | Self::Byte => 1,
            Self::Int64 => 8,
        }
    }
}

fn wrong_type(name: &str, found: &str) -> Error {
    Error::new(format!("{name} holds {found}, but float32, float16 or bfloat16 is expected"))
}

/// An array in the CPU's memory, which its owner keeps there until this is dropped.
pub(crate) struct Tensor {
    name: &'static str,
    pub(crate) kind: ElementKind,
    shape: Vec<usize>,
    strides: Vec<usize>,
    /// From the first element to the last. It is aligned unless it is empty, and never null.
    span: *mut [u8],
    is_read_only: bool,
    _owner: ImportedDlpack,
}

// SAFETY: DLPack ties neither the memory nor its release to a thread. Shared references only read.
unsafe impl Send for Tensor {}
// SAFETY: as above.
unsafe impl Sync for Tensor {}

impl Tensor {
    pub(crate) fn import(name: &'static str, array: &Bound<'_, PyAny>) -> Result<Self> {
        let storage = torch_storage(name, array)?;
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::new(format!("{name} is no usable array: {cause}"))
        };
        let (owner, is_alias) = match export(array) {
            Ok(owner) => (owner, false),
            Err(error) => (export_alias(array).map_err(|_| unusable(&error))?, true),
        };
        let tensor = owner.validate().map_err(|e| unusable(&e))?;
        if tensor.device().device_type != DLDeviceType::CPU {
            refuse!("{name} is not on the CPU");
        }
        let kind = ElementKind::of(name, tensor.dtype())?;
        let given_strides = tensor.strides_or_compact().map_err(|e| unusable(&e))?;
        let (mut shape, mut strides) = (Vec::new(), Vec::new());
        let is_empty = tensor.num_elements() == 0;
        for (&extent, &stride) in tensor.shape().iter().zip(&*given_strides) {
            let stride = if extent > 1 && !is_empty { stride } else { 0 };
            let (Ok(extent), Ok(stride)) = (extent.try_into(), stride.try_into()) else {
                refuse!(
                    "{name} has strides {given_strides:?}, but none may be negative: copy it first"
                );
            };
            shape.push(extent);
            strides.push(stride);
        }

        let start = tensor.data_ptr().cast::<u8>().wrapping_add(tensor.byte_offset() as usize);
        let len = span_bytes(&shape, &strides, kind.size());
        let end = start.addr().saturating_add(len);
        let is_held = storage.is_none_or(|held| held.start <= start.addr() && end <= held.end);
        if len > 0 && (tensor.data_ptr().is_null() || end > isize::MAX as usize || !is_held) {
            refuse!(
                "{name} has shape {shape:?} and strides {strides:?}, which reach outside its memory"
            );
        }
        if len > 0 && !start.addr().is_multiple_of(kind.size()) {
            refuse!("{name} is not aligned to its elements: copy it first");
        }
        let start = if len == 0 { ptr::dangling() } else { start };
        let span = ptr::slice_from_raw_parts_mut(start.cast_mut(), len);
        let is_read_only = is_alias || owner.flags().contains(DlpackFlags::READ_ONLY);
        Ok(Self { name, kind, shape, strides, span, is_read_only, _owner: owner })
    }

    /// From PyTorch's order of axes to ours.
    pub(crate) fn swap_heads_and_tokens(&mut self) {
        if let Some(heads) = self.shape.len().checked_sub(3) {
            self.shape.swap(heads, heads + 1);
            self.strides.swap(heads, heads + 1);
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn is_bf16(&self) -> bool {
        self.kind == ElementKind::Float(FloatType::Bf16)
    }

    pub(crate) fn floats(&self) -> Result<DynView<'_>> {
        Ok(DynView::from_bytes(self.float_type()?, self.span(), &self.shape, &self.strides)?)
    }

    /// Views `elements` in place of the tensor's own.
    pub(crate) fn view_of<'a, T>(&self, elements: &'a [T]) -> Result<View<'a, T>> {
        Ok(View::strided(elements, &self.shape, &self.strides)?)
    }

    /// The bytes from the first element to the last, with any gaps.
    pub(crate) fn span(&self) -> &[u8] {
        // SAFETY: `import` checked the span, and the owner keeps it alive.
        unsafe { &*self.span }
    }

    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        if self.kind != ElementKind::Byte || self.shape != [self.span.len()] {
            refuse!("{} is not a contiguous row of bytes", self.name);
        }
        Ok(self.span())
    }

    /// The elements of a contiguous tensor of `int64`.
    pub(crate) fn indices(&self) -> Result<Vec<u32>> {
        let (words, _) = self.span().as_chunks();
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let count = axes.try_fold(1, |inner, (&extent, &stride)| {
            (extent <= 1 || stride == inner || words.is_empty()).then_some(inner * extent)
        });
        if self.kind != ElementKind::Int64 || count != Some(words.len()) {
            refuse!("{} is not a contiguous tensor of int64", self.name);
        }
        let mut indices = filled(words.len(), 0)?;
        for (index, &word) in indices.iter_mut().zip(words) {
            let wide = i64::from_ne_bytes(word);
            let Ok(narrow) = wide.try_into() else {
                refuse!("{} has {wide}, which is out of range", self.name)
            };
            *index = narrow;
        }
        Ok(indices)
    }

    /// `inputs` are all the other tensors that the call reads while it writes.
    pub(crate) fn floats_mut<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = &'a Self>,
    ) -> Result<DynViewMut<'_>> {
        if self.is_read_only {
            refuse!("{} is read-only", self.name);
        }
        let ours = self.addresses();
        for input in inputs {
            if ours.start.max(input.addresses().start) < ours.end.min(input.addresses().end) {
                refuse!("{} overlaps {}", self.name, input.name);
            }
        }
        // SAFETY: as in `span`, and the checks above found it writable and apart from the inputs.
        let bytes = unsafe { &mut *self.span };
        prefer_huge_pages(bytes);
        Ok(DynViewMut::from_bytes(self.float_type()?, bytes, &self.shape, &self.strides)?)
    }

    fn addresses(&self) -> Range<usize> {
        self.span.addr()..self.span.addr() + self.span.len()
    }

    fn float_type(&self) -> Result<FloatType> {
        match self.kind {
            ElementKind::Float(float) => Ok(float),
            ElementKind::Bool => Err(wrong_type(self.name, "bool")),
            ElementKind::Byte | ElementKind::Int64 => Err(wrong_type(self.name, "integers")),
        }
    }
}

/// A library from before DLPack 1.0 does not know the argument `max_version`. The standard then has
/// the consumer ask again with no arguments.
fn export(array: &Bound<'_, PyAny>) -> PyResult<ImportedDlpack> {
    let py = array.py();
    match from_dlpack(array.as_borrowed(), None, None) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            from_dlpack(array.call_method0(intern!(py, "__dlpack__"))?.as_borrowed(), None, None)
        }
        outcome => outcome,
    }
}

/// Older libraries refuse to export some arrays that can be read, but do export an alias of them.
fn export_alias(array: &Bound<'_, PyAny>) -> PyResult<ImportedDlpack> {
    export(&array.py().import("tilewise._arrays")?.call_method1("exportable", (array,))?)
}

/// Saturates.
fn span_bytes(shape: &[usize], strides: &[usize], size: usize) -> usize {
    if shape.contains(&0) {
        return 0;
    }
    let reaches =
        shape.iter().zip(strides).map(|(extent, stride)| stride.saturating_mul(extent - 1));
    reaches.fold(1, usize::saturating_add).saturating_mul(size)
}

/// The addresses that a torch tensor owns. Its DLPack export says nothing of a storage that has
/// been shrunk, nor of a negation that is still pending.
fn torch_storage(name: &str, array: &Bound<'_, PyAny>) -> Result<Option<Range<usize>>> {
    let py = array.py();
    let Some(storage) = array.getattr_opt(intern!(py, "untyped_storage"))? else { return Ok(None) };
    if array.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        refuse!("{name} is negated lazily: call resolve_neg() on it");
    }
    let addresses = || {
        let storage = storage.call0()?;
        let start: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        PyResult::Ok(start..start.saturating_add(storage.len()?))
    };
    let dense =
        addresses().map_err(|error| Error::new(format!("{name} is no dense tensor: {error}")));
    dense.map(Some)
}
