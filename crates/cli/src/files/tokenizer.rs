//! `tokenizer.json`, with the tokens that transformers adds to it from the files beside it.

use std::collections::{BTreeMap, HashSet};
use std::str::FromStr;

use anyhow::{Error, Result, anyhow, ensure};
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::{Config, ModelFiles, read_text};

pub(crate) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
/// The key of `tokenizer_config.json` that replaced the two older files.
const DECODER: &str = "added_tokens_decoder";
const EXTRA: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
/// Oniguruma gives up after ten million backtracks in one match, which is one for each character.
const MAX_RUN_CHARACTERS: usize = 1 << 22;

impl ModelFiles {
    /// The tokenizer, which does not pad, and what [`tokenizer_config`](Self::tokenizer_config) says.
    pub(crate) fn tokenizer(&self) -> Result<(Tokenizer, Config)> {
        let source = self.require("tokenizer.json")?;
        let mut tokenizer = Tokenizer::from_str(&read_text(&source)?)
            .map_err(|error| anyhow!("{} is not a tokenizer: {error}", source.path.display()))?;
        let config = self.tokenizer_config()?;
        let added = self.added_tokens(&tokenizer, &config)?;
        tokenizer.add_tokens(added).map_err(Error::from_boxed)?;
        tokenizer.with_padding(None);
        tokenizer.set_encode_special_tokens(config.get("split_special_tokens")? == Some(true));
        Ok((tokenizer, config))
    }

    /// `tokenizer_config.json`, which in an older folder `special_tokens_map.json` overrides.
    pub(crate) fn tokenizer_config(&self) -> Result<Config> {
        let config = self.nearby_config("tokenizer_config.json")?.unwrap_or_default();
        if config.section(DECODER).is_some() {
            return Ok(config);
        }
        Ok(config.updated_by(self.config_if_reachable(SPECIAL_TOKENS_MAP)?))
    }

    /// Those that `tokenizer` lacks or has otherwise, in the order in which they get their ids.
    fn added_tokens(&self, tokenizer: &Tokenizer, config: &Config) -> Result<Vec<AddedToken>> {
        let mut special = Vec::from_iter(named_tokens(config).map(|(_, token)| token));
        for key in EXTRA {
            let list = config.get::<Value>(key)?.unwrap_or_default();
            special.extend(list.as_array().into_iter().flatten().filter_map(special_token));
        }
        let is_special = HashSet::<&str>::from_iter(special.iter().map(|token| &*token.content));

        let own = tokenizer.get_added_tokens_decoder();
        let mut by_id = BTreeMap::new();
        if let Some(listed) = config.get::<BTreeMap<String, Value>>(DECODER)? {
            for (id, token) in listed {
                by_id.extend(id.parse().ok().zip(described_token(&token, false)));
            }
        } else {
            let listed = self.config_if_reachable("added_tokens.json")?;
            for text in listed.keys() {
                let token = AddedToken::from(text, is_special.contains(text));
                by_id.insert(listed.require::<u32>(text)?, token);
            }
            by_id.retain(|id, _| !own.contains_key(id));
        }
        by_id.retain(|id, token| own.get(id) != Some(token));

        let mut added = Vec::from_iter(by_id.into_values());
        added.iter_mut().for_each(|token| token.special |= is_special.contains(&*token.content));
        let known = own.values().chain(&added).map(|token| token.content.clone());
        let mut known = HashSet::<String>::from_iter(known);
        added.extend(special.into_iter().filter(|token| known.insert(token.content.clone())));
        Ok(added)
    }
}

/// The special tokens that have names, such as `bos_token` or a model's own `image_token`.
pub(crate) fn named_tokens(config: &Config) -> impl Iterator<Item = (String, AddedToken)> + use<> {
    const USUAL: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
    let extra = config.section(EXTRA[0]).unwrap_or_default();
    let own = config.keys().filter(|key| key.ends_with("_token")).map(|key| (config, key));
    let named = own.chain(extra.keys().map(|key| (&extra, key))).filter_map(|(config, key)| {
        Some((key.to_owned(), special_token(&config.get(key).ok()??)?))
    });
    let mut named = Vec::from_iter(named);
    let place = |name: &str| USUAL.iter().position(|&it| name.strip_suffix("_token") == Some(it));
    named.sort_by_key(|(name, _)| place(name).unwrap_or(USUAL.len()));
    named.into_iter()
}

fn special_token(value: &Value) -> Option<AddedToken> {
    value.as_str().map(|text| AddedToken::from(text, true)).or_else(|| described_token(value, true))
}

fn described_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| value[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let token = AddedToken::from(value["content"].as_str()?, is_special)
        .single_word(flag("single_word") == Some(true))
        .lstrip(flag("lstrip") == Some(true))
        .rstrip(flag("rstrip") == Some(true));
    Some(token.normalized(flag("normalized").unwrap_or(!is_special)))
}

/// Refuses a text that a pre-tokenizer's regular expression could not get through.
pub(crate) fn check_runs(text: &str) -> Result<()> {
    let mut run = (None, 0);
    for character in text.chars().take_while(|_| text.len() > MAX_RUN_CHARACTERS) {
        let kind = [character.is_whitespace(), character.is_alphabetic()];
        run = (Some(kind), if run.0 == Some(kind) { run.1 + 1 } else { 1 });
        ensure!(
            run.1 <= MAX_RUN_CHARACTERS,
            "the text has a run of whitespace, letters or symbols that is over the limit of {MAX_RUN_CHARACTERS} characters"
        );
    }
    Ok(())
}
