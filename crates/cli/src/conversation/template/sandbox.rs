//! Rendering a template in a process of its own.
//!
//! A template is a program that comes with any download. Only a process can be stopped whatever it
//! runs out of: time, memory, or stack in the parser or in any filter. So the command runs itself,
//! with a request on standard input and the result on standard output, both in JSON.

use std::alloc::System;
use std::io::{self, Write};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Context, Result, anyhow};
use cap::Cap;

use super::render::Request;

/// The hidden subcommand that calls [`serve`].
pub(crate) const SUBCOMMAND: &str = "render-template";
/// Real templates take some milliseconds.
const MAX_SECONDS: u64 = 5;
const MAX_MIB: usize = 512;
/// What a template may add to the messages. Tokenising takes a hundred times a text's size.
const MAX_ADDED_BYTES: usize = 1 << 22;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

/// The template's process was stopped at one of its limits.
#[derive(Debug)]
pub(in crate::conversation) struct OverLimit;

impl fmt::Display for OverLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the model's chat template does not end within its limits of {MAX_SECONDS} seconds, {MAX_MIB} MiB of memory and the stack"
        )
    }
}

pub(super) fn render(request: &Request) -> Result<String> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(SUBCOMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    // Ctrl-C is for the chat to handle.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let mut child = command.spawn().context("cannot start a process for the chat template")?;
    // The child reads all of this before it writes. If it dies first, it gives no answer either.
    let _ = child.stdin.take().context("it is piped")?.write_all(&serde_json::to_vec(request)?);
    let answer = child.wait_with_output()?.stdout;
    let answer: Result<String, String> =
        serde_json::from_slice(&answer).map_err(|_| anyhow!(OverLimit))?;
    answer.map_err(|error| anyhow!("the model's chat template fails: {error}"))
}

pub(crate) fn serve() -> Result<()> {
    ALLOCATOR.set_limit(MAX_MIB << 20).map_err(|()| anyhow!(OverLimit))?;
    let request: Request = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    thread::spawn(|| {
        thread::sleep(Duration::from_secs(MAX_SECONDS));
        process::exit(1);
    });
    let messages: usize = request.messages.iter().map(|(_, content)| content.len()).sum();
    let limit = 2 * messages + MAX_ADDED_BYTES;
    let answer = match request.render() {
        Ok(text) if text.len() > limit => {
            Err(format!("it makes {} bytes, but the limit is {limit}", text.len()))
        }
        answer => answer.map_err(|error| error.to_string()),
    };
    Ok(io::stdout().write_all(&serde_json::to_vec(&answer)?)?)
}
