//! One table of kernels for each element type, so that they are compiled here and not by callers.

use std::fmt::Debug;

use tilewise_dtypes::{Element, Result, View, ViewMut, bf16, f16};

use crate::Reduction;
use crate::accumulators::{
    AbsMax, Arg, Exact, Extreme, FloatSum, IntegerMean, IntegerSum, LogSumExp, Mean, MinMax,
};
use crate::driver::{reduce, reduce_to_pair};

/// An element type that can be reduced: every [`Element`]. Sealed.
pub trait Reducible: Element + Sealed {
    /// `f32` for floats. `i32` for integers, whose sums wrap modulo 2^32.
    type Sum: Element;
    /// The type itself for floats, and the unsigned type of the same size for integers, so that
    /// `|i8::MIN|` fits.
    type Magnitude: Copy + Default + PartialOrd + Debug + Send + Sync + 'static;

    #[doc(hidden)]
    fn kernels() -> &'static Kernels<Self>;
}

pub trait Sealed {}

type Kernel<T, U> = fn(&Reduction<'_>, View<'_, T>, ViewMut<'_, U>) -> Result<()>;
type PairKernel<T> = fn(&Reduction<'_>, View<'_, T>, ViewMut<'_, T>, ViewMut<'_, T>) -> Result<()>;

#[derive(Debug)]
pub struct Kernels<T: Reducible> {
    pub(crate) sum: Kernel<T, T::Sum>,
    pub(crate) sum_squares: Kernel<T, T::Sum>,
    pub(crate) mean: Kernel<T, f32>,
    pub(crate) min: Kernel<T, T>,
    pub(crate) max: Kernel<T, T>,
    pub(crate) min_max: PairKernel<T>,
    pub(crate) abs_max: Kernel<T, T::Magnitude>,
    pub(crate) log_sum_exp: Kernel<T, f32>,
    pub(crate) argmin: Kernel<T, usize>,
    pub(crate) argmax: Kernel<T, usize>,
}

macro_rules! reducible {
    ($type:ty, $magnitude:ty, float) => {
        reducible!($type, $magnitude, f32, FloatSum<$type, false>, FloatSum<$type, true>, Mean<$type>);
    };
    ($type:ty, $magnitude:ty, integer) => {
        reducible!($type, $magnitude, i32, Exact<IntegerSum<$type, false>>, Exact<IntegerSum<$type, true>>, Exact<IntegerMean<$type>>);
    };
    ($type:ty, $magnitude:ty, $total:ty, $sum:ty, $sum_squares:ty, $mean:ty) => {
        impl Sealed for $type {}
        impl Reducible for $type {
            type Sum = $total;
            type Magnitude = $magnitude;

            fn kernels() -> &'static Kernels<Self> {
                static KERNELS: Kernels<$type> = Kernels {
                    sum: reduce::<$sum>,
                    sum_squares: reduce::<$sum_squares>,
                    mean: reduce::<$mean>,
                    min: reduce::<Exact<Extreme<$type, true>>>,
                    max: reduce::<Exact<Extreme<$type, false>>>,
                    min_max: reduce_to_pair::<Exact<MinMax<$type>>, $type>,
                    abs_max: reduce::<Exact<AbsMax<$type>>>,
                    log_sum_exp: reduce::<LogSumExp<$type>>,
                    argmin: reduce::<Arg<$type, true>>,
                    argmax: reduce::<Arg<$type, false>>,
                };
                &KERNELS
            }
        }
    };
}

reducible!(f32, f32, float);
reducible!(f16, f16, float);
reducible!(bf16, bf16, float);
reducible!(i8, u8, integer);
reducible!(u8, u8, integer);
reducible!(i16, u16, integer);
reducible!(i32, u32, integer);
