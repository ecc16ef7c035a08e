//! The pre-tokenizers that `tokenizer.ggml.pre` names, with the meaning that llama.cpp gives them.

use anyhow::{Context, Error, Result};
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

/// How a text is cut into words, before their bytes are merged.
#[derive(Clone, Copy)]
enum Words {
    Gpt2,
    /// GPT-2's, with each digit apart.
    Starcoder,
    /// GPT-4's, with numbers of at most so many digits.
    Gpt4(usize),
    /// Qwen3.5's, which is Qwen2's with combining marks as letters.
    Qwen3_5,
    /// Mistral's, which also cuts where the case changes.
    Tekken,
}

#[derive(Clone, Copy)]
pub(super) struct PreTokenizer {
    words: Words,
    /// Whether a word that is a token is taken as it is, whatever the merges would make of it.
    pub(super) ignores_merges: bool,
    /// Whether a prompt gets the start token, unless the file says.
    pub(super) adds_start: bool,
}

/// The words, `ignores_merges`, `adds_start`, and the names that stand for them.
const KNOWN: [(Words, bool, bool, &str); 8] = [
    (
        Words::Gpt2,
        false,
        false,
        "gpt-2 phi-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en \
         jina-v2-code jina-v2-de jina-v2-es mellum modern-bert mpt olmo roberta-bpe trillion",
    ),
    (
        Words::Starcoder,
        false,
        false,
        "starcoder smollm codeshell command-r exaone mellum2 minerva-7b refact",
    ),
    (
        Words::Gpt4(1),
        false,
        false,
        "qwen2 deepseek-r1-qwen domyn-edge f2llmv2 grok-2 hunyuan kormo megrez stablelm2",
    ),
    (
        Words::Gpt4(3),
        true,
        true,
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0",
    ),
    (Words::Gpt4(3), false, false, "dbrx smaug-bpe chatglm-bpe"),
    (Words::Gpt4(3), true, false, "glm4 glm5"),
    (Words::Qwen3_5, false, false, "qwen35"),
    (Words::Tekken, true, true, "tekken pixtral"),
];

impl PreTokenizer {
    pub(super) fn named(name: &str) -> Result<Self> {
        let found = KNOWN.into_iter().find(|known| known.3.split(' ').any(|it| it == name));
        let (words, ignores_merges, adds_start, _) = found.with_context(|| {
            format!("tokenizer.ggml.pre is {name:?}, which is not implemented (only gpt-2, starcoder, qwen2, qwen35, llama-bpe, tekken and their aliases are)")
        })?;
        Ok(Self { words, ignores_merges, adds_start })
    }

    /// Cuts a text into words, and spells their bytes as characters.
    pub(super) fn steps(self) -> Result<Sequence> {
        const CONTRACTION: &str = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL]{2})";
        const BEFORE_WORD: &str = r"[^\r\n\p{L}\p{N}]?";
        const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+";
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
        let as_gpt_2 = ByteLevel::new(false, false, true).into();
        let pattern = match self.words {
            Words::Gpt2 => return Ok(Sequence::new(vec![as_gpt_2])),
            Words::Starcoder => return Ok(Sequence::new(vec![Digits::new(true).into(), as_gpt_2])),
            Words::Gpt4(digits) => format!(
                r"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{SYMBOLS}[\r\n]*|{SPACES}"
            ),
            Words::Qwen3_5 => format!(
                r"{CONTRACTION}|{BEFORE_WORD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
            ),
            Words::Tekken => {
                // llama.cpp knows the case of ASCII letters alone, and takes any other for both.
                let [upper, lower] = [r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"];
                format!(
                    r"{BEFORE_WORD}{upper}*{lower}+|{BEFORE_WORD}{upper}+{lower}*|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"
                )
            }
        };
        let words = Split::new(SplitPattern::Regex(pattern), Isolated, false);
        let as_bytes = ByteLevel::new(false, false, false);
        Ok(Sequence::new(vec![words.map_err(Error::from_boxed)?.into(), as_bytes.into()]))
    }
}
