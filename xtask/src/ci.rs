//! `cargo xtask ci`.

use anyhow::Result;

use crate::shell::{Run, TIERS, adapter, cargo, cargo_at, libraries};
use crate::{codegen, disassembly, peers};

pub(crate) fn run(full: bool) -> Result<()> {
    cargo("fmt --all --check").run()?;
    codegen::check()?;
    cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
    cargo("clippy --locked --no-default-features")
        .args(libraries())
        .args(["--", "-D", "warnings"])
        .run()?;
    cargo("doc --locked --no-deps").args(libraries()).env("RUSTDOCFLAGS", "-D warnings").run()?;
    // A tier that the CPU lacks falls back to the best that it has.
    for tier in TIERS {
        cargo("test --locked --workspace --tests --examples --quiet")
            .env("TILEWISE_TIER", tier)
            .run()?;
    }
    // So that a CPU with an extension also tests what one without it runs, and the reverse.
    for (extensions, tests) in [("off", "blocks gemm bf16"), ("twin", "bf16")] {
        cargo("test --locked --workspace --tests --quiet --")
            .args(tests.split(' '))
            .env("TILEWISE_EXTENSIONS", extensions)
            .run()?;
    }
    cargo("test --locked --workspace --doc --quiet").run()?;
    // These simulate a whole chip, run a model from the Hub, and need optimised stack frames.
    let in_release = |tests: &str| {
        let mut test = cargo("test --locked --release --quiet --bin tilewise --test published");
        test.args("--test costs --package tilewise --package tilewise-ipu-sim --".split(' '));
        test.args(tests.split(' '));
        test
    };
    in_release("divergence estimates").run()?;
    for tier in TIERS {
        in_release("fits_a_stack").env("TILEWISE_TIER", tier).run()?;
    }
    disassembly::run()?;
    peers::lint()?;
    check_adapters()?;
    if full {
        let mut sweep = cargo(
            "test --release --package tilewise-simd --test accuracy -- --nocapture --test-threads 1",
        );
        sweep.env("TILEWISE_FULL_SWEEP", "1").run()?;
    }
    Ok(())
}

/// Building the Python package needs Python, and is left to `cargo xtask python`.
fn check_adapters() -> Result<()> {
    cargo_at(&adapter("python"), "fmt --check").run()?;
    let candle = |arguments| cargo_at(&adapter("candle"), arguments);
    candle("fmt --check").run()?;
    candle("clippy --locked --all-targets -- -D warnings").run()?;
    candle("test --locked --quiet").run()
}
