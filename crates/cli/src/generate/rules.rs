//! What a model's files say about choosing tokens, with the meaning that transformers gives it.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tilewise_primitives::penalize_repeats;

use crate::files::{Config, ModelFiles};

#[derive(Default)]
pub(super) struct Rules {
    pub(super) stop_ids: Vec<u32>,
    pub(super) stop_texts: Vec<String>,
    pub(super) repetition_penalty: Option<f32>,
    /// The settings for sampling or searching, which only flags turn on.
    pub(super) not_applied: Vec<&'static str>,
    /// A token is never chosen where it would complete one of these.
    forbidden: Vec<Vec<u32>>,
    forbidden_first: Vec<u32>,
    /// No run of this many tokens occurs twice, unless it is 0.
    unique_ngram: usize,
    min_length: Length,
    max_length: Length,
}

#[derive(Default)]
struct Length {
    new_tokens: Option<usize>,
    with_prompt: Option<usize>,
}

impl Length {
    fn read(config: &Config, bound: &str) -> Result<Self> {
        Ok(Self {
            new_tokens: config.get(&format!("{bound}_new_tokens"))?,
            with_prompt: config.get(&format!("{bound}_length"))?,
        })
    }

    fn after(&self, prompt_len: usize) -> Option<usize> {
        self.new_tokens.or(self.with_prompt.map(|total| total.saturating_sub(prompt_len)))
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "one value, or a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

fn listed<T: DeserializeOwned>(config: &Config, key: &str) -> Result<Vec<T>> {
    Ok(match config.get(key)? {
        Some(OneOrMany::One(value)) => vec![value],
        Some(OneOrMany::Many(values)) => values,
        None => Vec::new(),
    })
}

impl Rules {
    pub(super) fn read(files: &ModelFiles) -> Result<Self> {
        if let Some(metadata) = files.gguf_metadata() {
            return Self::of_gguf(metadata);
        }
        match files.nearby_config("generation_config.json")? {
            Some(config) => Self::of_transformers(&config),
            None => {
                let outer = files.config("config.json")?;
                Self::of_transformers(
                    &outer.section("text_config").unwrap_or_default().updated_by(outer),
                )
            }
        }
    }

    fn of_transformers(config: &Config) -> Result<Self> {
        for (key, neutral) in [
            ("encoder_no_repeat_ngram_size", &[json!(0)][..]),
            ("encoder_repetition_penalty", &[json!(1)]),
            ("guidance_scale", &[json!(1)]),
            ("token_healing", &[json!(false)]),
            ("constraints", &[]),
            ("exponential_decay_length_penalty", &[]),
            ("force_words_ids", &[]),
            ("forced_bos_token_id", &[]),
            ("forced_eos_token_id", &[]),
            ("max_time", &[]),
            ("sequence_bias", &[]),
            ("watermarking_config", &[]),
        ] {
            config.only(key, neutral)?;
        }
        let searches = [
            ("do_sample", json!(false)),
            ("num_beams", json!(1)),
            ("num_return_sequences", json!(1)),
            ("penalty_alpha", json!(0)),
            ("dola_layers", json!(null)),
        ];
        let searches = searches
            .into_iter()
            .filter(|(key, off)| config.only(key, std::slice::from_ref(off)).is_err());
        let stop_ids = listed(config, "eos_token_id")?;
        let stop_texts: Vec<String> = listed(config, "stop_strings")?;
        ensure!(!stop_texts.contains(&String::new()), "stop_strings has an empty text");
        let mut forbidden: Vec<Vec<u32>> = config.get("bad_words_ids")?.unwrap_or_default();
        forbidden.retain(|word| !matches!(word[..], [id] if stop_ids.contains(&id)));
        forbidden.extend(each_alone(config, "suppress_tokens")?);
        Ok(Self {
            repetition_penalty: config.get("repetition_penalty")?,
            not_applied: searches.map(|(key, _)| key).collect(),
            forbidden_first: config.get("begin_suppress_tokens")?.unwrap_or_default(),
            unique_ngram: config.get("no_repeat_ngram_size")?.unwrap_or(0),
            min_length: Length::read(config, "min")?,
            max_length: Length::read(config, "max")?,
            stop_ids,
            stop_texts,
            forbidden,
        })
    }

    /// The end tokens come with the vocabulary.
    fn of_gguf(metadata: &Config) -> Result<Self> {
        Ok(Self {
            not_applied: Vec::from_iter(
                metadata.has_keys_under("general.sampling.").then_some("general.sampling"),
            ),
            forbidden: each_alone(metadata, "tokenizer.ggml.suppress_tokens")?,
            ..Self::default()
        })
    }

    /// The model's own limit on new tokens, if it has one.
    pub(super) fn max_tokens(&self, prompt_len: usize) -> Result<Option<usize>> {
        let room = self.max_length.after(prompt_len);
        ensure!(
            room != Some(0),
            "the model's max_length or max_new_tokens leaves no room after {prompt_len} tokens: give --max-tokens"
        );
        Ok(room)
    }

    /// Adjusts the logits of the token after `history`, which starts with the prompt.
    pub(super) fn apply(
        &self,
        logits: &mut [f32],
        history: &[u32],
        prompt_len: usize,
    ) -> Result<()> {
        if let Some(penalty) = self.repetition_penalty.filter(|&penalty| penalty != 1.0) {
            penalize_repeats(logits, history, penalty)?;
        }
        let mut forbid = |id: &u32| {
            if let Some(logit) = logits.get_mut(*id as usize) {
                *logit = f32::NEG_INFINITY;
            }
        };
        let earlier_ngrams = (self.unique_ngram > 0).then(|| history.windows(self.unique_ngram));
        let words = self.forbidden.iter().map(Vec::as_slice);
        for word in words.chain(earlier_ngrams.into_iter().flatten()) {
            if let Some((last, start)) = word.split_last()
                && history.ends_with(start)
            {
                forbid(last);
            }
        }
        let new_tokens = history.len() - prompt_len;
        if new_tokens == 0 {
            self.forbidden_first.iter().for_each(&mut forbid);
        }
        if Some(new_tokens) < self.min_length.after(prompt_len) {
            self.stop_ids.iter().for_each(&mut forbid);
        }
        Ok(())
    }
}

fn each_alone(config: &Config, key: &str) -> Result<Vec<Vec<u32>>> {
    let ids: Vec<u32> = config.get(key)?.unwrap_or_default();
    Ok(ids.into_iter().map(|id| vec![id]).collect())
}
