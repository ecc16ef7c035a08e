//! `cargo xtask package`: proves that each crate stands alone. It publishes nothing.

mod program;
mod releases;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use program::{cargo_in, first_example, write_program};

use crate::shell::{
    CANDLE, LIBRARIES, Run, adapter, cargo, command, libraries, root, target_dir, version_of,
};

const TAKEN_BY_TILE: [&str; 4] =
    ["bytemuck", "tilewise-dtypes", "tilewise-simd", "tilewise-strided"];

pub(crate) fn run() -> Result<()> {
    let outside = tempfile::tempdir()?;
    let outside = outside.path();

    // Cargo orders the crates by their dependencies. They are built below, as a user would.
    cargo("package --allow-dirty --no-verify --package tilewise --package tilewise-capi")
        .args(libraries())
        .run()?;
    // A lockfile of another workspace could name only those of our crates that are published.
    let mut candle = cargo("package --allow-dirty --no-verify --exclude-lockfile");
    candle.current_dir(adapter("candle")).env("CARGO_TARGET_DIR", target_dir()).run()?;

    let names = LIBRARIES.map(|name| format!("tilewise-{name}"));
    let mut patches = String::from("[patch.crates-io]\n");
    for name in names.iter().map(String::as_str).chain(["tilewise", "tilewise-capi", CANDLE]) {
        unpack(name, outside)?;
        writeln!(patches, "{name} = {{ path = {:?} }}", outside.join(name))?;
    }
    fs::create_dir(outside.join(".cargo"))?;
    fs::write(outside.join(".cargo/config.toml"), patches)?;
    for name in names.iter().map(String::as_str).chain([CANDLE]) {
        let program = first_example(&outside.join(name))?;
        // The tile is internal, and re-exports none of the types that it takes.
        let others = if name == "tilewise-tile" { &TAKEN_BY_TILE[..] } else { &[] };
        let lines = others.iter().chain([&name]).map(|name| format!("{name} = \"*\"\n"));
        write_program(&outside.join("user"), &String::from_iter(lines), &program)?;
        cargo_in(&outside.join("user"), "run --quiet").run()?;
    }
    write_program(&outside.join("user"), "tilewise-capi = \"*\"", "fn main() {}")?;
    cargo_in(&outside.join("user"), "check --quiet").run()?;
    releases::run(outside)?;

    let from_git = tempfile::tempdir()?;
    let url = format!(
        "file:///{}",
        root().display().to_string().replace('\\', "/").trim_start_matches('/')
    );
    write_program(
        from_git.path(),
        &format!("tilewise-flash-core = {{ git = {url:?} }}"),
        &first_example(&outside.join("tilewise-flash-core"))?,
    )?;
    cargo_in(from_git.path(), "run --quiet").run()?;

    // The packaged lockfile names the registry's copies of our crates, which do not exist yet.
    fs::remove_file(outside.join("tilewise/Cargo.lock"))?;
    for (folder, source) in [
        (outside, ["--path", "tilewise"].as_slice()),
        (from_git.path(), &["--git", &url, "tilewise"]),
    ] {
        cargo_in(folder, "install --quiet --debug --root installed").args(source).run()?;
        command(folder.join("installed/bin/tilewise"))
            .args(["ipu", "--heads", "1", "--tokens", "32"])
            .run()?;
    }
    Ok(())
}

/// Unpacks a package into `outside/name`, and checks that it has its own README and licences.
fn unpack(name: &str, outside: &Path) -> Result<()> {
    let version = version_of(name)?;
    let folder = outside.join(name);
    fs::create_dir(&folder)?;
    let archive = target_dir().join(format!("package/{name}-{version}.crate"));
    command("tar")
        .args(["--strip-components=1", "-xmzf"])
        .arg(archive)
        .arg("-C")
        .arg(&folder)
        .run()?;
    for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        ensure!(folder.join(file).exists(), "{name} is packaged without {file}");
    }
    let readme = fs::read_to_string(folder.join("README.md"))?;
    let hides_a_line = readme.lines().skip(1).any(|line| line.starts_with("# "));
    ensure!(!hides_a_line, "{name}'s README has a line that rustdoc hides, and crates.io shows");
    Ok(())
}
