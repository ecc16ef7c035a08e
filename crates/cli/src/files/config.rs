//! Settings from JSON or from a GGUF header, in which a null counts as absent and unknown keys are ignored.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Larger than any real size, and small enough that products of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 28;

#[derive(Default)]
pub(crate) struct Config {
    name: String,
    value: Value,
}

impl Config {
    pub(super) fn new(name: String, value: Value) -> Self {
        Self { name, value }
    }

    pub(super) fn parse(name: &str, text: &str) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            value: serde_json::from_str(text)
                .with_context(|| format!("{name} is not valid JSON"))?,
        })
    }

    pub(crate) fn whole<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.value).with_context(|| format!("{} is not as expected", self.name))
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.value.get(key).filter(|value| !value.is_null());
        let read = value.map(T::deserialize).transpose();
        read.with_context(|| format!("{key} in {} is not as expected", self.name))
    }

    /// For a setting whose default holds only while it is absent, and that a null turns off.
    pub(crate) fn get_or<T: DeserializeOwned>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<Option<T>> {
        if self.value.get(key).is_some() { self.get(key) } else { Ok(default) }
    }

    /// These settings, with those of `changes` added or in their place.
    pub(crate) fn updated_by(mut self, changes: Self) -> Self {
        match (&mut self.value, changes) {
            (_, Self { value: Value::Null, .. }) => {}
            (Value::Object(own), Self { value: Value::Object(new), .. }) => own.extend(new),
            (_, changes) => return changes,
        }
        self
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("{} has no {key}", self.name))
    }

    pub(crate) fn section(&self, key: &str) -> Option<Self> {
        let value = self.value.get(key).filter(|value| !value.is_null())?;
        Some(Self { name: format!("{key} in {}", self.name), value: value.clone() })
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.value.as_object().into_iter().flat_map(|map| map.keys().map(String::as_str))
    }

    pub(crate) fn has_keys_under(&self, prefix: &str) -> bool {
        self.keys().any(|key| key.starts_with(prefix))
    }

    /// A positive size, which is required unless there is a default.
    pub(crate) fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.get(key)?.or(default).map_or_else(|| self.require(key), Ok)?;
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            "{key} in {} is {size}, but 1 to {MAX_SIZE} is expected",
            self.name
        );
        Ok(size)
    }

    /// Refuses a setting that would change the result, unless it is absent or one of `implemented`.
    pub(crate) fn only(&self, key: &str, implemented: &[Value]) -> Result<()> {
        let is_same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.section(key) {
            Some(Self { name, value })
                if !implemented.iter().any(|known| is_same(known, &value)) =>
            {
                let known: Vec<_> = implemented.iter().map(Value::to_string).collect();
                let known = if known.is_empty() {
                    String::new()
                } else {
                    format!(" (only {} is)", known.join(" or "))
                };
                bail!("{name} is {value}, which is not implemented{known}")
            }
            _ => Ok(()),
        }
    }
}
