//! The C library of Tilewise. `README.md` introduces it, and `include/tilewise.h` is its reference.
//!
//! Every exported function has one safety condition, which the header states once: each pointer is
//! null, or valid for the size that goes with it, until the call returns. The SAFETY notes here
//! call that *the header's rule*.
#![expect(clippy::missing_safety_doc, reason = "the header's rule covers every function")]

mod arguments;
mod attention;
mod cache;
mod experts;
mod linear;
mod recurrent;
mod status;
mod tensor;
mod threads;
mod types;

use std::ffi::c_char;

pub use attention::*;
pub use cache::*;
pub use experts::*;
pub use linear::*;
pub use recurrent::*;
pub use status::*;
pub use tensor::*;
pub use threads::*;
pub use types::*;

/// The instruction set that the kernels use on this CPU: "avx512", "avx2", "neon" or "portable".
#[unsafe(no_mangle)]
pub extern "C" fn tilewise_simd_tier() -> *const c_char {
    let tier = tilewise_primitives::simd_tier().as_bytes();
    let known = [c"avx512", c"avx2", c"neon"].into_iter().find(|name| name.to_bytes() == tier);
    known.unwrap_or(c"portable").as_ptr()
}
