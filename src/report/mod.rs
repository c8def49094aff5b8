//! `report.html`: one page that needs nothing else, made from what the run folder holds.

pub mod chart;
mod history;
pub mod html;
mod page;
mod sections;
pub mod thumbnails;

use std::path::Path;

use anyhow::Result;
use gantrain_fit::FitFile;
use gantrain_host::error::bad_input;
use gantrain_train::{CONFIG, EVENTS, FIT, RunStatus, SAMPLES, ScoreSeries, is_run};
pub use history::RunHistory;
pub use page::Page;

pub const REPORT: &str = "report.html";

pub fn write(run: &Path, path: &Path) -> Result<()> {
    if !(is_run(run) && run.join(EVENTS).exists()) {
        return Err(bad_input!(
            "{} is not a gantrain run that has started; give a folder such as runs/quickstart",
            run.display()
        ));
    }
    let page = Page::new(path, "report", "`gantrain report --out`")?;
    let status = RunStatus::read(run, crate::registry())?;
    let history = RunHistory::read(run, u64::MAX);
    let record = FitFile::read(&run.join(FIT)).unwrap_or_default();
    let config = std::fs::read_to_string(run.join(CONFIG)).unwrap_or_default();
    page.write(&run.canonicalize()?.file_name().unwrap_or_default().to_string_lossy(), &|file| {
        for section in [
            sections::overview(&status, &history, &record),
            sections::fidelity(&status, &history),
            sections::parent(&status),
            sections::losses(&history)?,
            sections::scores(&ScoreSeries::read_all(run))?,
            sections::memory(&history)?,
        ] {
            writeln!(file, "{section}")?;
        }
        thumbnails::write(&run.join(SAMPLES), file)?;
        writeln!(file, "{}", sections::plan(&record))?;
        Ok(writeln!(
            file,
            "<h2>Config</h2>\n<details><summary>Every setting of this run</summary><pre>{}</pre></details>",
            html::escape(&config)
        )?)
    })
}
