//! `cargo xtask semver`: fails if a program written against an earlier commit could break.

use anyhow::{Context, Result};

use crate::shell::{INTERNAL, LIBRARIES, Run, cargo, command};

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
    cargo("semver-checks --release-type minor --baseline-rev").arg(revision).args(public).run()
}
