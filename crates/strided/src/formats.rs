//! From a run-time format back to a type.
//!
//! The paths resolve where a macro is used, so a crate gets the lanes of its own `tilewise-simd`.

/// Evaluates `body` with `T` naming the element type of a format.
#[macro_export]
macro_rules! with_element {
    ($format:expr, |$T:ident| $body:expr) => {
        $crate::with_element!($format, $T, $body;
            F32 f32, F16 tilewise_dtypes::f16, Bf16 tilewise_dtypes::bf16, I8 i8, U8 u8, I16 i16, I32 i32)
    };
    ($format:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $format {$(
            tilewise_dtypes::internal::Format::$variant => {
                type $T = $type;
                $body
            }
        )*}
    };
}

/// Evaluates `body` with `T` naming the lane type of a float format.
#[macro_export]
macro_rules! with_float {
    ($format:expr, |$T:ident| $body:expr) => {
        match $format {
            tilewise_dtypes::internal::Format::F32 => {
                type $T = f32;
                $body
            }
            tilewise_dtypes::internal::Format::F16 => {
                type $T = tilewise_simd::F16;
                $body
            }
            tilewise_dtypes::internal::Format::Bf16 => {
                type $T = tilewise_simd::Bf16;
                $body
            }
            other => unreachable!("{other:?} is not a float format"),
        }
    };
}
