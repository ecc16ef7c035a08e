//! The block formats of GGUF files.

use std::fmt;
use std::str::FromStr;

use crate::error::error;
use crate::{Error, ErrorKind, Result, ensure};

macro_rules! block_formats {
    ($($(#[$doc:meta])* $name:ident: $len:literal in $bytes:literal,)*) => {
        /// A way to store weights in blocks of small integers that share scales. Each has the
        /// name, the bytes and the exact meaning that it has in ggml, and so in GGUF files.
        ///
        /// `Display` gives the name, and `FromStr` takes it in either case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[expect(non_camel_case_types, reason = "users know them by ggml's names")]
        pub enum BlockFormat {
            $($(#[$doc])* $name,)*
        }

        impl BlockFormat {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The weights in one block. A row of weights is a whole number of blocks.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$name => $len,)* }
            }

            /// The bytes in one block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* }
            }

            const fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }
        }
    };
}

block_formats! {
    /// Eight bits, with a scale.
    Q8_0: 32 in 34,
    /// Four bits, with a scale.
    Q4_0: 32 in 18,
    /// Four bits, with a scale and a minimum.
    Q4_1: 32 in 20,
    /// Five bits, with a scale.
    Q5_0: 32 in 22,
    /// Five bits, with a scale and a minimum.
    Q5_1: 32 in 24,
    /// Two bits, with a small scale and minimum for every 16 weights.
    Q2_K: 256 in 84,
    /// Three bits, with a small scale for every 16 weights.
    Q3_K: 256 in 110,
    /// Four bits, with a small scale and minimum for every 32 weights.
    Q4_K: 256 in 144,
    /// Five bits, with a small scale and minimum for every 32 weights.
    Q5_K: 256 in 176,
    /// Six bits, with a small scale for every 16 weights.
    Q6_K: 256 in 210,
    /// Four bits that pick unevenly spaced values, with a scale.
    IQ4_NL: 32 in 18,
    /// The same values, with a small scale for every 32 weights.
    IQ4_XS: 256 in 136,
    /// Four-bit floats, with a power of two as their scale.
    MXFP4: 32 in 17,
}

impl BlockFormat {
    /// The bytes that `len` weights take.
    ///
    /// # Errors
    ///
    /// Unless they are whole blocks, or if the size overflows.
    pub fn size_bytes(self, len: usize) -> Result<usize> {
        let block_len = self.block_len();
        ensure!(
            len.is_multiple_of(block_len),
            Shape,
            "there are {len} weights, but {self} takes them in blocks of {block_len}"
        );
        crate::checks::element_count("blocks", &[len / block_len, self.block_bytes()])
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for BlockFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            error(ErrorKind::Parameter, format_args!("{name:?} is not one of {:?}", Self::ALL))
        })
    }
}
