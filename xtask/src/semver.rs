//! `cargo xtask semver`: fails if a program written against an earlier commit could break.

use anyhow::{Context, Result};

use crate::shell::{INTERNAL, LIBRARIES, Run, adapter, cargo, cargo_at, command};

pub(crate) fn run(revision: &str) -> Result<()> {
    cargo("semver-checks --version")
        .read()
        .context("install it with `cargo install cargo-semver-checks --locked`")?;
    command("git").args(["rev-parse", "--verify", revision]).read()?;
    // A new crate has nothing to be compared with.
    let existed = |name: &str| {
        let manifest = format!("{revision}:crates/{name}/Cargo.toml");
        command("git").args(["rev-parse", "--quiet", "--verify", &manifest]).read().is_ok()
    };
    let public = LIBRARIES
        .iter()
        .filter(|name| !INTERNAL.contains(name))
        .filter(|name| existed(name))
        .map(|name| format!("--package=tilewise-{name}"));
    // No version number excuses a break, so every release is judged as a minor one.
    let check = "semver-checks --release-type minor --baseline-rev";
    let libraries = cargo(check).arg(revision).args(public).run();
    // The adapter is checked even if a library has failed, so that one run lists every break.
    let candle =
        cargo_at(&adapter("candle"), check).arg(revision).arg("--package=tilewise-candle").run();
    libraries.and(candle)
}
