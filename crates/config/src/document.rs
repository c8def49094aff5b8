//! A config file with its overrides, read one section at a time. Errors point at the line.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::files::{check_toml_size, decode_text, read_at_most};
use gantrain_host::size::{MIB, Size};
use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::Override;
use super::wording::{describe_mismatch, describe_unknown};

const LARGEST_FILE: u64 = MIB;

/// A config file with its `--set` overrides. A key that nothing reads is refused as unknown.
pub struct Document {
    path: PathBuf,
    text: String,
    table: Table,
    /// The flag that set each overridden key.
    flags: BTreeMap<String, String>,
    known_keys: BTreeSet<String>,
    resolved: Table,
}

impl Document {
    #[doc(hidden)]
    pub fn open(path: &Path, overrides: &[Override]) -> Result<Self> {
        let name = path.display();
        let bytes = read_at_most(path, LARGEST_FILE).map_err(|error| match error.kind() {
            ErrorKind::FileTooLarge => {
                bad_input!("{name} is over {}, so it is not a config file", Size(LARGEST_FILE))
            }
            _ => bad_input!("cannot read the config {name}: {error}. `gantrain init quickstart` writes one to start from"),
        })?;
        let text = decode_text(bytes)
            .ok_or_else(|| bad_input!("{} is not UTF-8 text; save it as UTF-8", path.display()))?;
        Self::parse(path, &text, overrides)
    }

    #[doc(hidden)]
    pub fn parse(path: &Path, text: &str, overrides: &[Override]) -> Result<Self> {
        check_toml_size(path, text)?;
        let mut document = Self {
            path: path.to_owned(),
            text: text.to_owned(),
            table: Table::new(),
            flags: BTreeMap::new(),
            known_keys: BTreeSet::new(),
            resolved: Table::new(),
        };
        document.table = document.text.parse().map_err(|error: toml::de::Error| {
            let start = error.span().map(|span| span.start);
            let before = start.and_then(|start| text.get(..start)).unwrap_or_default();
            let line = text[before.rfind('\n').map_or(0, |end| end + 1)..].lines().next();
            let is_odd_space = |letter: char| letter.is_whitespace() && !letter.is_ascii();
            let hint = match line.is_some_and(|line| line.contains(is_odd_space)) {
                true => ". The line has a non-breaking space; type a plain one in its place",
                false => "",
            };
            document.error_at(start, format!("not valid TOML: {}{hint}", error.message()))
        })?;
        for change in overrides {
            change.apply(&mut document.table)?;
            document.flags.insert(change.key.clone(), change.flag.clone());
        }
        Ok(document)
    }

