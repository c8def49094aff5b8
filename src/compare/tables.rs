//! A comparison as rows: for people, for spreadsheets, and for programs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use gantrain_host::files::resolved_path;
use gantrain_host::size::{Size, duration};
use serde_json::{Value, json};

use super::{Comparison, Run};

const FORMAT: u32 = 1;
const ABSENT: &str = "-";

impl Comparison {
    /// The headings, and a row for each run.
    pub fn table(&self) -> Vec<Vec<String>> {
        let mut columns: Vec<Vec<String>> = Vec::new();
        let mut add = |heading: &str, cell: &dyn Fn(&Run) -> Option<String>| {
            let cells = Vec::from_iter(self.runs.iter().map(cell));
            if cells.iter().any(Option::is_some) {
                let cells = cells.into_iter().map(|cell| cell.unwrap_or(ABSENT.to_owned()));
                columns.push([heading.to_owned()].into_iter().chain(cells).collect());
            }
        };
        add("run", &|run| Some(run.name()));
        add("state", &|run| Some(run.status.state.to_owned()));
        add("step", &|run| Some(run.step().to_string()));
        add("from", &|run| {
            let parent = run.status.parent.as_ref()?;
            let path = Path::new(&parent.run);
            let near = path.strip_prefix(resolved_path(".".as_ref())).ok();
            Some(format!("{}@{}", near.unwrap_or(path).display(), parent.step))
        });
        add("reset", &Run::resets);
        for key in &self.keys {
            add(key, &|run| run.settings.get(key).map(setting));
        }
        for column in &self.columns {
            let (heading, metric) = (self.heading(column), column.0);
            let at = |(step, score)| format!("{} @{step}", metric.show(score));
            add(&heading, &|run| {
                let [own @ (step, score), _] = run.scores(column)?;
                Some(if step == run.step() { metric.show(score) } else { at(own) })
            });
            add(&format!("best {heading}"), &|run| {
                run.series_for(column).filter(|own| own.by_step.len() > 1)?;
                run.scores(column).map(|[_, best]| at(best))
            });
        }
        // Losses say less than scores, and are there for want of them.
        for name in self.loss_names().into_iter().filter(|_| self.columns.is_empty()) {
            add(name, &|run| run.history.last_losses.get(name).map(|loss| format!("{loss:.4}")));
        }
        add("time", &|run| Some(duration(run.history.seconds)));
        add("img/s", &|run| run.history.images_per_second().map(|rate| format!("{rate:.1}")));
        add("memory", &|run| run.history.peak_bytes().map(|bytes| Size(bytes).to_string()));
        add("exact", &|run| Some(if run.status.exact { "yes" } else { "NO" }.to_owned()));
        (0..=self.runs.len())
            .map(|row| columns.iter().map(|own| own[row].clone()).collect())
            .collect()
    }

    pub(super) fn loss_names(&self) -> BTreeSet<&String> {
        self.runs.iter().flat_map(|run| run.history.losses.keys()).collect()
    }

    pub fn json_lines(&self) -> Vec<String> {
        let line = |run: &Run| {
            let settings = self.keys.iter().map(|key| (key, run.settings.get(key)));
            let scores = self.columns.iter().filter_map(|column @ (metric, method)| {
                let [(step, score), (best_step, best_score)] = run.scores(column)?;
                Some(json!({
                    "metric": metric, "method": method, "step": step, "score": score,
                    "best_step": best_step, "best_score": best_score,
                }))
            });
            let Run { status, history, .. } = run;
            json!({
                "format": FORMAT, "run": status.run, "state": status.state, "step": run.step(),
                "parent": status.parent, "settings": BTreeMap::from_iter(settings),
                "scores": Vec::from_iter(scores), "loss": history.last_losses,
                "seconds": history.seconds, "images_per_second": history.images_per_second(),
                "peak_bytes": history.peak_bytes(), "exact": status.exact, "deviations": status.deviations,
            })
        };
        self.runs.iter().map(|run| line(run).to_string()).collect()
    }

    pub fn csv(&self) -> Result<String> {
        let fields = |run: &Run| {
            let Run { status, history, .. } = run;
            let mut fields: Vec<(String, Value)> = Vec::new();
            let mut add = |name: &str, value| fields.push((name.to_owned(), value));
            add("run", json!(status.run));
            add("state", json!(status.state));
            add("step", json!(run.step()));
            add("parent", json!(status.parent.as_ref().map(ToString::to_string)));
            add("reset", json!(run.resets()));
            for key in &self.keys {
                let is_number = |own: &&toml::Value| own.is_integer() || own.is_float();
                let value = run.settings.get(key);
                add(
                    key,
                    value.filter(is_number).map_or(json!(value.map(setting)), |own| json!(own)),
                );
            }
            for column in &self.columns {
                let heading = self.heading(column);
                for (index, name) in [heading.clone(), format!("best {heading}")].iter().enumerate()
                {
                    let (step, score) = run.scores(column).map(|own| own[index]).unzip();
                    add(name, json!(score));
                    add(&format!("{name} step"), json!(step));
                }
                add(&format!("{heading} method"), json!(column.1));
            }
            for name in self.loss_names() {
                add(&format!("loss.{name}"), json!(history.last_losses.get(name)));
            }
            add("seconds", json!(history.seconds));
            add("images_per_second", json!(history.images_per_second()));
            add("peak_bytes", json!(history.peak_bytes()));
            add("exact", json!(status.exact));
            add("format", json!(FORMAT));
            fields
        };
        let mut writer = csv::Writer::from_writer(Vec::new());
        for (index, fields) in self.runs.iter().map(fields).enumerate() {
            if index == 0 {
                writer.write_record(fields.iter().map(|(name, _)| as_text(name)))?;
            }
            writer.write_record(fields.iter().map(|(_, value)| match value {
                Value::Null => String::new(),
                Value::String(text) => as_text(text),
                number => number.to_string(),
            }))?;
        }
        Ok(String::from_utf8(writer.into_inner()?)?)
    }
}

fn setting(value: &toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// A spreadsheet would take text that starts like this for a formula.
fn as_text(text: &str) -> String {
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula { format!("'{text}") } else { text.to_owned() }
}
