//! Config keys set on the command line.

use std::str::FromStr;

use anyhow::Result;
use gantrain_host::error::bad_input;
use toml::{Table, Value};

const DEEPEST_KEY: usize = 8;

#[derive(Clone, Debug)]
pub struct Override {
    pub key: String,
    pub(super) value: Value,
    /// The flag as the user typed it, for errors.
    pub(super) flag: String,
}

impl FromStr for Override {
    type Err = String;

    /// `KEY=VALUE`. A value that is not TOML is text, so that it needs no second layer of quotes.
    fn from_str(text: &str) -> Result<Self, String> {
        let well_formed = |(key, _): &(&str, &str)| {
            key.split('.').count() <= DEEPEST_KEY
                && !key.split('.').any(|part| part.trim().is_empty())
        };
        let Some((key, value)) = text.split_once('=').filter(well_formed) else {
            return Err("write KEY=VALUE, such as train.batch_size=8".to_owned());
        };
        let value = match value.trim().parse() {
            Ok(Value::Datetime(_)) | Err(_) => Value::String(value.trim().to_owned()),
            Ok(value) => value,
        };
        Ok(Self { key: key.trim().to_owned(), value, flag: format!("--set {text}") })
    }
}

impl Override {
    /// The override for a flag such as `--data`, which sets one key to a string.
    pub fn from_flag(flag: &str, key: &str, text: &str) -> Self {
        Self::from_value(format!("{flag} {text}"), key, text.into())
    }

    pub fn from_value(flag: String, key: &str, value: Value) -> Self {
        Self { key: key.to_owned(), value, flag }
    }

    pub(super) fn apply(&self, mut table: &mut Table) -> Result<()> {
        let mut parts: Vec<_> = self.key.split('.').collect();
        let leaf = parts.pop().unwrap_or_default();
        for part in parts {
            table = (table.entry(part).or_insert(Table::new().into()).as_table_mut()).ok_or_else(
                || {
                    bad_input!(
                        "{}: `{part}` is a single value in the config, so set it as a whole",
                        self.flag
                    )
                },
            )?;
        }
        table.insert(leaf.to_owned(), self.value.clone());
        Ok(())
    }
}
