//! `cargo xtask divergence`: the accuracy of narrow caches and weights, on a model from the Hub.

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo};

const TEST: &str = "decoder::divergence::from_an_f32_cache_and_the_stored_weights";

pub(crate) fn run() -> Result<()> {
    let mut test = cargo("test --locked --release --package tilewise --bin tilewise --");
    let report = test.args([TEST, "--exact", "--ignored", "--nocapture"]).read()?;
    // Cargo counts it as a success if no test has the name.
    ensure!(report.contains(" 1 passed;"), "there is no test {TEST}");
    Ok(())
}
