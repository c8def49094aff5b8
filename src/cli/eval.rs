//! `gantrain eval`: how close generated images are to real ones.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_config::Override;
use gantrain_eval::{Evaluation, InceptionFile, Scores};
use gantrain_fit::EVAL;
use gantrain_host::error::bad_input;
use gantrain_train::{Display, record_scores, scores_as_json};

use super::model::{ModelFlags, TaskFlags, warn_of_damage};
use super::ranks::RankFlags;
use super::terminal::{Terminal, print, say, table};

const EXAMPLES: &str = "\
Examples:
  gantrain eval runs/quickstart                  SWD, which needs no download
  gantrain eval quickstart.toml                  the same before training, to compare with
  gantrain eval runs/faces --metrics fid,kid --count 50000
  gantrain eval runs/faces --metrics fid --inception pt_inception-2015-12-05-6726825d.pth";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// What to measure [default: `eval.metrics`, which is swd]
    #[arg(long, alias = "metric", value_name = "LIST", value_delimiter = ',', value_parser = ["swd", "fid", "kid"])]
    metrics: Vec<String>,

    /// How many generated images to compare with as many real ones [default: `eval.count`, which is 2048]
    #[arg(long, value_name = "N")]
    count: Option<u32>,

    /// The weights for FID and KID [default: from the cache, or else downloaded]
    #[arg(long, value_name = "FILE")]
    inception: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    task: TaskFlags,

    #[command(flatten)]
    source: ModelFlags,

    #[command(flatten)]
    pub ranks: RankFlags,
}

pub fn run(
    Arguments { metrics, count, inception, json, task, source, .. }: Arguments,
) -> Result<()> {
    let names_inception = inception.is_some();
    let overrides = [
        (!metrics.is_empty())
            .then(|| Override::from_value("--metrics".to_owned(), "eval.metrics", metrics.into())),
        count.map(|count| {
            Override::from_value(format!("--count {count}"), "eval.count", count.into())
        }),
        inception.map(|file| {
            Override::from_flag("--inception", "eval.inception_weights", &file.to_string_lossy())
        }),
    ];
    let model = source.open(&Vec::from_iter(overrides.into_iter().flatten()), false)?;
    let settings = &model.experiment.config.eval;
    let device = &model.device;
    if names_inception && !settings.needs_inception() {
        return Err(bad_input!("only FID and KID use --inception; add --metrics fid,kid"));
    }
    let inception = InceptionFile::find(settings, device, &mut say)?;
    let mut loader = model.loader()?;
    let scores = model.with_pipeline(EVAL, &task.into(), |pipeline| {
        let terminal = Terminal::new();
        let on_progress = &terminal.on_progress("evaluating".to_owned());
        Evaluation {
            settings,
            inception: inception.as_ref(),
            loader: &mut loader,
            device,
            on_progress,
        }
        .run(pipeline)
    })?;
    warn_of_damage(Some(&mut loader), device)?;
    if !device.rank().is_leader() {
        return Ok(());
    }
    print(&if json { scores_as_json(&scores)? } else { describe(&scores) });
    match &model.trained.run {
        Some(_) if source.setup.overrides_anything() => say(
            "These scores are not added to the run's, since --data or --set changed what is compared.",
        ),
        // Only warn: the scores are printed already, and someone else's run may be read-only.
        Some(run) => {
            record_scores(run, &scores).unwrap_or_else(|error| say(&format!("WARNING: {error:#}")))
        }
        None => {}
    }
    Ok(())
}

fn describe(scores: &Scores) -> String {
    let levels = Vec::from_iter(
        scores.swd_levels.iter().rev().map(|(side, score)| format!("{score:.2} at {side} px")),
    );
    let kind = if scores.held_out { "held-out" } else { "training" };
    let rows = [
        scores.swd.map(|score| ("swd", format!("{score:.2}  (×1000; {})", levels.join(", ")))),
        scores.fid.map(|score| ("fid", format!("{score:.3}"))),
        scores.kid.map(|score| ("kid", format!("{score:.5}"))),
        Some((
            "from",
            format!(
                "{} pictures at step {} ({}), against {} {kind} images",
                scores.generated, scores.step, scores.size, scores.real
            ),
        )),
    ];
    table(&Vec::from_iter(
        rows.into_iter().flatten().map(|(label, text)| vec![label.to_owned(), text]),
    ))
}
