//! The variables that Python's `huggingface_hub` reads, with the meaning that it gives them.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Result<PathBuf> {
    let name = if cfg!(windows) { "USERPROFILE" } else { "HOME" };
    let home = env::var_os(name).filter(|value| !value.is_empty());
    home.map(PathBuf::from).with_context(|| format!("{name} is not set: set it, or HF_HOME"))
}

fn path(name: &str) -> Option<Result<PathBuf>> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(match path.strip_prefix("~") {
        Ok(rest) => home().map(|home| home.join(rest)),
        Err(_) => Ok(path),
    })
}

fn hf_home() -> Result<PathBuf> {
    path("HF_HOME").unwrap_or_else(|| {
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| Ok(home()?.join(".cache")))?;
        Ok(caches.join("huggingface"))
    })
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    let given = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    given
        .unwrap_or_else(|| Ok(hf_home()?.join("hub")))
        .context("cannot find the Hugging Face cache")
}

pub(super) fn token() -> Option<String> {
    let saved = || {
        let file = path("HF_TOKEN_PATH").unwrap_or_else(|| Ok(hf_home()?.join("token")));
        crate::text::read(std::fs::File::open(file.ok()?).ok()?).ok()
    };
    let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved)?;
    Some(token.trim().to_owned())
        .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub(super) fn endpoint() -> String {
    text("HF_ENDPOINT")
        .as_deref()
        .unwrap_or("https://huggingface.co")
        .trim_end_matches('/')
        .to_owned()
}

/// How long a connection may stay silent.
pub(super) fn patience() -> Result<Duration> {
    let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(10), |text| text.parse::<u32>());
    Ok(Duration::from_secs(seconds.context("HF_HUB_DOWNLOAD_TIMEOUT is not whole seconds")?.into()))
}

pub(crate) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}
