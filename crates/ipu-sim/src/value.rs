//! The types that tiles hold.

use tilewise_dtypes::{Element, f16};

/// `f16`, `f32`, `i32` or `u8`. Sealed.
pub trait Scalar: Element + Bytes {}

pub trait Bytes: Sized {
    #[doc(hidden)]
    fn decode(bytes: &[u8]) -> Self;
    #[doc(hidden)]
    fn encode(self, bytes: &mut [u8]);
}

macro_rules! scalars {
    ($($type:ty),*) => {$(
        impl Scalar for $type {}
        impl Bytes for $type {
            #[inline]
            fn decode(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|i| bytes[i]))
            }

            #[inline]
            fn encode(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}

scalars!(f16, f32, i32, u8);

/// An element in a register, which knows which of its bytes were ever written.
///
/// It can be stored again freely. To compute or branch on it, get the number from
/// [`Worker::read`](crate::Worker::read), which checks. A number converts into a value.
#[derive(Clone, Copy, Debug)]
pub struct Value<T> {
    pub(crate) number: T,
    pub(crate) defined: [bool; 4],
    /// The offset that it was loaded from.
    pub(crate) origin: u32,
}

impl<T: Scalar> From<T> for Value<T> {
    #[inline]
    fn from(number: T) -> Self {
        Self { number, defined: [true; 4], origin: 0 }
    }
}
