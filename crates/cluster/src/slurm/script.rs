//! The batch script. Everything that a user gave is quoted, except the set-up lines, which are code.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::Cluster;
use gantrain_host::error::bad_input;
use gantrain_host::size::MIB;

/// `module` is a function, which a job's shell may not have been given. All of /etc/profile would reset PATH.
const LOAD_MODULES: &str = r#"type module >/dev/null 2>&1 || for file in /etc/profile.d/*{modules,lmod}.sh; do [ ! -r "$file" ] || . "$file"; done"#;

/// One run of a submission.
pub struct JobCommand {
    pub config: PathBuf,
    pub run: PathBuf,
}

pub struct Script<'s> {
    pub cluster: &'s Cluster,
    pub name: &'s str,
    /// The script's own path. The logs go beside it.
    pub path: &'s Path,
    pub program: &'s Path,
    /// What comes between the program and the config.
    pub arguments: &'s [String],
    pub tasks: &'s [JobCommand],
    /// False for a job that only plans, which is neither requeued nor followed up.
    pub trains: bool,
}

impl Script<'_> {
    pub fn text(&self) -> Result<String> {
        let mut lines = vec!["#!/bin/bash".to_owned()];
        for (option, value) in self.options()? {
            lines.push(match value {
                Some(value) => format!("#SBATCH {option}={}", for_sbatch(&option, &value)?),
                None => format!("#SBATCH {option}"),
            });
        }
        lines.push(String::new());
        if self.trains {
            // A file that a set-up line sources would see the arguments as its own.
            lines.push(
                "# A follow-up job is told how many more may come, and which job it follows."
                    .to_owned(),
            );
            lines.push(format!(
                "follow_ups=${{1:-{}}} after_job=${{2:-}}; set --",
                self.cluster.follow_ups
            ));
        }

        if !self.cluster.setup.is_empty() {
            lines.extend([LOAD_MODULES, "set -e"].map(String::from));
            lines.extend(self.cluster.setup.iter().cloned());
        }
        let choose = |task: &JobCommand| {
            anyhow::Ok(format!(
                "config={} run={}",
                for_shell(text_of(&task.config)?),
                for_shell(text_of(&task.run)?)
            ))
        };
        if let [task] = self.tasks {
            lines.push(choose(task)?);
        } else {
            lines.push("case \"$SLURM_ARRAY_TASK_ID\" in".to_owned());
            for (index, task) in self.tasks.iter().enumerate() {
                lines.push(format!("{index}) {} ;;", choose(task)?));
            }
            lines.push("esac".to_owned());
        }
        let words =
            [text_of(self.program)?].into_iter().chain(self.arguments.iter().map(String::as_str));
        let mut command = format!(
            "exec {} --out \"$run\" \"$config\"",
            Vec::from_iter(words.map(for_shell)).join(" ")
        );
        if let Some((nodes, each)) = self.cluster.layout() {
            command += &format!(" --ranks {}", nodes * each);
        }
        if self.trains {
            command += &format!(
                r#" --job-script {} --follow-ups "$follow_ups" ${{after_job:+--after-job "$after_job"}}"#,
                for_shell(text_of(self.path)?)
            );
        }
        Ok(lines.join("\n") + "\n" + &command + "\n")
    }

    fn options(&self) -> Result<Vec<(String, Option<String>)>> {
        let cluster = self.cluster;
        let is_array = self.tasks.len() > 1;
        let name = self
            .name
            .replace(|letter: char| !letter.is_alphanumeric() && !"._-".contains(letter), "_");
        let folder = text_of(self.path.parent().unwrap_or(self.path))?.replace('%', "%%");
        let layout = cluster.layout().filter(|_| self.trains);
        let valued = [
            ("--job-name", Some(name)),
            ("--output", Some(format!("{folder}/{}.log", if is_array { "%A_%a" } else { "%j" }))),
            ("--open-mode", Some("append".to_owned())),
            ("--array", is_array.then(|| format!("0-{}", self.tasks.len() - 1))),
            ("--partition", cluster.partition.clone()),
            ("--account", cluster.account.clone()),
            ("--qos", cluster.qos.clone()),
            ("--constraint", cluster.constraint.clone()),
            ("--time", cluster.time.as_ref().map(ToString::to_string)),
            ("--mem", cluster.memory.map(|size| format!("{}M", size.0.div_ceil(MIB)))),
            ("--nodes", layout.map(|(nodes, _)| nodes.to_string())),
            ("--ntasks-per-node", layout.map(|(_, each)| each.to_string())),
            ("--cpus-per-task", cluster.cpus.map(|cpus| cpus.to_string())),
            (
                "--gres",
                cluster
                    .gpus
                    .as_ref()
                    .map(ToString::to_string)
                    .map(|gpus| if gpus == "gpu" { "1".to_owned() } else { gpus })
                    .map(|gpus| format!("gpu:{}", gpus.strip_prefix("gpu:").unwrap_or(&gpus)))
                    .filter(|gres| gres != "gpu:0"),
            ),
            ("--signal", self.trains.then(|| format!("B:USR1@{}", cluster.save_seconds))),
        ];
        let mut options = Vec::from_iter(
            valued
                .into_iter()
                .filter(|(_, value)| value.is_some())
                .map(|(option, value)| (option.to_owned(), value)),
        );
        options.extend(self.trains.then(|| ("--requeue".to_owned(), None)));
        for given in &cluster.options {
            let (option, value) = given
                .split_once('=')
                .map_or((given.as_str(), None), |(option, value)| (option, Some(value.to_owned())));
            if !option.starts_with("--")
                || !option.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-')
            {
                return Err(bad_input!(
                    "`cluster.options` cannot hold {given:?}; write each as \"--name\" or \"--name=value\""
                ));
            }
            options.push((option.to_owned(), value));
        }
        Ok(options)
    }
}

fn text_of(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        bad_input!("{} cannot go in a job script, as it is not UTF-8; rename it", path.display())
    })
}

fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-:@%,+".contains(letter))
}

fn for_shell(text: &str) -> String {
    if is_plain(text) { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// sbatch reads these lines itself. It knows quotes, but a backslash changes how it reads a log's name.
fn for_sbatch(option: &str, text: &str) -> Result<String> {
    match text.chars().find(|&letter| letter.is_control() || "\"\\".contains(letter)) {
        Some(letter) => Err(bad_input!(
            "{text:?} cannot be given to sbatch as {option}, because of its {letter:?}; choose another"
        )),
        None if is_plain(text) => Ok(text.to_owned()),
        None => Ok(format!("\"{text}\"")),
    }
}
