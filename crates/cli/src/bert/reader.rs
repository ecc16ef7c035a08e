//! From a text to the encoder's tokens, cut to length as sentence-transformers cuts them.

use anyhow::{Error, Result, bail, ensure};
use serde_json::json;
use tokenizers::normalizers::{BertNormalizer, Lowercase, Sequence};
use tokenizers::{Encoding, NormalizerWrapper, PostProcessor, Tokenizer, TruncationDirection};

use crate::files::{Config, ModelFiles};

/// Tokenising takes over a hundred times a text's size, so only the end that is kept is read: this
/// much at first, and then twice as much until the kept tokens are certain.
const FIRST_WINDOW_BYTES: usize = 1 << 14;
const MAX_WINDOW_BYTES: usize = 1 << 20;

pub(super) struct Reader {
    tokenizer: Tokenizer,
    /// The most tokens, without the special ones.
    room: usize,
    /// The end of a long text that is lost.
    cut: TruncationDirection,
}

impl Reader {
    pub(super) fn load(files: &ModelFiles, max_positions: usize, is_module: bool) -> Result<Self> {
        let module = module_config(files, is_module)?;
        let (mut tokenizer, config) = files.tokenizer()?;
        let cut = match config.get::<String>("truncation_side")?.as_deref() {
            None => tokenizer.get_truncation().map(|saved| saved.direction).unwrap_or_default(),
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(other) => bail!("truncation_side is {other:?}, but left or right is expected"),
        };
        tokenizer.with_truncation(None).map_err(Error::from_boxed)?;
        let mut normalizer = normalizer(&tokenizer, &config)?;
        if module.get("do_lower_case")? == Some(true) {
            let steps = [Lowercase.into()].into_iter().chain(normalizer);
            normalizer = Some(Sequence::new(steps.collect()).into());
        }
        tokenizer.with_normalizer(normalizer).map_err(Error::from_boxed)?;

        // transformers writes 10^30 for no limit, which is no integer to us.
        let stated: Option<f64> = module
            .get("max_seq_length")?
            .or(config.get("model_max_length")?)
            .or(config.get("max_len")?);
        let limit = stated.map_or(max_positions, |stated| max_positions.min(stated as usize));
        let special = tokenizer.get_post_processor().map_or(0, |ends| ends.added_tokens(false));
        ensure!(
            limit > special,
            "max_seq_length or model_max_length is {limit}, which leaves no room beside {special} special tokens"
        );
        Ok(Self { tokenizer, room: limit - special, cut })
    }

    /// A text's tokens with the special ones, and whether it had to be cut.
    pub(super) fn tokens(&self, text: &str) -> Result<(Vec<u32>, bool)> {
        let mut encoding = self.kept_end(text)?;
        let is_cut = encoding.len() > self.room;
        encoding.truncate(self.room, 0, self.cut);
        encoding.take_overflowing();
        let encoding = self.tokenizer.post_process(encoding, None, true);
        let encoding = encoding.map_err(Error::from_boxed)?;
        ensure!(!encoding.is_empty(), "the text has no tokens");
        ensure!(
            encoding.get_type_ids().iter().all(|&id| id == 0),
            "the tokenizer gives it a type_id other than 0, which is not implemented"
        );
        Ok((encoding.get_ids().to_vec(), is_cut))
    }

    /// How many tokens a prompt puts before a text.
    pub(super) fn leading_tokens(&self, prompt: &str) -> Result<usize> {
        let (ids, _) = self.tokens(prompt)?;
        let last = ids.last().and_then(|&id| self.tokenizer.id_to_token(id)).unwrap_or_default();
        Ok(ids.len() - usize::from(self.tokenizer.get_added_vocabulary().is_special_token(&last)))
    }

    /// The tokens of a whole text, or of enough of the end that is kept.
    fn kept_end(&self, text: &str) -> Result<Encoding> {
        let encode = |text: &str| self.tokenizer.encode(text, false).map_err(Error::from_boxed);
        let mut window = FIRST_WINDOW_BYTES;
        while window < text.len() {
            ensure!(
                window <= MAX_WINDOW_BYTES,
                "the limit is {} bytes for the words that are kept, and they take more",
                MAX_WINDOW_BYTES / 2
            );
            let encoding = encode(match self.cut {
                TruncationDirection::Right => &text[..text.floor_char_boundary(window)],
                TruncationDirection::Left => &text[text.ceil_char_boundary(text.len() - window)..],
            })?;
            if self.certain_tokens(&encoding, window) > self.room {
                return Ok(encoding);
            }
            window *= 2;
        }
        encode(text)
    }

    /// The tokens that the text beyond a window cannot change: those in its further half from the
    /// edge, but for the word at the edge.
    fn certain_tokens(&self, encoding: &Encoding, window: usize) -> usize {
        let words = encoding.get_word_ids();
        let is_right = self.cut == TruncationDirection::Right;
        let edge_word = if is_right { words.last() } else { words.first() };
        let is_far = |start: usize| (start < window / 2) == is_right;
        let tokens = words.iter().zip(encoding.get_offsets());
        tokens.filter(|&(word, &(start, _))| Some(word) != edge_word && is_far(start)).count()
    }
}

/// The settings of the `Transformer` module, whose file once had a name for each architecture.
fn module_config(files: &ModelFiles, is_module: bool) -> Result<Config> {
    let mut config = files.optional_config("sentence_bert_config.json")?;
    for name in ["roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"] {
        if is_module && config.is_none() {
            config = files.nearby_config(&format!("sentence_{name}_config.json"))?;
        }
    }
    let config = config.unwrap_or_default();
    let last_states = json!({"method": "forward", "method_output_name": "last_hidden_state"});
    config.only("modality_config", &[json!({ "text": last_states })])?;
    config.only("transformer_task", &[json!("feature-extraction")])?;
    config.only("module_output_name", &[json!("token_embeddings")])?;
    config.only("tokenizer_name_or_path", &[])?;
    for overrides in [
        "config_args",
        "config_kwargs",
        "model_args",
        "model_kwargs",
        "processing_kwargs",
        "processor_kwargs",
        "tokenizer_args",
    ] {
        config.only(overrides, &[json!({})])?;
    }
    Ok(config)
}

/// transformers' classes for BERT make their normaliser from `tokenizer_config.json`, whatever
/// `tokenizer.json` holds. Its general class takes the file as it is.
fn normalizer(tokenizer: &Tokenizer, config: &Config) -> Result<Option<NormalizerWrapper>> {
    let saved = tokenizer.get_normalizer().cloned();
    let is_saved_as_bert = matches!(saved, Some(NormalizerWrapper::BertNormalizer(_)));
    let lower_case: Option<bool> = config.get("do_lower_case")?;
    let is_bert = match config.get::<String>("tokenizer_class")?.as_deref() {
        Some("PreTrainedTokenizerFast" | "TokenizersBackend") => false,
        Some(class) => is_saved_as_bert || class.starts_with("Bert"),
        None => is_saved_as_bert || lower_case.is_some(),
    };
    if !is_bert {
        return Ok(saved);
    }
    let spaces_chinese = config.get("tokenize_chinese_chars")?.unwrap_or(true);
    let strip_accents = config.get("strip_accents")?;
    let bert = BertNormalizer::new(true, spaces_chinese, strip_accents, lower_case.unwrap_or(true));
    Ok(Some(bert.into()))
}
