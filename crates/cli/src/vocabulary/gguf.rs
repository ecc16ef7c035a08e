//! The tokenizer that a GGUF file's metadata describes. Defaults are llama.cpp's.

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::json;
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence as Decoders;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::Replace;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence as Splits;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};

use super::Vocabulary;
use super::pieces::{Pieces, SPACE};
use crate::files::Config;

/// The values of `token_type` whose tokens are found in a text before it is split.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

pub(super) fn vocabulary(metadata: &Config) -> Result<Vocabulary> {
    metadata.only("tokenizer.ggml.model", &[json!("llama"), json!("gpt2")])?;
    metadata.only("tokenizer.ggml.remove_extra_whitespaces", &[json!(false)])?;
    let texts: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
    let mut pieces = None;
    let mut tokenizer;
    let mut defaults = [None; 2];
    let adds_start;
    if metadata.require::<String>("tokenizer.ggml.model")? == "llama" {
        let scores = per_token(metadata, "tokenizer.ggml.scores", texts.len())?;
        let adds_space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let unknown = token_id(metadata, "unknown", texts.len())?;
        pieces = Some(Pieces::new(&texts, &scores, adds_space, unknown));
        tokenizer = piece_decoder(&texts).map_err(Error::from_boxed)?;
        defaults = [Some(1), Some(2)];
        adds_start = true;
    } else {
        metadata.only("tokenizer.ggml.add_space_prefix", &[json!(false)])?;
        let split: String = metadata.require("tokenizer.ggml.pre")?;
        tokenizer = byte_pairs(metadata, &texts, &split)?;
        adds_start = split == "llama-bpe";
    }

    let types: Vec<i32> = per_token(metadata, "tokenizer.ggml.token_type", texts.len())?;
    let added =
        texts.iter().zip(types).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    let added =
        added.map(|(text, kind)| AddedToken::from(text, kind != USER_DEFINED).normalized(false));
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
    Ok(Vocabulary { tokenizer, pieces, ends })
}

fn token_id(metadata: &Config, name: &str, tokens: usize) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{name}_token_id");
    let id: Option<u32> = metadata.get(&key)?;
    if let Some(id) = id {
        ensure!((id as usize) < tokens, "{key} is {id}, but there are {tokens} tokens");
    }
    Ok(id)
}

/// An array with an element for each token, which is zeros if the file has none.
fn per_token<T>(metadata: &Config, key: &str, tokens: usize) -> Result<Vec<T>>
where
    T: Clone + Default + serde::de::DeserializeOwned,
{
    let values = metadata.get(key)?.unwrap_or_else(|| vec![T::default(); tokens]);
    ensure!(values.len() == tokens, "{key} has {} elements, for {tokens} tokens", values.len());
    Ok(values)
}

fn ids(texts: &[String]) -> Vocab {
    texts.iter().cloned().zip(0..).collect()
}

fn piece_decoder(texts: &[String]) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer =
        Tokenizer::new(BPE::builder().vocab_and_merges(ids(texts), vec![]).build()?);
    let steps =
        vec![Replace::new(SPACE, " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    tokenizer.with_decoder(Some(Decoders::new(steps)));
    Ok(tokenizer)
}

fn byte_pairs(metadata: &Config, texts: &[String], split: &str) -> Result<Tokenizer> {
    let splits = splits(split)?;
    let merges: Vec<String> = metadata.require("tokenizer.ggml.merges")?;
    let merges = merges.iter().map(|merge| {
        let pair = merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
        pair.with_context(|| format!("tokenizer.ggml.merges has {merge:?}, which is not a pair"))
    });
    let model = BPE::builder()
        .vocab_and_merges(ids(texts), merges.collect::<Result<_>>()?)
        // Llama 3 takes a word that is a token as it is.
        .ignore_merges(split == "llama-bpe")
        .build()
        .map_err(Error::from_boxed)
        .context("tokenizer.ggml.merges does not fit the tokens")?;
    let mut tokenizer = Tokenizer::new(model);
    tokenizer
        .with_pre_tokenizer(Some(Splits::new(splits)))
        .with_decoder(Some(ByteLevel::default()));
    Ok(tokenizer)
}

/// How a text is cut into words, whose bytes are then spelt as characters.
fn splits(name: &str) -> Result<Vec<PreTokenizerWrapper>> {
    let as_gpt_2 = ByteLevel::new(false, false, true).into();
    let with_numbers_of = |digits: usize| {
        let words = format!(
            r"'(?:[sStTmMdD]|[rRvV][eE]|[lL]{{2}})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        let words = Split::new(SplitPattern::Regex(words), SplitDelimiterBehavior::Isolated, false);
        Ok(vec![
            words.map_err(Error::from_boxed)?.into(),
            ByteLevel::new(false, false, false).into(),
        ])
    };
    match name {
        "gpt-2" => Ok(vec![as_gpt_2]),
        "starcoder" | "smollm" => Ok(vec![Digits::new(true).into(), as_gpt_2]),
        "qwen2" => with_numbers_of(1),
        "llama-bpe" => with_numbers_of(3),
        other => bail!(
            "tokenizer.ggml.pre is {other:?}, which is not implemented (only gpt-2, starcoder, smollm, qwen2 and llama-bpe are)"
        ),
    }
}
