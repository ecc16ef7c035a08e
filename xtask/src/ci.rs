//! `cargo xtask ci`: all that can be checked offline, with the workspace's own dependencies.
//!
//! It makes two builds. The tests have the dev profile, with overflow checks. The case runner has the
//! release profile, for the disassembly and for the tests that only hold in optimised code.

use std::process::Command;

use anyhow::Result;

use crate::cpu::Coverage;
use crate::shell::{Run, adapter, cargo, cargo_at, libraries};
use crate::{codegen, conform, disassembly};

/// The test targets that check products, which are all that an extension changes. Cargo fails if one
/// of them is renamed.
const OF_PRODUCTS: &str = "--lib --test all --test allocation --test contract --test oracle --test prefixes \
    --test same_bits --test shards --test storages --test trees";

pub(crate) fn run(full: bool) -> Result<()> {
    lint()?;
    let coverage = Coverage::detect()?;
    for settings in &coverage.settings {
        let with_settings = |mut tests: Command| tests.envs(settings.variables()).run();
        let targets = if settings.is_extension() { OF_PRODUCTS } else { "--tests --examples" };
        with_settings(cargo(&format!("test --locked --workspace --quiet {targets}")))?;
        if settings.has_true_costs() {
            with_settings(conform::optimised_tests("costs"))?;
        }
    }
    cargo("test --locked --workspace --doc --quiet").run()?;
    conform::optimised_tests("ipu_cycles").run()?;
    disassembly::run()?;
    if full {
        let mut sweep = cargo(
            "test --release --package tilewise-simd --test accuracy -- --nocapture --test-threads 1",
        );
        sweep.env("TILEWISE_FULL_SWEEP", "1").run()?;
    }
    eprintln!("{coverage}");
    Ok(())
}

fn lint() -> Result<()> {
    cargo("fmt --all --check").run()?;
    for name in ["candle", "python"] {
        cargo_at(&adapter(name), "fmt --check").run()?;
    }
    codegen::check()?;
    cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
    cargo("clippy --locked --no-default-features")
        .args(libraries())
        .args(["--", "-D", "warnings"])
        .run()?;
    cargo("doc --locked --no-deps").args(libraries()).env("RUSTDOCFLAGS", "-D warnings").run()
}
