//! `cargo xtask bench`.

use anyhow::Result;

use crate::shell::{Run, cargo};

pub(crate) fn run(arguments: &[&str]) -> Result<()> {
    cargo("bench --package tilewise-benches --").args(arguments).run()
}
