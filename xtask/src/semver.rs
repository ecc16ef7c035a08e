//! `cargo xtask semver`: fails if a program written against an earlier commit could break.

use anyhow::{Context, Result};

use crate::shell::{INTERNAL, LIBRARIES, Run, cargo};

pub(crate) fn run(revision: &str) -> Result<()> {
    cargo("semver-checks --version")
        .read()
        .context("install it with `cargo install cargo-semver-checks --locked`")?;
    let public = LIBRARIES
        .iter()
        .filter(|name| !INTERNAL.contains(name))
        .map(|name| format!("--package=tilewise-{name}"));
    // No version number excuses a break, so every release is judged as a minor one.
    cargo("semver-checks --release-type minor --baseline-rev").arg(revision).args(public).run()
}
