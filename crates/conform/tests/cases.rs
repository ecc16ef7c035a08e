//! The cases in `cases/`, whose results come from other implementations.

use std::process::Command;

/// Runs the cases at a path, and returns the names of those that pass. Panics if any fails.
fn passing(path: &str) -> Vec<String> {
    let mut runner = Command::new(env!("CARGO_BIN_EXE_tilewise-conform"));
    let output = runner.current_dir(env!("CARGO_MANIFEST_DIR")).arg(path).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && !report.contains("FAILED"), "{report}");
    report.lines().filter_map(|line| line.strip_prefix("ok ")).map(String::from).collect()
}

#[test]
fn every_block_format_means_what_it_does_in_ggml() {
    let passed = passing("cases/blocks");
    for format in tilewise_primitives::BlockFormat::ALL {
        let prefix = format!("{}_", format.to_string().to_lowercase());
        let is_own = |name: &&String| name["cases/blocks/".len()..].starts_with(&prefix);
        assert_eq!(passed.iter().filter(is_own).count(), 3, "{format}");
    }
}

#[test]
fn the_ipu_vertices_match_the_originals() {
    let entries = include_str!("../cases/ipu-vertices.json").matches("\"vertex\"").count();
    assert_eq!(passing("cases/ipu-vertices.json").len(), entries);
}
