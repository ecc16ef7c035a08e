//! transformers' `tojson`, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::render::invalid;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
    sort_keys: bool,
}

pub(super) fn to_json(
    value: &Value,
    first: Option<Value>,
    second: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = option("indent")?.or(second).map(|indent| match indent.as_str() {
        Some(text) => Ok(text.to_owned()),
        None => i64::try_from(indent).map(|spaces| " ".repeat(spaces.max(0) as usize)),
    });
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("separators is not a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let [after_item, after_key] = separators;
    let style = Style {
        ensure_ascii: option("ensure_ascii")?.or(first).is_some_and(|flag| flag.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent: indent.transpose()?,
        after_item,
        after_key,
    };
    options.assert_all_used()?;
    style.json(value, 0)
}

impl Style {
    fn json(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => Ok(value.to_string()),
            ValueKind::String => self.quoted(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.json(&item, depth + 1));
                Ok(format!("[{}]", self.listed(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sort_keys {
                    keys.sort();
                }
                let items = keys.iter().map(|key| {
                    let name =
                        key.as_str().map_or_else(|| self.json(key, 0), |it| Ok(it.into()))?;
                    let item = self.json(&value.get_item(key)?, depth + 1)?;
                    Ok(self.quoted(&name)? + &self.after_key + &item)
                });
                Ok(format!("{{{}}}", self.listed(items.collect::<Result<_, Error>>()?, depth)))
            }
            other => Err(invalid(format_args!("tojson cannot write a value that is {other}"))),
        }
    }

    fn listed(&self, items: Vec<String>, depth: usize) -> String {
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [inner, outer] = [depth + 1, depth]
            .map(|depth| indent.map_or(String::new(), |it| format!("\n{}", it.repeat(depth))));
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.after_item)))
    }

    fn quoted(&self, text: &str) -> Result<String, Error> {
        let quoted = serde_json::to_string(text).map_err(invalid)?;
        let escaped = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7F) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        Ok(if self.ensure_ascii { quoted.encode_utf16().map(escaped).collect() } else { quoted })
    }
}
