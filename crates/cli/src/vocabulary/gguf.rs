//! The tokenizer that a GGUF file's metadata describes. Defaults are llama.cpp's.

use anyhow::{Context, Error, Result, ensure};
use serde_json::json;
use tokenizers::models::bpe::BPE;
use tokenizers::{AddedToken, Tokenizer};

use super::Vocabulary;
use super::pieces::{Pieces, SPACE};
use super::pre_tokenizer::PreTokenizer;
use super::spelling::{Spelling, byte_token, bytes_of_characters};
use crate::files::Config;

/// The values of `token_type`. Tokens of the others are never printed.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

/// Tokens that end a text whatever the file says of them, since many files name only one of theirs.
const END_TOKENS: &str = "</s> <|endoftext|> <|end_of_text|> <eos> [EOS] <｜end▁of▁sentence｜> \
    <|end|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|> <end_of_turn> <turn|> <EOT> _<EOT> \
    [EOT] <end_of_utterance> <|return|> <|call|> <|calls|> <|flush|> <|tool_response> [e~[";
/// The keys that name an end token, and the tokens that stand in for a key that is absent.
const END_KEYS: [(&str, &str); 6] = [
    ("eos", ""),
    ("eot", ""),
    ("eom", ""),
    ("fim_pad", "<|fim_pad|> <fim_pad> <fim-pad> <PAD> [PAD]"),
    ("fim_rep", "<|repo_name|> <|fim_repo|> <fim-repo> <reponame> <REPO>"),
    ("fim_sep", "<|file_sep|> <|plamo:file_separator|>"),
];

pub(super) fn vocabulary(metadata: &Config) -> Result<Vocabulary> {
    metadata.only("tokenizer.ggml.model", &[json!("llama"), json!("gpt2")])?;
    metadata.only("tokenizer.ggml.remove_extra_whitespaces", &[json!(false)])?;
    let texts: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
    let mut pieces = None;
    let mut tokenizer;
    let mut defaults = [None; 2];
    let adds_start;
    if metadata.require::<String>("tokenizer.ggml.model")? == "llama" {
        let scores = per_token(metadata, "tokenizer.ggml.scores", vec![0.0; texts.len()])?;
        let adds_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let unknown = token_id(metadata, "unknown", texts.len())?;
        pieces = Some(Pieces::new(&texts, &scores, adds_space, unknown));
        tokenizer = byte_pairs(&texts, &[], false)?;
        defaults = [Some(1), Some(2)];
        adds_start = true;
    } else {
        metadata.only("tokenizer.ggml.add_space_prefix", &[json!(false)])?;
        metadata.only("tokenizer.ggml.metaspace.prepend_scheme", &[json!("never")])?;
        let words = PreTokenizer::named(&metadata.require::<String>("tokenizer.ggml.pre")?)?;
        let merges: Vec<String> = metadata.require("tokenizer.ggml.merges")?;
        tokenizer = byte_pairs(&texts, &merges, words.ignores_merges)?;
        tokenizer.with_pre_tokenizer(Some(words.steps()?));
        adds_start = words.adds_start;
    }

    let mut types = per_token(metadata, "tokenizer.ggml.token_type", vec![NORMAL; texts.len()])?;
    let mut stop_ids = Vec::new();
    let mut stop_texts = Vec::from_iter(END_TOKENS.split(' '));
    for (name, stand_ins) in END_KEYS {
        let id = metadata.get(&format!("tokenizer.ggml.{name}_token_id"))?;
        stop_ids.extend(id.or(defaults[1].filter(|_| name == "eos")));
        stop_texts.extend(stand_ins.split_whitespace().filter(|_| id.is_none()));
    }
    for id in stop_texts.into_iter().filter_map(|text| tokenizer.token_to_id(text)) {
        stop_ids.push(id);
        types[id as usize] = CONTROL;
    }
    // These are found in a text before it is cut into words.
    let added =
        texts.iter().zip(&types).filter(|(_, kind)| matches!(**kind, UNKNOWN..=USER_DEFINED));
    let added =
        added.map(|(text, &kind)| AddedToken::from(text, kind != USER_DEFINED).normalized(false));
    tokenizer.add_tokens(added).map_err(Error::from_boxed)?;

    let end = |name: &str, is_added: bool, default: Option<u32>| {
        let key = format!("tokenizer.ggml.add_{name}_token");
        if !metadata.get(&key)?.unwrap_or(is_added) {
            return Ok(None);
        }
        let id = token_id(metadata, name, texts.len())?.or(default);
        id.map(Some)
            .with_context(|| format!("prompts need a {name} token, but the file names none"))
    };
    let ends = [end("bos", adds_start, defaults[0])?, end("eos", false, defaults[1])?];
    let printed = texts.into_iter().zip(types).map(|(text, kind)| match kind {
        NORMAL if pieces.is_some() => text.replace(SPACE, " ").into_bytes(),
        NORMAL => bytes_of_characters(&text),
        USER_DEFINED => text.into_bytes(),
        BYTE => Vec::from_iter(byte_token(&text)),
        _ => Vec::new(),
    });
    let spelling = Spelling::Listed(printed.collect());
    Ok(Vocabulary { tokenizer, pieces, ends, spelling, stop_ids })
}

fn token_id(metadata: &Config, name: &str, tokens: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    let id: Option<u32> = metadata.get(&key)?;
    if let Some(id) = id {
        ensure!((id as usize) < tokens, "{key} is {id}, but there are {tokens} tokens");
    }
    Ok(id)
}

/// An array with an element for each token, as `default` has.
fn per_token<T: serde::de::DeserializeOwned>(
    metadata: &Config,
    key: &str,
    default: Vec<T>,
) -> Result<Vec<T>> {
    let tokens = default.len();
    let values = metadata.get(key)?.unwrap_or(default);
    ensure!(values.len() == tokens, "{key} has {} elements, for {tokens} tokens", values.len());
    Ok(values)
}

fn byte_pairs(texts: &[String], merges: &[String], ignores_merges: bool) -> Result<Tokenizer> {
    let merges = merges.iter().map(|merge| {
        let pair = merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
        pair.with_context(|| format!("tokenizer.ggml.merges has {merge:?}, which is not a pair"))
    });
    let ids: tokenizers::models::bpe::Vocab = texts.iter().cloned().zip(0..).collect();
    let model = BPE::builder()
        .vocab_and_merges(ids, merges.collect::<Result<_>>()?)
        .ignore_merges(ignores_merges)
        .build()
        .map_err(Error::from_boxed)
        .context("tokenizer.ggml.merges does not fit the tokens")?;
    Ok(Tokenizer::new(model))
}