    /// Reads the fields of `T` from the table `name`, or from the top level if that is empty. Keys
    /// that the config leaves out come from `defaults`. Several types may share a table.
    pub fn section<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        defaults: T,
    ) -> Result<T> {
        self.read(name, defaults, None)
    }

    /// Reads one key, such as `"train.batch_size"`, or gives `default` if the config does not set it.
    pub fn get<T: Serialize + DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        let (section, leaf) = key.split_once('.').unwrap_or(("", key));
        let defaults = BTreeMap::from([(leaf.to_owned(), default)]);
        match self.read(section, defaults, Some(leaf))?.remove(leaf) {
            Some(value) => Ok(value),
            // TOML cannot hold an option that is not set.
            None => Ok(serde_json::from_value(serde_json::Value::Null)?),
        }
    }

    fn read<T: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        defaults: T,
        only: Option<&str>,
    ) -> Result<T> {
        let given = match self.table.get(name) {
            _ if name.is_empty() => self.table.clone(),
            None => Table::new(),
            Some(Value::Table(table)) => table.clone(),
            Some(_) => return Err(self.invalid(name, format!("must be a table, headed [{name}]"))),
        };
        // JSON keeps the keys whose default is `None`, which TOML cannot.
        let fields = serde_json::to_value(&defaults)?;
        let fields = fields.as_object().into_iter().flat_map(|fields| fields.keys());
        self.known_keys.extend(fields.map(|field| join(name, field)));

        let mut merged = Table::try_from(defaults)?;
        for (key, value) in given.into_iter().filter(|(key, _)| only.is_none_or(|only| only == key))
        {
            // People write a count of steps as 1e5. A key without a default may be a count too.
            let whole = value.as_float().filter(|number| {
                number.fract() == 0.0
                    && number.abs() < 1e15
                    && merged.get(&key).is_none_or(Value::is_integer)
            });
            merged.insert(key, whole.map_or(value, |number| Value::Integer(number as i64)));
        }
        let section: T =
            serde_path_to_error::deserialize(Value::Table(merged)).map_err(|error| {
                self.invalid(
                    &join(name, &error.path().to_string()),
                    describe_mismatch(error.inner().message()),
                )
            })?;
        for (key, value) in Table::try_from(&section)? {
            self.record(name, &key, value);
        }
        Ok(section)
    }

    /// Whether `data.path` is synthetic, in which case image quality does not matter.
    #[doc(hidden)]
    pub fn has_synthetic_data(&self) -> bool {
        self.table.get("data").and_then(|data| data.get("path")?.as_str())
            == Some(super::DataPath::SYNTHETIC)
    }

    /// Sets what the resolved config says for a key.
    fn record(&mut self, section: &str, key: &str, value: Value) {
        if section.is_empty() {
            self.resolved.insert(key.to_owned(), value);
        } else if let Value::Table(table) =
            self.resolved.entry(section).or_insert(Table::new().into())
        {
            table.insert(key.to_owned(), value);
        }
    }

    #[doc(hidden)]
    pub fn reject_unknown_keys(&self) -> Result<()> {
        let given = self.table.iter().flat_map(|(name, value)| match value {
            Value::Table(table) if self.resolved.get(name).is_some_and(Value::is_table) => {
                table.keys().map(|key| join(name, key)).collect()
            }
            _ => vec![name.clone()],
        });
        let unknown = given.filter(|key| !self.known_keys.contains(key));
        let spans = LazyCell::new(|| self.spans());
        match unknown.min_by_key(|key| offset_of(spans.as_ref()?, key)) {
            Some(key) => Err(self.invalid(&key, describe_unknown(&key, &self.known_keys))),
            None => Ok(()),
        }
    }

    /// Fails with "`key` must be `requirement`" unless `holds`.
    pub fn require(&self, key: &str, holds: bool, requirement: impl Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.invalid(key, format!("must be {requirement}"))) }
    }

    /// An error that starts with the key and shows where it was set.
    #[doc(hidden)]
    pub fn invalid(&self, key: &str, problem: impl Display) -> anyhow::Error {
        match self.flag_for(key) {
            Some(flag) => bad_input!("{flag}: `{key}` {problem}"),
            None => self.error_at(
                self.spans().and_then(|spans| offset_of(&spans, key)),
                format!("`{key}` {problem}"),
            ),
        }
    }

    /// Makes a path given under this key absolute. A relative one starts from the config's folder,
    /// or from the working folder if a flag gave it.
    #[doc(hidden)]
    pub fn locate(&self, key: &str, path: &Path) -> Result<PathBuf> {
        let folder =
            self.path.parent().filter(|_| self.flag_for(key).is_none()).unwrap_or(Path::new(""));
        let path = super::expand_home(folder, path);
        gantrain_host::files::real_path(&path)
            .or_else(|_| std::path::absolute(&path))
            .map_err(|error| self.invalid(key, format!("is not a path: {error}")))
    }

    /// [`Self::locate`], which also stores the result in the resolved config.
    #[doc(hidden)]
    pub fn resolve_path(&mut self, key: &str, path: &Path) -> Result<PathBuf> {
        let path = self.locate(key, path)?;
        let (section, leaf) = key.split_once('.').unwrap_or(("", key));
        self.record(section, leaf, path.to_string_lossy().as_ref().into());
        Ok(path)
    }

    /// [`Self::resolve_path`] for a list.
    #[doc(hidden)]
    pub fn resolve_paths(&mut self, key: &str, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let paths = paths.iter().map(|path| self.locate(key, path)).collect::<Result<Vec<_>>>()?;
        let (section, leaf) = key.split_once('.').unwrap_or(("", key));
        self.record(
            section,
            leaf,
            Vec::from_iter(paths.iter().map(|path| path.to_string_lossy().into_owned())).into(),
        );
        Ok(paths)
    }

    /// The keys that were given, and every key that was read, defaults included.
    #[doc(hidden)]
    pub fn into_tables(self) -> (Table, Table) {
        (self.table, self.resolved)
    }

    fn flag_for(&self, key: &str) -> Option<&str> {
        let within = |inner: &str, outer: &str| {
            inner
                .strip_prefix(outer)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        self.flags
            .iter()
            .find(|(set, _)| within(key, set) || within(set, key))
            .map(|(_, flag)| flag.as_str())
    }

    fn spans(&self) -> Option<toml_edit::Document<&str>> {
        toml_edit::Document::parse(self.text.as_str()).ok()
    }

    fn error_at(&self, offset: Option<usize>, message: String) -> anyhow::Error {
        let path = self.path.display();
        let Some(before) = offset.and_then(|offset| self.text.get(..offset)) else {
            return bad_input!("{path}: {message}");
        };
        let number = before.matches('\n').count() + 1;
        let line: String =
            self.text.lines().nth(number - 1).unwrap_or_default().chars().take(120).collect();
        bad_input!("{path}:{number}: {message}\n{number:>5} | {line}")
    }
}

fn offset_of(spans: &toml_edit::Document<&str>, key: &str) -> Option<usize> {
    let mut item = spans.as_item();
    let mut offset = None;
    for part in key.split('[').next()?.split('.') {
        let Some(table) = item.as_table_like() else { break };
        let (key, inner) = table.get_key_value(part)?;
        (item, offset) = (inner, key.span().map(|span| span.start));
    }
    offset
}

fn join(section: &str, key: &str) -> String {
    if section.is_empty() { key.to_owned() } else { format!("{section}.{key}") }
}
