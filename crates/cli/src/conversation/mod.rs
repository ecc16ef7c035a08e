//! The tokens of a conversation, in which only the template can spell a special token.
//!
//! Where a message spells one, its first character gives way to a private one that nothing else
//! uses. The tokenizer finds the template's special tokens, and the characters are then put back.

mod template;

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use template::sandbox::OverLimit;
pub(crate) use template::{Template, sandbox};

use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
}

pub(crate) struct Conversation {
    template: Template,
    messages: Vec<(Role, String)>,
}

impl Conversation {
    pub(crate) fn new(template: Option<Template>, system: Option<&str>) -> Result<Self> {
        let template = template.context(
            "the model has no chat template in chat_template.jinja, tokenizer_config.json or its GGUF file",
        )?;
        let messages = Vec::from_iter(system.map(|text| (Role::System, text.to_owned())));
        Ok(Self { template, messages })
    }

    pub(crate) fn push(&mut self, role: Role, text: String) {
        self.messages.push((role, text));
    }

    pub(crate) fn pop(&mut self) {
        self.messages.pop();
    }

    /// The user's turns that have had their reply.
    pub(crate) fn earlier_turns(&self) -> usize {
        self.messages.iter().filter(|(role, _)| *role == Role::Assistant).count()
    }

    /// A copy without so many turns and their replies. The system message stays.
    pub(crate) fn without_oldest(&self, turns: usize) -> Self {
        let first = usize::from(self.messages[0].0 == Role::System);
        let messages = [&self.messages[..first], &self.messages[first + 2 * turns..]].concat();
        Self { template: self.template.clone(), messages }
    }

    pub(crate) fn text_bytes(&self) -> usize {
        self.messages.iter().map(|(_, text)| text.len()).sum()
    }

    /// The tokens that ask for the next reply.
    pub(crate) fn prompt_ids(&self, vocabulary: &Vocabulary) -> Result<Vec<u32>> {
        let source = &self.template.source;
        let added = vocabulary.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let special =
            Spellings::new(added.values().filter(|token| token.special).map(|t| &*t.content));
        // Some templates mark turns with tokens that are not called special. The model may write those.
        let is_mark = |text: &str| !text.trim().is_empty() && source.contains(text);
        let marks = added.values().filter(|token| token.special || is_mark(&token.content));
        let marks = Spellings::new(marks.map(|token| &*token.content));

        let texts = self.messages.iter().map(|(_, text)| text).chain([source]);
        let stand_ins = stand_ins(&marks.first_characters, texts)?;
        let messages = self.messages.iter().map(|(role, text)| match role {
            Role::System => ("system".into(), marks.broken(text, &stand_ins)),
            Role::User => ("user".into(), marks.broken(text, &stand_ins)),
            Role::Assistant => ("assistant".into(), special.broken(text, &stand_ins)),
        });
        let text = self.template.render(messages.collect(), true)?;
        let originals = stand_ins.iter().map(|(&original, &stand_in)| (stand_in, original));
        vocabulary.encode_chat(&text, &originals.collect())
    }

    /// The special token that the template puts after a reply. Many models list only the end of a
    /// whole text as their end token.
    pub(crate) fn end_of_turn(&self, vocabulary: &Vocabulary) -> Result<Option<u32>> {
        const REPLY: &str = "Any reply.";
        let messages = [("user", "Any question?"), ("assistant", REPLY)];
        let messages = messages.map(|(role, text)| (role.into(), text.into()));
        let text = match self.template.render(messages.into(), false) {
            Err(error) if error.is::<OverLimit>() => return Err(error),
            // The template may refuse this conversation, and yet take the user's.
            text => text.unwrap_or_default(),
        };
        let after = text.rsplit_once(REPLY).map_or("", |(_, after)| after.trim_start());
        let added = vocabulary.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let found =
            added.iter().filter(|(_, token)| token.special && after.starts_with(&token.content));
        Ok(found.max_by_key(|(_, token)| token.content.len()).map(|(&id, _)| id))
    }
}

/// The texts of some tokens.
struct Spellings<'a> {
    texts: HashSet<&'a str>,
    lengths: BTreeSet<usize>,
    first_characters: BTreeSet<char>,
}

impl<'a> Spellings<'a> {
    fn new(texts: impl Iterator<Item = &'a str>) -> Self {
        let texts: HashSet<_> = texts.filter(|text| !text.is_empty()).collect();
        let lengths = texts.iter().map(|text| text.len()).collect();
        let first_characters = texts.iter().filter_map(|text| text.chars().next()).collect();
        Self { texts, lengths, first_characters }
    }

    /// `text`, with a stand-in for the first character of each token that it spells.
    fn broken(&self, text: &str, stand_ins: &HashMap<char, char>) -> String {
        let starts_token = |rest: &str| {
            self.lengths
                .iter()
                .filter_map(|&len| rest.get(..len))
                .any(|start| self.texts.contains(start))
        };
        let replace = |(at, character)| match stand_ins.get(&character) {
            Some(&stand_in) if starts_token(&text[at..]) => stand_in,
            _ => character,
        };
        text.char_indices().map(replace).collect()
    }
}

/// For each of `characters`, one from Unicode's private planes that none of the `texts` has.
fn stand_ins<'a>(
    characters: &BTreeSet<char>,
    texts: impl Iterator<Item = &'a String>,
) -> Result<HashMap<char, char>> {
    let private = '\u{F0000}'..=char::MAX;
    let used: HashSet<_> = texts
        .flat_map(|text| text.chars())
        .filter(|character| private.contains(character))
        .collect();
    let mut unused = private.filter(|character| !used.contains(character));
    let each = characters.iter().map(|&character| Some((character, unused.next()?)));
    each.collect::<Option<_>>().context("the text uses every one of Unicode's private characters")
}
