//! candle's tensors as views.

use candle_core::{CpuStorage, DType, Error, Layout, Result, Shape, Storage, Tensor, bail};
use tilewise_flash_core::{DynView, DynViewMut, View, ViewMut};

/// Our errors as candle's.
pub(crate) trait IntoCandle<T> {
    fn into_candle(self) -> Result<T>;
}

impl<T> IntoCandle<T> for tilewise_flash_core::Result<T> {
    fn into_candle(self) -> Result<T> {
        self.map_err(Error::wrap)
    }
}

/// Lends `task` a view of a tensor's elements, in place.
pub(crate) fn with_view<R>(
    name: &str,
    tensor: &Tensor,
    task: impl FnOnce(DynView<'_>) -> Result<R>,
) -> Result<R> {
    fn view<'a, T>(elements: &'a [T], layout: &Layout) -> Result<View<'a, T>> {
        let elements = elements.get(layout.start_offset()..).unwrap_or_default();
        View::strided(elements, layout.dims(), layout.stride()).into_candle()
    }
    let (storage, layout) = tensor.storage_and_layout();
    task(match &*storage {
        Storage::Cpu(CpuStorage::F32(elements)) => view(elements, layout)?.erased(),
        Storage::Cpu(CpuStorage::F16(elements)) => view(elements, layout)?.erased(),
        Storage::Cpu(CpuStorage::BF16(elements)) => view(elements, layout)?.erased(),
        Storage::Cpu(_) => return Err(not_floats(name, tensor.dtype())),
        _ => bail!("{name} is not on the CPU"),
    })
}

/// A new tensor of a float type, which `fill` writes.
pub(crate) fn filled(
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(DynViewMut<'_>) -> Result<()>,
) -> Result<Tensor> {
    fn of<T: tilewise_flash_core::Float + candle_core::WithDType>(
        shape: &[usize],
        fill: impl FnOnce(DynViewMut<'_>) -> Result<()>,
    ) -> Result<Tensor> {
        let count = shape.iter().fold(1, |count: usize, &extent| count.saturating_mul(extent));
        let mut elements = Vec::new();
        // A broadcast input can ask for more than there is.
        if elements.try_reserve_exact(count).is_err() {
            bail!("cannot allocate a result of shape {shape:?}");
        }
        elements.resize(count, T::default());
        fill(ViewMut::new(&mut elements, shape).into_candle()?.erased())?;
        Tensor::from_vec(elements, Shape::from_dims(shape), &candle_core::Device::Cpu)
    }
    match dtype {
        DType::F32 => of::<f32>(shape, fill),
        DType::F16 => of::<tilewise_flash_core::f16>(shape, fill),
        DType::BF16 => of::<tilewise_flash_core::bf16>(shape, fill),
        other => Err(not_floats("the result", other)),
    }
}

/// A tensor of `[batch, heads, tokens, dim]` in our order of axes.
pub(crate) fn token_major(name: &str, tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() != 4 {
        bail!("{name} has shape {:?}, but [batch, heads, tokens, dim] is expected", tensor.dims());
    }
    tensor.transpose(1, 2)
}

fn not_floats(name: &str, dtype: DType) -> Error {
    Error::Msg(format!("{name} holds {}, but f32, f16 or bf16 is expected", dtype.as_str()))
}
