//! `cargo xtask sanitize`: the library tests under the sanitizers, and Miri if it is installed.

use anyhow::{Context, Result};

use crate::shell::{Run, cargo, libraries, target_dir};

/// Tests ask for absurd sizes, which must come back as errors.
const OPTIONS: &str = "allocator_may_return_null=1";

pub(crate) fn run() -> Result<()> {
    // Naming the target keeps the flags away from build scripts and macros.
    let under = |sanitizer: &str| {
        let mut test = cargo("test --locked --tests --quiet --no-fail-fast --target host-tuple");
        test.args(libraries())
            .arg("--package=tilewise-conform")
            // The sanitizers are unstable flags, but what they should check is stable Rust's code.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("RUSTFLAGS", format!("-Zsanitizer={sanitizer}"))
            .env("CARGO_TARGET_DIR", target_dir().join("sanitize").join(sanitizer));
        test
    };
    under("address")
        .args(["--config", "profile.dev.package.tilewise-tile.debug-assertions=true"])
        // This test counts the process's mappings, to which the sanitizer's allocator adds its own.
        .args(["--", "--skip=split_no_mapping"])
        .env("ASAN_OPTIONS", OPTIONS)
        .run()?;
    // Unless the standard library is instrumented too, its locks and fences look like races.
    under("thread")
        .arg("-Zbuild-std")
        // Under this sanitizer alone, rayon's idle threads allocate in crossbeam-epoch.
        .args(["--", "--skip=a_decode_step_allocates_nothing"])
        .env("TSAN_OPTIONS", OPTIONS)
        .env("TILEWISE_EMULATED", "1")
        .run()
        .context("the thread sanitizer needs `rustup component add rust-src`")?;

    if cargo("+nightly miri --version").read().is_err() {
        eprintln!("Miri is skipped: add it with `rustup +nightly component add miri rust-src`");
        return Ok(());
    }
    // The other crates' tests map guard pages, which Miri cannot. These hold the pointer arithmetic.
    cargo("+nightly miri test --locked --doc --package tilewise-strided --package tilewise-tile")
        .env("MIRIFLAGS", "-Zmiri-env-set=TILEWISE_TIER=portable")
        .run()
}
