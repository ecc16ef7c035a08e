//! `cargo xtask ci`.

use anyhow::Result;

use crate::shell::{Run, TIERS, cargo, libraries};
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
    // So that a CPU with VNNI also tests what one without it runs.
    cargo("test --locked --workspace --tests --quiet -- blocks gemm")
        .env("TILEWISE_EXTENSIONS", "off")
        .run()?;
    cargo("test --locked --workspace --doc --quiet").run()?;
    // These simulate a whole chip, and run a model from the Hub.
    cargo("test --locked --release --quiet --package tilewise --package tilewise-ipu-sim")
        .args("--bin tilewise --test published -- divergence estimates".split(' '))
        .run()?;
    disassembly::run()?;
    peers::lint()?;
    if full {
        let mut sweep = cargo(
            "test --release --package tilewise-simd --test accuracy -- --nocapture --test-threads 1",
        );
        sweep.env("TILEWISE_FULL_SWEEP", "1").run()?;
    }
    Ok(())
}
