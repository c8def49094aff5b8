//! `gantrain compare`: several runs in one table, or on one page.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_train::StepChoice;

use super::terminal::{print, say, table};
use crate::compare::Comparison;

const EXAMPLES: &str = "\
Examples:
  gantrain compare runs                     every run in that folder
  gantrain compare runs/a runs/b@40000 --csv > results.csv
  gantrain compare runs/sweep --step best --html sweep.html";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Run folders, each perhaps with @STEP or @best, or folders that hold runs
    #[arg(value_name = "RUN", default_value = "runs")]
    runs: Vec<PathBuf>,

    /// Take the scores and pictures of step N, or of each run's best [default: the latest]
    #[arg(long, value_name = "N|best")]
    step: Option<StepChoice>,

    /// Print one JSON object for each run, a line each
    #[arg(long, conflicts_with = "csv")]
    json: bool,

    /// Print the table as CSV
    #[arg(long)]
    csv: bool,

    /// Also write a page, with the curves overlaid and the same seeds side by side
    #[arg(long, visible_alias = "out", value_name = "FILE", num_args = 0..=1, default_missing_value = "compare.html")]
    html: Option<PathBuf>,

    /// How many pictures each run makes for the page
    #[arg(long, value_name = "N", default_value_t = 9, requires = "html", value_parser = clap::value_parser!(u16).range(..=256))]
    samples: u16,
}

pub fn run(Arguments { runs, step, json, csv, html, samples }: Arguments) -> Result<()> {
    let comparison = Comparison::read(&runs, step)?;
    if let Some(page) = &html {
        comparison.write_page(page, samples, &say)?;
    }
    if json {
        comparison.json_lines().iter().for_each(|line| print(line));
    } else if csv {
        print(comparison.csv()?.trim_end());
    } else {
        // A name could otherwise move the cursor, or break the line.
        let plain = |text: &String| text.replace(char::is_control, "\u{FFFD}");
        let rows = comparison.table().into_iter().map(|row| row.iter().map(plain).collect());
        print(&table(&Vec::from_iter(rows)));
        comparison.notes().iter().for_each(|note| print(&format!("\n{}", plain(note))));
    }
    html.inspect(|page| say(&format!("Wrote {}.", page.display())));
    Ok(())
}
