//! `report.html`: one page that needs nothing else, made from what the run folder holds.

mod chart;
mod history;
mod html;
mod sections;
mod thumbnails;

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use gantrain_fit::FitFile;
use gantrain_host::error::bad_input;
use gantrain_host::files::write_atomically;
use gantrain_train::{CONFIG, EVENTS, FIT, RunStatus, SAMPLES, is_run};
use history::RunHistory;
use html::escape;

pub const REPORT: &str = "report.html";
/// Tells our page from a user's own.
const OPENING: &str = "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"generator\" content=\"gantrain report";
const FORMAT: u32 = 1;

pub fn write(run: &Path, page: &Path) -> Result<()> {
    if !(is_run(run) && run.join(EVENTS).exists()) {
        return Err(bad_input!(
            "{} is not a gantrain run that has started; give a folder such as runs/quickstart",
            run.display()
        ));
    }
    if page.exists() && !gantrain_host::files::starts_with(page, OPENING) {
        return Err(bad_input!(
            "{} is not a gantrain report, and would be overwritten; choose another file with `gantrain report --out`",
            page.display()
        ));
    }
    let status = RunStatus::read(run, crate::registry())?;
    let history = RunHistory::read(run);
    let record = FitFile::read(&run.join(FIT)).unwrap_or_default();
    let name = run
        .canonicalize()?
        .file_name()
        .map(|name| escape(&name.to_string_lossy()))
        .unwrap_or_default();
    let config = std::fs::read_to_string(run.join(CONFIG)).unwrap_or_default();
    gantrain_host::files::prepare_parent(page)?;
    write_atomically(page, |file| {
        writeln!(
            file,
            "{OPENING} {FORMAT}\">\n{}\n<title>{name} · gantrain</title>\n<style>{}</style>",
            html::HEAD,
            include_str!("style.css")
        )?;
        writeln!(
            file,
            "<main>\n<h1>{name}</h1>\n{}",
            sections::overview(&status, &history, &record)
        )?;
        writeln!(file, "{}", sections::fidelity(&status, &history))?;
        writeln!(
            file,
            "{}{}{}",
            sections::losses(&history)?,
            sections::scores(&history)?,
            sections::memory(&history)?
        )?;
        thumbnails::write(&run.join(SAMPLES), file)?;
        writeln!(file, "{}", sections::plan(&record))?;
        writeln!(
            file,
            "<h2>Config</h2>\n<details><summary>Every setting of this run</summary><pre>{}</pre></details>",
            escape(&config)
        )?;
        Ok(writeln!(
            file,
            "<footer>Written by gantrain {}.</footer>\n</main>\n</html>",
            env!("CARGO_PKG_VERSION")
        )?)
    })
}
