//! A config being imported, with remarks on the keys that did not go into it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_config::Document;
use gantrain_host::error::{bad_input, closest};
use gantrain_recipe::{Experiment, Implied};
use gantrain_weights::InitialWeights;
use toml_edit::{Array, DocumentMut, Item, Table, Value};

use super::KeyUse;
use super::yaml::Keys;

const TABLES: [&str; 9] =
    ["data", "model", "loss", "augment", "optimizer", "schedule", "train", "sample", "fit"];

pub struct Draft {
    /// The config file's stem, unless the user names a file.
    pub name: String,
    document: DocumentMut,
    pub mapped: usize,
    pub remarks: Vec<Remark>,
    /// The warning to give unless the user names the weights that the source starts from.
    pub(super) awaits_weights: Option<String>,
    /// The keys that the user did not choose, and that the weights may therefore change.
    pub(super) guessed: Vec<&'static str>,
}

pub struct Remark {
    pub text: String,
    /// The experiment may differ from the source's.
    pub is_warning: bool,
}

impl Draft {
    pub(super) fn new(recipe: &str) -> Self {
        let mut document = DocumentMut::new();
        document["recipe"] = recipe.into();
        for name in TABLES {
            let mut table = Table::new();
            table.set_implicit(true);
            document[name] = table.into();
        }
        let mut draft = Self {
            name: recipe.to_owned(),
            document,
            mapped: 0,
            remarks: Vec::new(),
            awaits_weights: None,
            guessed: Vec::new(),
        };
        draft.set(
            "fit.remedies",
            Value::from_iter(["split", "recompute", "shard", "offload", "tile"]),
            "only those that keep the experiment the same",
        );
        draft
    }

