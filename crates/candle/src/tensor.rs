//! candle's tensors as views.

use candle_core::{DType, Error, Layout, Result, Storage, Tensor, WithDType, bail};
use tilewise_flash_core::View;

/// Our errors as candle's.
pub(crate) trait IntoCandle<T> {
    fn into_candle(self) -> Result<T>;
}

impl<T> IntoCandle<T> for tilewise_flash_core::Result<T> {
    fn into_candle(self) -> Result<T> {
        self.map_err(Error::wrap)
    }
}

/// Views a tensor's elements where they lie.
pub(crate) fn view<'a, T: WithDType>(
    name: &str,
    storage: &'a Storage,
    layout: &Layout,
) -> Result<View<'a, T>> {
    let Storage::Cpu(storage) = storage else { bail!("{name} is not on the CPU") };
    let elements = storage.as_slice()?.get(layout.start_offset()..).unwrap_or_default();
    View::strided(elements, layout.dims(), layout.stride()).into_candle()
}

/// A tensor of `[batch, heads, tokens, dim]` in our order of axes.
pub(crate) fn token_major(name: &str, tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() != 4 {
        bail!("{name} has shape {:?}, but [batch, heads, tokens, dim] is expected", tensor.dims());
    }
    tensor.transpose(1, 2)
}

/// Room for a result. A broadcast input can ask for more than there is.
pub(crate) fn zeros<T: Clone + Default>(shape: &[usize]) -> Result<Vec<T>> {
    let count = shape.iter().fold(1, |count: usize, &extent| count.saturating_mul(extent));
    let mut elements = Vec::new();
    if elements.try_reserve_exact(count).is_err() {
        bail!("cannot allocate a result of shape {shape:?}");
    }
    elements.resize(count, T::default());
    Ok(elements)
}

pub(crate) fn not_floats(name: &str, dtype: DType) -> Error {
    Error::Msg(format!("{name} holds {}, but f32, f16 or bf16 is expected", dtype.as_str()))
}

/// Evaluates `body` with `name` rebound from a tensor to a view of its own float type.
macro_rules! with_view {
    ($name:ident, $body:expr) => {{
        let (storage, layout) = $name.storage_and_layout();
        match $name.dtype() {
            candle_core::DType::F32 => with_view!(@as f32, $name, storage, layout, $body),
            candle_core::DType::F16 => with_view!(@as tilewise_flash_core::f16, $name, storage, layout, $body),
            candle_core::DType::BF16 => with_view!(@as tilewise_flash_core::bf16, $name, storage, layout, $body),
            other => Err($crate::tensor::not_floats(stringify!($name), other)),
        }
    }};
    (@as $float:ty, $name:ident, $storage:ident, $layout:ident, $body:expr) => {{
        let $name = $crate::tensor::view::<$float>(stringify!($name), &$storage, $layout)?;
        $body
    }};
}
pub(crate) use with_view;
