//! `cargo xtask sanitize`: the library tests under AddressSanitizer, which needs a nightly toolchain.

use anyhow::Result;

use crate::shell::{Run, cargo, libraries, target_dir};

pub(crate) fn run() -> Result<()> {
    // Naming the target keeps the flag away from build scripts and macros.
    cargo("+nightly test --locked --tests --quiet --target host-tuple")
        .args(libraries())
        .env("RUSTFLAGS", "-Zsanitizer=address")
        // Tests ask for absurd sizes, which must come back as errors.
        .env("ASAN_OPTIONS", "allocator_may_return_null=1")
        .env("CARGO_TARGET_DIR", target_dir().join("sanitize"))
        .run()
}
