//! Random data, in awkward layouts.

use fastrand::Rng;
use tilewise_dtypes::{Element, View, ViewMut, bf16, f16};

use crate::Guarded;

/// An element type that tests can make and read.
pub trait Number: Element {
    /// The relative error of rounding to this type; zero for integers.
    const ROUNDING: f64;
    /// Rounds floats, and wraps integers. NaN is a conspicuous integer.
    fn from_f64(value: f64) -> Self;
    /// The exact value.
    fn to_f64(self) -> f64;
    /// A float in -1..1, or any integer.
    fn random(rng: &mut Rng) -> Self {
        Self::from_f64(if Self::ROUNDING > 0.0 {
            rng.f64() * 2.0 - 1.0
        } else {
            rng.i32(..).into()
        })
    }
}

macro_rules! numbers {
    ($($type:ty: $rounding:expr, $from:expr;)*) => {$(
        impl Number for $type {
            const ROUNDING: f64 = $rounding;
            fn from_f64(value: f64) -> Self {
                $from(value)
            }
            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}

fn whole(value: f64) -> i64 {
    if value.is_nan() { 0x5555_5555 } else { value as i64 }
}

numbers! {
    f32: 6e-8, |x| x as f32;
    f16: 1.0 / 2048.0, |x| f16::from_f32(x as f32);
    bf16: 1.0 / 256.0, |x| bf16::from_f32(x as f32);
    i8: 0.0, |x| whole(x) as i8;
    u8: 0.0, |x| whole(x) as u8;
    i16: 0.0, |x| whole(x) as i16;
    i32: 0.0, |x| whole(x) as i32;
}

/// `len` values of [`Number::random`].
pub fn random<T: Number>(seed: u64, len: usize) -> Vec<T> {
    let mut rng = Rng::with_seed(seed);
    (0..len).map(|_| T::random(&mut rng)).collect()
}

/// Every index of `shape`, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = shape.to_vec();
        for (i, extent) in index.iter_mut().zip(shape).rev() {
            *i = flat % extent;
            flat /= extent;
        }
        index
    })
}

/// An owned tensor that ends at a guard page, with NaN in the gaps between its elements.
#[derive(Debug)]
pub struct Tensor<T> {
    data: Guarded<T>,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<T: Number> Tensor<T> {
    /// NaNs, with the axes stored in a random order and randomly padded.
    pub fn poisoned(rng: &mut Rng, shape: &[usize]) -> Self {
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        let shuffled = rng.usize(..3) == 0;
        let first_stride = 1 + usize::from(rng.usize(..8) == 0);
        if shuffled {
            rng.shuffle(&mut order);
        }
        Self::laid_out(rng, shape, &order, first_stride)
    }

    /// NaNs, in randomly padded rows that are contiguous.
    pub fn poisoned_rows(rng: &mut Rng, shape: &[usize]) -> Self {
        Self::laid_out(rng, shape, &(0..shape.len()).rev().collect::<Vec<_>>(), 1)
    }

    fn laid_out(rng: &mut Rng, shape: &[usize], order: &[usize], mut stride: usize) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut span = 1;
        for &axis in order {
            strides[axis] = stride;
            span += shape[axis].saturating_sub(1) * stride;
            stride = stride * shape[axis].max(1) + rng.usize(..2) * rng.usize(..4);
        }
        Self { data: Guarded::filled(T::from_f64(f64::NAN), span), shape: shape.to_vec(), strides }
    }

    /// Random values in a random layout.
    pub fn random(rng: &mut Rng, shape: &[usize]) -> Self {
        Self::poisoned(rng, shape).filled(|_| T::random(rng))
    }

    /// Sets each element from its index.
    #[must_use]
    pub fn filled(mut self, mut value: impl FnMut(&[usize]) -> T) -> Self {
        for index in indices(&self.shape) {
            let offset = self.offset(&index);
            self.data[offset] = value(&index);
        }
        self
    }

    fn offset(&self, index: &[usize]) -> usize {
        index.iter().zip(&self.strides).map(|(i, stride)| i * stride).sum()
    }

    /// The element at `index`.
    pub fn at(&self, index: &[usize]) -> f64 {
        self.data[self.offset(index)].to_f64()
    }

    /// The elements in row-major order. Panics if a gap between them was written.
    pub fn to_vec(&self) -> Vec<T> {
        let mut rest = self.data.to_vec();
        let poison = T::from_f64(f64::NAN);
        let values = indices(&self.shape)
            .map(|index| std::mem::replace(&mut rest[self.offset(&index)], poison))
            .collect();
        assert!(rest.iter().all(|x| *x == poison || x.to_f64().is_nan()), "a gap was written");
        values
    }

    /// Lends the tensor.
    pub fn view(&self) -> View<'_, T> {
        View::strided(&self.data, &self.shape, &self.strides).expect("a valid layout")
    }

    /// Lends the tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::strided(&mut self.data, &self.shape, &self.strides).expect("a valid layout")
    }
}
