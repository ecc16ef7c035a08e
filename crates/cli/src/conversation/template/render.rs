//! MiniJinja, set up to give the text that transformers gets from Jinja2.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::{Deserialize, Serialize};

use super::json::to_json;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) source: String,
    /// The special tokens, by their names.
    pub(super) tokens: BTreeMap<String, String>,
    /// Each one's role and content.
    pub(super) messages: Vec<(String, String)>,
    /// Whether to end with the start of a reply.
    pub(super) is_due: bool,
}

impl Request {
    /// It has no limits of its own, so it runs only in the [sandbox](super::sandbox).
    pub(super) fn render(self) -> Result<String, Error> {
        let mut environment = environment()?;
        for (name, text) in self.tokens {
            environment.add_global(name, text);
        }
        let messages = self.messages.into_iter().map(|(role, content)| context! { role, content });
        let variables = context! {
            messages => Value::from_iter(messages),
            add_generation_prompt => self.is_due,
            tools => (),
            documents => (),
        };
        environment.render_named_str("the template", &in_minijinjas_syntax(&self.source), variables)
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // In Python, none is not iterable, and whatever has a length and indices is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined) || value.len().is_some()
    });
    environment.add_filter("tojson", to_json);
    environment
        .add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
    });
    Ok(environment)
}

fn in_minijinjas_syntax(source: &str) -> String {
    // Jinja2 takes any line ending for a newline.
    let mut source = source.replace("\r\n", "\n");
    // These tags mark the assistant's words for training, and change no text.
    for opening in ["{% ", "{%- "] {
        source = source.replace(&format!("{opening}generation "), &format!("{opening}with "));
        source = source.replace(&format!("{opening}endgeneration "), &format!("{opening}endwith "));
    }
    source
}

pub(super) fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
