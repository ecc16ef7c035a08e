//! A model's chat template, and the special tokens that it can name.

mod json;
mod render;
pub(crate) mod sandbox;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use render::Request;
use serde::Deserialize;

use crate::files::{Config, ModelFiles, SPECIAL_TOKENS_MAP, named_tokens};

/// Real templates have some tens of thousands of bytes.
const MAX_BYTES: usize = 1 << 20;
const FILE: &str = "chat_template.jinja";
/// The special tokens' names in templates, and in GGUF, whose spelling of "separator" this is.
const IN_GGUF: [(&str, &str); 7] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("cls_token", "cls"),
    ("mask_token", "mask"),
];

#[derive(Clone)]
pub(crate) struct Template {
    pub(super) source: String,
    tokens: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a template, or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl Template {
    /// `None` if the model has no template.
    pub(crate) fn read(files: &ModelFiles) -> Result<Option<Self>> {
        match files.gguf_metadata() {
            Some(metadata) => Self::of_gguf(metadata),
            None => Self::of_transformers(files),
        }
    }

    /// Fetches all that [`read`](Self::read) may need, so that a model that has run can chat offline.
    pub(crate) fn prefetch(files: &ModelFiles) {
        if files.gguf_metadata().is_none() {
            [FILE, SPECIAL_TOKENS_MAP].into_iter().for_each(|file| files.prefetch(file));
        }
    }

    fn of_gguf(metadata: &Config) -> Result<Option<Self>> {
        let Some(source) = metadata.get("tokenizer.chat_template")? else { return Ok(None) };
        let texts: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
        let mut tokens = BTreeMap::new();
        for (name, short) in IN_GGUF {
            let id: Option<usize> = metadata.get(&format!("tokenizer.ggml.{short}_token_id"))?;
            tokens.extend(id.and_then(|id| texts.get(id)).map(|text| (name.into(), text.clone())));
        }
        Self::new(source, tokens).map(Some)
    }

    fn of_transformers(files: &ModelFiles) -> Result<Option<Self>> {
        let config = files.tokenizer_config()?;
        let source = match files.nearby_text(FILE)? {
            Some(source) => source,
            None => match config.get("chat_template")? {
                None => return Ok(None),
                Some(Templates::One(source)) => source,
                Some(Templates::Named(all)) => {
                    let default = all.into_iter().find(|named| named.name == "default");
                    default.context("none of the model's chat templates is named default")?.template
                }
            },
        };
        // Where transformers would fall back on its class's default, the older file usually has that.
        let older = files.config_if_reachable(SPECIAL_TOKENS_MAP)?;
        let tokens = named_tokens(&older).chain(named_tokens(&config));
        Self::new(source, tokens.map(|(name, token)| (name, token.content)).collect()).map(Some)
    }

    fn new(source: String, tokens: BTreeMap<String, String>) -> Result<Self> {
        let bytes = source.len();
        ensure!(
            bytes <= MAX_BYTES,
            "the chat template has {bytes} bytes, but the limit is {MAX_BYTES}"
        );
        Ok(Self { source, tokens })
    }

    /// The text of some `(role, content)` messages, and then the start of a reply if one `is_due`.
    /// A content is data, and is never evaluated.
    pub(super) fn render(&self, messages: Vec<(String, String)>, is_due: bool) -> Result<String> {
        let Self { source, tokens } = self.clone();
        sandbox::render(&Request { source, tokens, messages, is_due })
    }
}
