//! Element types as run-time values.

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant is the type of that name")]
pub enum Format {
    F32,
    F16,
    Bf16,
    I8,
    U8,
    I16,
    I32,
}

impl Format {
    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
        }
    }

    /// The name of the Rust type.
    pub const fn name(self) -> &'static str {
        ["f32", "f16", "bf16", "i8", "u8", "i16", "i32"][self as usize]
    }

    /// Whether this is one of the three float types.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}