    pub fn of_preset(name: &str, text: &str) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            document: text.parse()?,
            mapped: 0,
            remarks: Vec::new(),
            awaits_weights: None,
            guessed: Vec::new(),
        })
    }

    pub(super) fn table(&mut self, name: &str) -> &mut Item {
        self.document.entry(name).or_insert(Table::new().into())
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>, comment: &str) {
        let (table, leaf) = key.split_once('.').expect("every key is in a table");
        self.table(table)[leaf] = value.into().decorated(" ", format!(" # {comment}")).into();
    }

    /// `source` is one of our own names for the source's keys, so it is safe in a comment.
    pub(super) fn map(&mut self, key: &str, value: impl Into<Value>, source: &str) {
        self.mapped += 1;
        self.set(key, value, source);
    }

    /// Returns the keys that have a value. Reports those that have none, and those of `key_uses`
    /// that are absent.
    pub(super) fn with_values(
        &mut self,
        key_uses: &[(&str, KeyUse)],
        keys: Keys,
    ) -> Vec<(String, Value)> {
        let is_absent = |(name, key_use): &&(&str, KeyUse)| {
            matches!(key_use, KeyUse::ConfigKey(_)) && keys.iter().all(|(key, _)| key != name)
        };
        let absent = Vec::from_iter(key_uses.iter().filter(is_absent).map(|(name, _)| *name));
        if !absent.is_empty() {
            self.remark(format!(
                "these are not in the file, and take gantrain's defaults: {}",
                absent.join(", ")
            ));
        }
        for (key, _) in keys.iter().filter(|(_, value)| value.is_none()) {
            self.warn(format!("{key} has no value, and is left out"));
        }
        keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    pub(super) fn follow(&mut self, key_uses: &[(&str, KeyUse)], source: &str, value: Value) {
        match key_uses.iter().find(|(name, _)| *name == source) {
            Some((name, KeyUse::ConfigKey(key))) => self.map(key, value, name),
            Some((_, KeyUse::Unused(reason))) => {
                self.remark(format!("{source} is not needed: {reason}"))
            }
            None => self.unknown(source, key_uses.iter().map(|(name, _)| *name)),
        }
    }

    pub(super) fn unknown<'k>(&mut self, source: &str, known: impl IntoIterator<Item = &'k str>) {
        let guess = closest(source, known).map(|guess| format!("; did you mean {guess}?"));
        self.warn(format!(
            "{source} is not a setting of the reference code, and is left out{}",
            guess.unwrap_or_default()
        ));
    }

    pub(super) fn remark(&mut self, text: String) {
        self.remarks.push(Remark { text, is_warning: false });
    }

    pub(super) fn warn(&mut self, text: String) {
        self.remarks.push(Remark { text, is_warning: true });
    }

    /// A path with forward slashes, which every system takes.
    pub(super) fn portable_path(&mut self, path: &str) -> String {
        if gantrain_host::files::is_on_foreign_drive(Path::new(path)) {
            self.warn(format!(
                "{path} is on a Windows drive; pass --data with its place on this machine"
            ));
        }
        path.replace('\\', "/")
    }

    /// Writes in what the initial weights were trained with. A preset gives way to all of that, and
    /// a user's own settings to none.
    pub fn adopt(&mut self, experiment: &Experiment) -> Result<()> {
        for Implied { key, value, is_certain } in InitialWeights::implied(experiment)? {
            let may_change = self.mapped == 0 || !experiment.states(&key);
            if value.as_str() == Some(Implied::UNKNOWN) {
                self.warn(format!(
                    "the weights were trained with a `{key}` that gantrain does not have"
                ));
            } else if may_change || self.guessed.contains(&key.as_str()) {
                self.set(&key, value.to_string().parse::<Value>()?, "as in the weights");
                let stated = experiment.setting(&key).filter(|_| !may_change);
                let stated = stated.map_or(String::new(), |own| format!(", and not {own}"));
                let text = format!("{key} = {value}, as in the weights{stated}");
                self.remarks.push(Remark { text, is_warning: !may_change });
            } else if is_certain {
                self.warn(format!(
                    "the weights were trained with `{key} = {value}`, and these settings differ"
                ));
            }
        }
        Ok(())
    }

    pub fn start_from(&mut self, weights: &[PathBuf]) -> Result<()> {
        let paths = weights
            .iter()
            .map(|path| text_of(&std::path::absolute(path)?))
            .collect::<Result<Array>>()?;
        match self.awaits_weights.take() {
            _ if !paths.is_empty() => self.set("train.initial_weights", paths, "--weights"),
            warning => warning.into_iter().for_each(|text| self.warn(text)),
        }
        Ok(())
    }

    /// Makes `data.path` absolute: the source's paths start from the working folder, and a config's
    /// from its own.
    pub fn anchor_data(&mut self) -> Result<()> {
        let path = self
            .table("data")
            .get("path")
            .and_then(Item::as_str)
            .filter(|path| !path.starts_with('~'))
            .map(std::path::absolute);
        if let Some(path) = path {
            self.set("data.path", text_of(&path?)?, "or pass --data");
        }
        Ok(())
    }

    /// The config's text, and the experiment that it describes when stored at `path`.
    pub fn finish(&self, path: &Path) -> Result<(String, Experiment)> {
        let comments = self
            .remarks
            .iter()
            .map(|remark| format!("# {}\n", remark.text.replace(char::is_control, " ")));
        let heading = if self.mapped > 0 {
            "# Written by `gantrain import`. The comment after a value names where it came from.\n"
        } else {
            ""
        };
        let text = format!("{heading}{}{}", String::from_iter(comments), self.document);
        let experiment = Document::parse(path, &text, &[])
            .and_then(|document| Experiment::read(crate::registry(), document))
            .context("nothing was written, since the config would not be valid")?;
        Ok((text, experiment))
    }
}

fn text_of(path: &Path) -> Result<String> {
    path.to_str().map(str::to_owned).ok_or_else(|| {
        bad_input!(
            "a config cannot hold the path {}, which is not UTF-8; rename it",
            path.display()
        )
    })
}
