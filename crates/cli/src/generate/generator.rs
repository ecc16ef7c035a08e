//! All that a completion needs besides the model, and what it prints.

use std::io::{self, Write};

use anyhow::Result;

use super::Options;
use super::completion::{Completion, Finish, Report};
use super::prompt_cache::PromptCache;
use super::rules::Rules;
use super::stops::Stops;
use crate::conversation::{Conversation, Template};
use crate::decoder::{Decoder, Session, Settings};
use crate::files::ModelFiles;
use crate::note;
use crate::vocabulary::{TextStream, Vocabulary};

const PLAIN_MAX_TOKENS: usize = 64;
const CHAT_MAX_TOKENS: usize = 1024;

pub(crate) struct Generator<'a> {
    options: &'a Options,
    pub(crate) vocabulary: Vocabulary,
    rules: Rules,
    rng: fastrand::Rng,
    is_chat: bool,
    prompt_cache: Option<PromptCache>,
}

impl<'a> Generator<'a> {
    /// Reads all but the weights.
    pub(crate) fn open(options: &'a Options) -> Result<(Self, ModelFiles, Settings)> {
        options.check()?;
        let files = options.files()?;
        let settings = Settings::read(&files)?;
        let mut rules = Rules::read(&files)?;
        rules.repetition_penalty = options.repetition_penalty.or(rules.repetition_penalty);
        rules.stop_texts.extend_from_slice(&options.stops);
        let vocabulary = Vocabulary::load(&files)?;
        rules.stop_ids.extend(&vocabulary.stop_ids);
        let rng = options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok((
            Self { options, vocabulary, rules, rng, is_chat: false, prompt_cache: None },
            files,
            settings,
        ))
    }

    /// From now on, each completion is a reply, and ends with its turn.
    pub(crate) fn start_conversation(&mut self, files: &ModelFiles) -> Result<Conversation> {
        let conversation =
            Conversation::new(Template::read(files)?, self.options.system.as_deref())?;
        self.rules.stop_ids.extend(conversation.end_of_turn(&self.vocabulary)?);
        self.is_chat = true;
        Ok(conversation)
    }

    pub(crate) fn load(&mut self, files: ModelFiles, settings: Settings) -> Result<Decoder> {
        if let Some(path) = &self.options.prompt_cache {
            self.prompt_cache = Some(PromptCache::open(path, self.options, &files)?);
        }
        let model = Decoder::load(settings, files.weights()?, self.options.quantization)?;
        files.check_unmodified()?;
        if !self.rules.not_applied.is_empty() {
            let settings = self.rules.not_applied.join(", ");
            note(format_args!("not applying the model's {settings}: only flags turn sampling on"));
        }
        Ok(model)
    }

    /// A session that holds the prompt cache's tokens, if there are any.
    pub(crate) fn start_session<'m>(&mut self, model: &'m Decoder) -> Result<Session<'m>> {
        let mut session = Session::new(model, self.options.storage())?;
        if let Some(cache) = &mut self.prompt_cache {
            cache.restore(&mut session)?;
        }
        Ok(session)
    }

    /// The most new tokens after so many.
    pub(crate) fn max_tokens(&self, given: usize) -> Result<usize> {
        let usual = if self.is_chat { CHAT_MAX_TOKENS } else { PLAIN_MAX_TOKENS };
        match self.options.max_tokens {
            Some(max_tokens) => Ok(max_tokens),
            None => Ok(self.rules.max_tokens(given)?.unwrap_or(usual).min(usual)),
        }
    }

    /// Completes a prompt, and prints the text as it comes or the report at the end.
    pub(crate) fn complete(
        &mut self,
        session: &mut Session<'_>,
        prompt_ids: Vec<u32>,
    ) -> Result<Report> {
        let options = self.options;
        let given = prompt_ids.len();
        let max_tokens = self.max_tokens(given)?;
        // A reply is a text of its own, and not the rest of the prompt's.
        let before = if self.is_chat { &[][..] } else { &prompt_ids };
        let mut stream = TextStream::after(&self.vocabulary, before);
        let mut stops = Stops::new(&self.rules.stop_texts);
        let mut stdout = io::stdout().lock();
        let mut text = String::new();
        let mut show = |piece: String| {
            text.push_str(&piece);
            if options.json {
                Ok(())
            } else {
                write!(stdout, "{piece}").and_then(|()| stdout.flush())
            }
        };

        let completion = Completion {
            options,
            rules: &self.rules,
            rng: &mut self.rng,
            // Only a chat's first prompt is kept: the next chat would roll the rest back.
            prompt_cache: self.prompt_cache.take(),
            max_tokens,
            is_chat: self.is_chat,
        };
        let mut report = completion.run(session, prompt_ids, |id| {
            show(match self.vocabulary.special_token(id) {
                Some(spelling) => stops.push_hidden(spelling),
                None => stops.push(&stream.push(id)?),
            })?;
            Ok(stops.is_reached)
        })?;
        show(stops.push(&stream.finish()) + &stops.flush())?;
        report.text = text;
        if stops.is_reached {
            report.finish_reason = Finish::Stop;
        }
        let last_line = if options.json { serde_json::to_string(&report)? } else { String::new() };
        writeln!(stdout, "{last_line}")?;

        let new = report.ids.len();
        let limit = session.model.settings.max_positions;
        if report.finish_reason == Finish::Length && new < max_tokens {
            note(format_args!("stopped at the model's limit of {limit} positions"));
        } else if report.finish_reason == Finish::Length && self.is_chat {
            note(format_args!("the reply is cut at {new} tokens: --max-tokens allows more"));
        }
        note(format_args!("{report}"));
        Ok(report)
    }
}
