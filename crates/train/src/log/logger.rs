//! A run's output: its three logs, TensorBoard's files, and the display.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use gantrain_device::{Limit, Ranks};
use gantrain_eval::Scores;
use gantrain_fit::{self as fit, Listener};
use gantrain_host::files::{read_line, when_released, write_atomically};
use gantrain_host::size::MIB;
use serde::{Deserialize, Serialize};

use crate::folder::{EVENTS, METRICS, RunFolder, SCORES, TENSORBOARD, is_in_use};
use crate::log::event::Event;
use crate::log::status::json_lines;
use crate::log::tensorboard::SummaryWriter;

const FORMAT: u32 = 1;

/// Shows a run to a person.
pub trait Display {
    fn line(&mut self, text: &str);
    /// Called after every step.
    fn status(&mut self, status: &Status, metrics: &Metrics);
    /// Called for each step that goes into `metrics.jsonl`.
    fn logged(&mut self, metrics: &Metrics);
    /// Returns a callback for long work, which takes the share that is done.
    fn on_progress(&self, _label: String) -> Box<dyn Fn(f64)> {
        Box::new(drop)
    }
}

/// Shows nothing.
pub struct Silent;

impl Display for Silent {
    fn line(&mut self, _: &str) {}
    fn status(&mut self, _: &Status, _: &Metrics) {}
    fn logged(&mut self, _: &Metrics) {}
}

#[derive(Clone, Copy)]
pub struct Status {
    /// Progress in the recipe's units of work, which weigh late stages by their cost.
    pub work_done: f64,
    pub work_total: f64,
    pub steps_left: Option<u64>,
    pub limit: Limit,
}

/// One finished step.
#[derive(Clone, Debug, Serialize)]
pub struct Metrics {
    pub step: u64,
    /// Training time since the run began, over every resume.
    pub seconds: f64,
    pub step_seconds: f64,
    /// The part of `step_seconds` spent waiting for the batch.
    pub data_seconds: f64,
    pub images: u64,
    pub stage: String,
    pub batch_size: usize,
    pub loss: BTreeMap<String, f64>,
    pub grad_norm: BTreeMap<String, f64>,
    pub peak_bytes: u64,
    /// By update, and by the prefix of any weights that have a rate of their own.
    pub learning_rate: BTreeMap<String, f64>,
    /// Over the steps since the last line, without the time between them.
    pub images_per_second: f64,
}

/// Whether `events.jsonl` says that a checkpoint was ever saved.
pub fn has_saved(run: &Path) -> bool {
    json_lines(&run.join(EVENTS)).any(|event| event["event"] == "checkpoint")
}

/// Logs a failure that no `Trainer` could record, for `gantrain status` to find.
pub fn note_failure(run: &Path, cause: &str) {
    let last = json_lines(&run.join(EVENTS)).last().unwrap_or_default();
    if last["cause"] != cause
        && !is_in_use(run)
        && let Ok(_lock) = RunFolder::open(run)
    {
        let step = last["step"].as_u64().unwrap_or(0);
        let event = Event::Stop { cause: cause.to_owned(), failed: true };
        // The error itself is on its way to the user.
        let _ = Log::open(run.join(EVENTS), u64::MAX)
            .and_then(|mut log| log.append_event(step, &event));
    }
}

/// Appends a line to the run's `eval.jsonl`, keeping all earlier ones.
pub fn record_scores(run: &Path, scores: &Scores) -> Result<()> {
    Log::open(run.join(SCORES), u64::MAX)?.append(scores)
}

/// The scores as a line of `eval.jsonl`.
pub fn scores_as_json(scores: &Scores) -> Result<String> {
    versioned(scores)
}

fn versioned(entry: &impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Versioned<T> {
        #[serde(flatten)]
        entry: T,
        format: u32,
    }
    Ok(serde_json::to_string(&Versioned { entry, format: FORMAT })?)
}

/// A file with one JSON object on each line.
struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Drops a half-written last line, and the entries after `last_step`.
    fn open(path: PathBuf, last_step: u64) -> Result<Self> {
        let open = || {
            when_released(|| OpenOptions::new().create(true).read(true).append(true).open(&path))
        };
        let tidy = || {
            let mut kept = 0;
            let mut has_dropped = false;
            let mut has_gap = false;
            for_each_line(&open()?, last_step, &mut |line, is_kept| {
                has_dropped |= !is_kept;
                has_gap |= is_kept && has_dropped;
                kept += if is_kept { line.len() as u64 } else { 0 };
                Ok(())
            })?;
            // Only a damaged line leaves a gap.
            if has_gap {
                write_atomically(&path, |file| {
                    Ok(for_each_line(&open()?, last_step, &mut |line, is_kept| {
                        file.write_all(if is_kept { line } else { &[] })
                    })?)
                })?;
            }
            // Windows does not truncate a file that is open for appending.
            when_released(|| OpenOptions::new().write(true).open(&path)?.set_len(kept))?;
            anyhow::Ok(open()?)
        };
        Ok(Self { file: tidy().with_context(|| format!("cannot open {}", path.display()))?, path })
    }

    fn append_event(&mut self, step: u64, event: &impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Stamped<T> {
            #[serde(flatten)]
            event: T,
            step: u64,
            time: u64,
        }
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.append(&Stamped { event, step, time })
    }

    fn append(&mut self, entry: &impl Serialize) -> Result<()> {
        let line = versioned(entry)? + "\n";
        self.file
            .write_all(line.as_bytes())
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Passes each line to `visit`, with whether it is whole and no later than `last_step`.
fn for_each_line(
    file: &File,
    last_step: u64,
    visit: &mut dyn FnMut(&[u8], bool) -> io::Result<()>,
) -> io::Result<()> {
    let mut reader = BufReader::new(file);
    let mut line = Vec::new();
    while read_line(&mut reader, &mut line)? {
        let entry: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
        let is_later = entry["step"].as_u64().is_some_and(|step| step > last_step);
        visit(&line, line.ends_with(b"\n") && !is_later)?;
        line.clear();
    }
    Ok(())
}

struct Files {
    metrics: Log,
    events: Log,
    tensorboard: SummaryWriter,
}

/// An event of one rank, on its way to the leader's log.
#[derive(Serialize, Deserialize)]
pub struct Forwarded {
    step: u64,
    event: serde_json::Value,
    line: Option<String>,
    is_recovery: bool,
}

pub struct RunLogger<'d> {
    /// Only the leader has them.
    files: Option<Files>,
    /// With several ranks, this one's number and host.
    origin: Option<(usize, String)>,
    outbox: Vec<Forwarded>,
    pub display: &'d mut dyn Display,
    /// Remedies taken by this process, and on the leader by the other ranks.
    pub recoveries: usize,
}

