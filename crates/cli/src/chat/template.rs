//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Deserialize;

use crate::files::{Config, ModelFiles};

/// Real templates have some tens of thousands of bytes.
const MAX_BYTES: usize = 1 << 20;
/// A step is an instruction, or about 64 bytes of data. A long conversation takes a tenth of these.
const MAX_STEPS: u64 = 10_000_000;
/// The special tokens that a template can name: in transformers, and in GGUF.
const TOKENS: [(&str, &str); 4] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
];

pub(crate) struct Template {
    pub(super) source: String,
    tokens: BTreeMap<&'static str, String>,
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

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token")]
enum Token {
    Text(String),
    Described { content: String },
}

impl Template {
    /// `None` if the model has no template.
    pub(crate) fn read(files: &ModelFiles) -> Result<Option<Self>> {
        match files.gguf_metadata() {
            Some(metadata) => Self::of_gguf(metadata),
            None => Self::of_transformers(files),
        }
    }

    fn of_gguf(metadata: &Config) -> Result<Option<Self>> {
        let Some(source) = metadata.get("tokenizer.chat_template")? else { return Ok(None) };
        let texts: Vec<String> = metadata.require("tokenizer.ggml.tokens")?;
        let mut tokens = BTreeMap::new();
        for (name, short) in TOKENS {
            let id: Option<usize> = metadata.get(&format!("tokenizer.ggml.{short}_token_id"))?;
            tokens.extend(id.and_then(|id| texts.get(id)).map(|text| (name, text.clone())));
        }
        Self::new(source, tokens).map(Some)
    }

    fn of_transformers(files: &ModelFiles) -> Result<Option<Self>> {
        let config = files.nearby_config("tokenizer_config.json")?.unwrap_or_default();
        let source = match files.nearby_text("chat_template.jinja")? {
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
        let mut tokens = BTreeMap::new();
        for (name, _) in TOKENS.into_iter().filter(|(name, _)| source.contains(name)) {
            let token = match config.get(name)? {
                None => {
                    files.nearby_config("special_tokens_map.json")?.unwrap_or_default().get(name)?
                }
                listed => listed,
            };
            if let Some(Token::Text(text) | Token::Described { content: text }) = token {
                tokens.insert(name, text);
            }
        }
        Self::new(source, tokens).map(Some)
    }

    fn new(mut source: String, tokens: BTreeMap<&'static str, String>) -> Result<Self> {
        let bytes = source.len();
        ensure!(
            bytes <= MAX_BYTES,
            "the chat template has {bytes} bytes, but the limit is {MAX_BYTES}"
        );
        // Jinja2 takes any line ending for a newline.
        source = source.replace("\r\n", "\n");
        // These tags mark the assistant's words for training, and change no text.
        for opening in ["{% ", "{%- "] {
            source = source.replace(&format!("{opening}generation "), &format!("{opening}with "));
            source =
                source.replace(&format!("{opening}endgeneration "), &format!("{opening}endwith "));
        }
        Ok(Self { source, tokens })
    }

    /// The text of some `(role, content)` messages, and then the start of a reply if one `is_due`.
    /// A content is data, and is never evaluated.
    pub(super) fn render(&self, messages: &[(&str, String)], is_due: bool) -> Result<String> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(MAX_STEPS));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (&name, text) in &self.tokens {
            environment.add_global(name, text);
        }
        let messages =
            messages.iter().map(|(role, content)| context! { role => *role, content => content });
        let variables = context! {
            messages => Value::from_iter(messages),
            add_generation_prompt => is_due,
            tools => (),
            documents => (),
        };
        environment.render_named_str("the template", &self.source, variables).map_err(|error| {
            if error.kind() == ErrorKind::OutOfFuel {
                anyhow!("the model's chat template does not end within {MAX_STEPS} steps")
            } else {
                anyhow!("the model's chat template fails: {error}")
            }
        })
    }
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// MiniJinja's filter, without its escapes for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(Error::new(ErrorKind::InvalidOperation, "ensure_ascii is not implemented"));
    }
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    let unescaped = |part: &str| {
        let escape = |mark: char| format!(r"\u{:04x}", u32::from(mark));
        "<>&'"
            .chars()
            .fold(part.to_owned(), |part, mark| part.replace(&escape(mark), &mark.to_string()))
    };
    Ok(Vec::from_iter(json.split(r"\\").map(unescaped)).join(r"\\"))
}
