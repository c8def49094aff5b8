//! A comparison as one page: the table, overlaid curves, and the same seeds from each run.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use gantrain_config::Train;
use gantrain_host::files::names_folder;
use gantrain_recipe::{Experiment, Inputs, SchedulePoint};
use gantrain_train::{CONFIG, newest_step};

use super::{Comparison, Run};
use crate::report::chart::{Chart, Point, legend_entry};
use crate::report::html::{element, note, table};
use crate::report::{Page, thumbnails};

impl Comparison {
    /// Each run makes `samples` pictures for it.
    pub fn write_page(&self, path: &Path, samples: u16, say: &dyn Fn(&str)) -> Result<()> {
        let path = if names_folder(path) { path.join("compare.html") } else { path.to_owned() };
        let page = Page::new(&path, "comparison", "--html")?;
        let mut rows = self.table();
        let headings = rows.remove(0);
        let legend =
            self.runs.iter().enumerate().map(|(index, run)| legend_entry(index, &run.name()));
        let legend = format!("<ul class=\"legend\">{}</ul>\n", String::from_iter(legend));

        let scores = self.columns.iter().map(|column| {
            self.chart(&self.heading(column), &|run| {
                let scores = run.series_for(column).into_iter().flat_map(|own| &own.by_step);
                scores.map(|(&step, &score)| (step as f64, score)).collect()
            })
        });
        let losses = self.loss_names().into_iter().map(|name| {
            self.chart(name, &|run| run.history.losses.get(name).cloned().unwrap_or_default())
        });
        let rates = self.runs.iter().flat_map(|run| run.history.learning_rates.keys());
        let rates = BTreeSet::from_iter(rates).into_iter().map(|name| {
            self.chart(name, &|run| {
                run.history.learning_rates.get(name).cloned().unwrap_or_default()
            })
        });
        let pictures = self.runs.iter().filter(|_| samples > 0).map(|run| {
            say(&format!("sampling from {}", run.name()));
            let step = run.chosen.unwrap_or_else(|| newest_step(&run.path));
            let picture = sample(run, samples).unwrap_or_else(|error| {
                say(&format!("WARNING: {} has no pictures on the page: {error:#}", run.name()));
                note(&format!("No pictures: {error:#}"))
            });
            let caption = element("figcaption", &format!("{}, at step {step}", run.status.run));
            Ok(format!("<figure>{caption}{picture}</figure>\n"))
        });
        let about_seeds =
            note("Each run has the same seeds, and the same inputs if it has the same data.");
        let sections = [
            ("Scores", &legend, scores.collect::<Result<String>>()?),
            ("Losses", &legend, losses.collect::<Result<String>>()?),
            ("Learning rates", &legend, rates.collect::<Result<String>>()?),
            ("Samples", &about_seeds, pictures.collect::<Result<String>>()?),
        ];
        page.write(&format!("{} runs", self.runs.len()), &|file| {
            writeln!(file, "{}", table(&headings, rows.clone()))?;
            self.notes().iter().try_for_each(|text| write!(file, "{}", note(text)))?;
            for (title, above, figures) in sections.iter().filter(|own| !own.2.is_empty()) {
                writeln!(file, "<h2>{title}</h2>\n{above}<div class=\"grid\">{figures}</div>")?;
            }
            Ok(())
        })
    }

    fn chart(&self, caption: &str, points: &dyn Fn(&Run) -> Vec<Point>) -> Result<String> {
        Chart { caption, lines: &Vec::from_iter(self.runs.iter().map(points)), ..Chart::default() }
            .figure()
    }
}

/// `gantrain sample` runs as a process of its own, since each run has its own precision and budget.
fn sample(run: &Run, count: u16) -> Result<String> {
    let experiment = Experiment::open(crate::registry(), &run.path.join(CONFIG), &[])?;
    let has_inputs =
        experiment.recipe.stage(SchedulePoint::START).generator().inputs != Inputs::None;
    let folder = tempfile::tempdir()?;
    let grid = folder.path().join("grid.png");
    let mut command = Command::new(gantrain_host::os::program()?);
    command.args(["sample", "--ranks=1", "--out"]).arg(&grid);
    command.args(run.chosen.map(|step| format!("--step={step}")));
    // The run's own seed would choose other inputs.
    command.arg(format!("--set=train.seed={}", Train::default().seed));
    match has_inputs {
        true => command.arg("--count=1").arg(format!("--examples={count}")),
        false => command.arg(format!("--count={count}")),
    };
    let output = command.arg("--").arg(&run.path).stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        bail!(
            "{}",
            said.rsplit_once("error: ").map_or("sampling was stopped", |own| own.1.trim_end())
        );
    }
    thumbnails::picture(&grid, "Generated pictures")
}
