//! What a branch records of its parent, in each of its checkpoints.

use std::fmt;
use std::path::Path;

use gantrain_data::Fingerprint;
use gantrain_host::files::resolved_path;
use gantrain_recipe::Experiment;
use serde::{Deserialize, Serialize};

use super::Branch;
use crate::checkpoint::choice::StepChoice;
use crate::checkpoint::identity::describe_data;
use crate::checkpoint::store::step_at;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Parent {
    /// The absolute path of the run, or of a checkpoint that was in none.
    pub run: String,
    pub step: u64,
    pub changes: Vec<Change>,
    pub reset_optimizer: bool,
    pub reset_schedule: bool,
}

/// A setting that differs between two experiments. The values are as TOML has them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub key: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Change {
    pub(super) fn of_data(experiments: [&Experiment; 2], data: [&Fingerprint; 2]) -> Self {
        let [from, to] = [0, 1].map(|side| {
            let path = experiments[side].setting("data.path")?;
            Some(format!("{path} ({})", describe_data(data[side])))
        });
        Self { key: "data.path".to_owned(), from, to }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [from, to] = [&self.from, &self.to].map(|own| own.as_deref().unwrap_or("not set"));
        write!(f, "{}: was {from}, is now {to}", self.key)
    }
}

impl Parent {
    pub(super) fn new(run: String, step: u64, branch: &Branch, changes: Vec<Change>) -> Self {
        let Branch { reset_optimizer, reset_schedule, .. } = *branch;
        Self { run, step, changes, reset_optimizer, reset_schedule }
    }

    pub(super) fn is_continuation(&self) -> bool {
        self.changes.is_empty() && !self.reset_optimizer && !self.reset_schedule
    }

    /// Whether `branch` asks for this parent. That may have trained on since, so only a step that is
    /// given by number counts. If it has moved or gone, so does only its folder's name.
    pub(super) fn answers(&self, branch: &Branch) -> bool {
        let source = resolved_path(&branch.source);
        let name = self.run.rsplit(['/', '\\']).next().map(Path::new);
        let is_named = |path: &Path| match Path::new(&self.run) {
            run if run.exists() => resolved_path(run) == path,
            _ => name.is_some_and(|name| path.ends_with(name)),
        };
        let step = match branch.step {
            Some(StepChoice::Number(step)) => Some(step),
            _ => step_at(&source),
        };
        let run = source.ancestors().nth(2).filter(|_| step_at(&source).is_some());
        (is_named(&source) || run.is_some_and(is_named))
            && step.is_none_or(|step| step == self.step)
            && (branch.reset_optimizer, branch.reset_schedule)
                == (self.reset_optimizer, self.reset_schedule)
    }

    /// A line for each way in which the branch does not just go on.
    pub fn differences(&self) -> Vec<String> {
        let resets = [(self.reset_optimizer, "optimizer"), (self.reset_schedule, "schedule")];
        let resets =
            resets.iter().filter(|own| own.0).map(|own| format!("the {} was reset", own.1));
        self.changes.iter().map(Change::to_string).chain(resets).collect()
    }
}

impl fmt::Display for Parent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.run, self.step)
    }
}