impl<'d> RunLogger<'d> {
    /// Metrics after `step` are dropped, since those steps will be taken again. Events are all
    /// kept.
    pub fn open(
        folder: &RunFolder,
        step: u64,
        ranks: &Ranks,
        display: &'d mut dyn Display,
    ) -> Result<Self> {
        let open = || {
            anyhow::Ok(Files {
                metrics: Log::open(folder.path(METRICS), step)?,
                events: Log::open(folder.path(EVENTS), u64::MAX)?,
                tensorboard: SummaryWriter::new(folder.path(TENSORBOARD), step + 1),
            })
        };
        let rank = ranks.rank();
        Ok(Self {
            files: rank.is_leader().then(open).transpose()?,
            origin: ranks.is_connected().then(|| (rank.index, ranks.host(rank.index).to_owned())),
            outbox: Vec::new(),
            display,
            recoveries: 0,
        })
    }

    pub fn metrics(&mut self, metrics: &Metrics) -> Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        self.display.logged(metrics);
        files.metrics.append(metrics)?;
        let groups = [
            ("loss", &metrics.loss),
            ("grad_norm", &metrics.grad_norm),
            ("learning_rate", &metrics.learning_rate),
        ];
        let named = groups.into_iter().flat_map(|(group, values)| {
            values.iter().map(move |(name, &value)| (format!("{group}/{name}"), value))
        });
        let others = [
            ("memory/peak_mib", metrics.peak_bytes as f64 / MIB as f64),
            ("time/step_seconds", metrics.step_seconds),
            ("time/images_per_second", metrics.images_per_second),
        ];
        let scalars = named.chain(others.map(|(name, value)| (name.to_owned(), value)));
        files.tensorboard.write(metrics.step, scalars)
    }

    pub fn scores(&mut self, run: &Path, scores: &Scores) -> Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        self.display.line(&format!("step {}: {scores}", scores.step));
        record_scores(run, scores)?;
        let scalars = scores.named().map(|(name, score)| (format!("eval/{name}"), score));
        files.tensorboard.write(scores.step, scalars)
    }

    pub fn preview(&mut self, step: u64, path: &Path) -> Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        files.tensorboard.write_image(step, "samples", path)?;
        self.event(step, Event::Sample { path: path.display().to_string() })
    }

    /// Most events happen on every rank alike, and only the leader's are kept.
    pub fn event(&mut self, step: u64, event: Event) -> Result<()> {
        match event {
            Event::Restart { .. } | Event::DataWarning { .. } => {
                self.announce_own(step, &event, event.line(), false)
            }
            _ => self.announce(step, &event, event.line()),
        }
    }

    pub fn take_outbox(&mut self) -> Vec<Forwarded> {
        std::mem::take(&mut self.outbox)
    }

    pub fn receive(
        &mut self,
        Forwarded { step, event, line, is_recovery }: Forwarded,
    ) -> Result<()> {
        self.recoveries += usize::from(is_recovery);
        self.announce(step, &event, line)
    }

    /// For what happens to one rank.
    fn announce_own(
        &mut self,
        step: u64,
        event: &impl Serialize,
        line: Option<String>,
        is_recovery: bool,
    ) -> Result<()> {
        let Some((rank, host)) = &self.origin else {
            self.recoveries += usize::from(is_recovery);
            return self.announce(step, event, line);
        };
        let mut event = serde_json::to_value(event)?;
        (event["rank"], event["host"]) = ((*rank).into(), host.as_str().into());
        let line = line.map(|line| format!("rank {rank} on {host}: {line}"));
        let forwarded = Forwarded { step, event, line, is_recovery };
        if self.files.is_some() {
            return self.receive(forwarded);
        }
        self.outbox.push(forwarded);
        Ok(())
    }

    fn announce(&mut self, step: u64, event: &impl Serialize, line: Option<String>) -> Result<()> {
        let Some(files) = &mut self.files else { return Ok(()) };
        if let Some(line) = line {
            self.display.line(&format!("step {step}: {line}"));
        }
        files.events.append_event(step, event)
    }
}

impl Listener for RunLogger<'_> {
    fn notify(&mut self, step: u64, event: fit::Event) -> Result<()> {
        match &event {
            fit::Event::Remedy { cause: fit::Cause::FitFile, .. } => {
                self.announce(step, &event, event.line())
            }
            own => {
                self.announce_own(step, own, own.line(), matches!(own, fit::Event::Remedy { .. }))
            }
        }
    }
}
