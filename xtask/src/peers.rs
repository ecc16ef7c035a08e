//! `cargo xtask peers`: builds our side as users do, and hands over to the harness in `benches/peers`.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{Run, cargo_at, command, root};

fn folder() -> PathBuf {
    root().join("benches/peers")
}

pub(crate) fn run(arguments: &[&str]) -> Result<()> {
    command("python3").arg(folder().join("race.py")).args(arguments).run()
}

/// Python's linters are left to `.ci/run`, so that contributors need no Python.
pub(crate) fn lint() -> Result<()> {
    cargo_at(&folder(), "fmt --all --check").run()?;
    cargo_at(&folder(), "clippy --locked --workspace --all-targets -- -D warnings").run()
}
