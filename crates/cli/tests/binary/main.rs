//! The `tilewise` binary, on tiny models that are made here.

mod chat;
mod embed;
mod families;
mod folder;
mod generate;
mod gguf;
mod hub;
mod hybrids;
mod input;
mod prompt_cache;
mod reference;
mod settings;
mod terminal;
mod tokens;

use std::process::{Command, Output};

use serde_json::Value;

fn tilewise(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilewise"));
    command.args(arguments);
    command
}

#[track_caller]
fn json_lines(command: &mut Command) -> Vec<Value> {
    let Output { status, stdout, stderr } = command.arg("--json").output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert!(
        status.code() == Some(1)
            && stdout.is_empty()
            && message.lines().count() == 1
            && message.contains(cause),
        "{message}"
    );
}

#[test]
fn ipu_reports_its_error_and_writes_a_trace() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let report = &json_lines(
        tilewise(&["ipu", "--heads", "2", "--tokens", "50", "--tiles", "8", "--trace"]).arg(&trace),
    )[0];
    assert!(report["max_abs_error"].as_f64().unwrap() < 2e-3);
    assert!(
        report["attention_cycles"].as_u64() < report["cycles"].as_u64()
            && report["max_tile_bytes"].as_u64() > Some(0)
    );
    assert!(
        serde_json::from_slice::<Value>(&std::fs::read(trace).unwrap()).unwrap()["traceEvents"]
            .is_array()
    );
    assert_refused(&mut tilewise(&["ipu", "--tiles", "4"]), "out of memory by");
    assert_refused(&mut tilewise(&["ipu", "--tokens", "0"]), "none may be 0");
}
