//! Running other programs from the workspace root.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// The folders of the published library crates, in dependency order.
pub(crate) const LIBRARIES: [&str; 12] = [
    "simd",
    "tasks",
    "dtypes",
    "gguf",
    "strided",
    "tile",
    "reduce",
    "primitives",
    "kv-pack",
    "flash-core",
    "recurrent",
    "ipu-sim",
];

/// Those of them that are not offered to users.
pub(crate) const INTERNAL: [&str; 3] = ["simd", "strided", "tile"];

/// The one published crate that is a workspace of its own.
pub(crate) const CANDLE: &str = "tilewise-candle";

/// The best comes first.
pub(crate) const TIERS: [&str; 4] = ["avx512", "avx2", "neon", "portable"];

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

pub(crate) fn target_dir() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR")
        .map_or_else(|| root().join("target"), |dir| root().join(dir))
}

pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    // `cargo run` describes xtask in these. Build scripts that watch them would rebuild.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command
}

/// Cargo, with arguments that are split at spaces.
pub(crate) fn cargo(arguments: &str) -> Command {
    let mut cargo = command("cargo");
    cargo.args(arguments.split_whitespace());
    cargo
}

/// The folder of an adapter, which is a workspace of its own.
pub(crate) fn adapter(name: &str) -> PathBuf {
    root().join("crates").join(name)
}

/// Cargo in another of our workspaces. They share one build folder, as two of them build candle.
pub(crate) fn cargo_at(workspace: &Path, arguments: &str) -> Command {
    let mut cargo = cargo(arguments);
    cargo.current_dir(workspace).env("CARGO_TARGET_DIR", target_dir().join("others"));
    cargo
}

/// The arguments that select every library crate.
pub(crate) fn libraries() -> [String; LIBRARIES.len()] {
    LIBRARIES.map(|name| format!("--package=tilewise-{name}"))
}

pub(crate) fn version_of(package: &str) -> Result<String> {
    let workspace = if package == CANDLE { adapter("candle") } else { root().into() };
    let id = cargo("pkgid --package").arg(package).current_dir(workspace).read()?;
    Ok(id.trim().rsplit(['@', '#']).next().context("a package has a version")?.to_owned())
}

/// Runs the commands two at a time, so that no core idles while one of them waits for its slowest
/// test. The output of each is shown when it ends.
pub(crate) fn run_in_pairs(commands: Vec<Command>) -> Result<()> {
    #[expect(clippy::disallowed_types, reason = "only the libraries must survive a lack of memory")]
    let queue = std::sync::Mutex::new(commands.into_iter());
    let next = || queue.lock().expect("taking an item cannot panic").next();
    let work = || {
        while let Some(mut command) = next() {
            let output = command.output();
            let output = output.with_context(|| format!("cannot start `{}`", line(&command)))?;
            let [out, error] =
                [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
            eprint!("$ {}\n{out}{error}", line(&command));
            if !output.status.success() {
                while next().is_some() {}
                bail!("`{}` failed", line(&command));
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(work);
        work().and(other.join().expect("the other thread only runs commands"))
    })
}

/// A command as one would type it.
fn line(command: &Command) -> String {
    let variables = command
        .get_envs()
        .filter_map(|(name, value)| Some(format!("{}={}", name.display(), value?.display())));
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.display().to_string());
    variables.chain(words).collect::<Vec<_>>().join(" ")
}

pub(crate) trait Run {
    /// Runs to the end, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// The same, returning standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        eprintln!("$ {}", line(self));
        let status =
            self.status().with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(status.success(), "`{}` failed", line(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(output.status.success(), "`{}` failed", line(self));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
