//! `cargo xtask conform`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, TIERS, cargo, target_dir};

/// With a test among the targets, the libraries get the features that they have under
/// [`optimised_tests`], and so are compiled only once.
const BUILD: &str = "build --locked --release --package tilewise-conform --bins --test costs";

/// Runs one of the runner's test targets in a release build. Cargo fails if there is no such target.
pub(crate) fn optimised_tests(target: &str) -> Command {
    cargo(&format!("test --locked --release --quiet --package tilewise-conform --test {target}"))
}

/// Builds the runner as users build the crates. It links every kernel.
pub(crate) fn build() -> Result<PathBuf> {
    cargo(BUILD).run()?;
    Ok(target_dir()
        .join("release")
        .join(format!("tilewise-conform{}", std::env::consts::EXE_SUFFIX)))
}

/// One of the libraries that the runner is linked from.
pub(crate) fn library(name: &str) -> Result<PathBuf> {
    let messages = cargo(BUILD).args(["--quiet", "--message-format", "json"]).read()?;
    let is_wanted = |text: &&str| text.contains(&format!("lib{name}-")) && text.ends_with(".rlib");
    Ok(messages.split('"').find(is_wanted).with_context(|| format!("{name} was not built"))?.into())
}

pub(crate) fn run(paths: &[&str]) -> Result<()> {
    let runner = build()?;
    let mut passed = BTreeMap::new();
    let mut tiers = BTreeSet::new();
    for tier in TIERS {
        let output = Command::new(&runner).args(paths).env("TILEWISE_TIER", tier).read()?;
        if !output.starts_with(&format!("tier {tier}\n")) {
            continue;
        }
        tiers.insert(tier);
        for line in output.lines() {
            if let Some(name) = line.strip_prefix("ok ") {
                passed.entry(name.to_owned()).or_insert(true);
            } else if let Some((name, reason)) =
                line.strip_prefix("FAILED ").and_then(|rest| rest.split_once('\t'))
            {
                println!("{name} fails on {tier}: {reason}");
                passed.insert(name.to_owned(), false);
            }
        }
    }
    let failed = passed.values().filter(|&&ok| !ok).count();
    eprintln!("tiers: {tiers:?}");
    println!("{} passed, {failed} failed", passed.len() - failed);
    ensure!(!passed.is_empty(), "no cases were found");
    if failed > 0 {
        // The count stays the last line.
        std::process::exit(1);
    }
    Ok(())
}
