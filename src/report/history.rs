//! What a run's logs say, reduced to what a page can show, however long they are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gantrain_host::size::Size;
use gantrain_train::{EVENTS, METRICS, json_lines};
use serde_json::Value;

use super::chart::Point;

const MOST_POINTS: usize = 300;

#[derive(Default)]
pub struct RunHistory {
    /// Each point is the mean of `lines_in_a_point` lines.
    pub losses: BTreeMap<String, Vec<Point>>,
    pub lines_in_a_point: usize,
    /// Each point is the highest peak of its lines, in bytes.
    pub peaks: Vec<Point>,
    /// The corners of the limit's line, in bytes.
    pub limits: Vec<Point>,
    pub recoveries: Vec<Recovery>,
    /// Those of the last line.
    pub last_losses: BTreeMap<String, f64>,
    pub learning_rates: BTreeMap<String, Vec<Point>>,
    /// The images and the seconds of the logged steps.
    throughput: (f64, f64),
    pub seconds: f64,
    pub is_synthetic: bool,
    pub skipped_images: BTreeSet<String>,
}

pub struct Recovery {
    pub step: u64,
    pub limit_bytes: u64,
    pub place: String,
    pub cause: String,
    pub change: String,
    pub is_exact: bool,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn whole(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// An object's numbers, in a range that a chart can span.
fn numbers(object: &Value) -> BTreeMap<String, f64> {
    let number = |(name, value): (&String, &Value)| {
        Some((name.clone(), value.as_f64()?.clamp(f32::MIN.into(), f32::MAX.into())))
    };
    object.as_object().into_iter().flatten().filter_map(number).collect()
}

impl RunHistory {
    /// The metrics go up to `last_step`.
    pub fn read(run: &Path, last_step: u64) -> Self {
        let mut history = Self::default();
        history.read_metrics(&run.join(METRICS), last_step);
        history.read_events(&run.join(EVENTS));
        history
    }

    pub fn images_per_second(&self) -> Option<f64> {
        let (images, seconds) = self.throughput;
        (seconds > 0.0).then(|| images / seconds)
    }

    pub fn peak_bytes(&self) -> Option<u64> {
        self.peaks.iter().map(|&(_, bytes)| bytes as u64).max()
    }

    fn read_metrics(&mut self, log: &Path, last_step: u64) {
        let lines = || json_lines(log).filter(|line| whole(&line["step"]) <= last_step);
        self.lines_in_a_point = lines().count().div_ceil(MOST_POINTS).max(1);
        let mut lines = lines().peekable();
        let mut images_before = None;
        while lines.peek().is_some() {
            let mut sums = BTreeMap::<String, Point>::new();
            let mut rates = BTreeMap::new();
            let mut step = 0.0;
            let mut peak = 0;
            for line in lines.by_ref().take(self.lines_in_a_point) {
                (step, peak) = (whole(&line["step"]) as f64, peak.max(whole(&line["peak_bytes"])));
                self.seconds = line["seconds"].as_f64().unwrap_or(self.seconds);
                self.note_throughput(&line, &mut images_before);
                rates = numbers(&line["learning_rate"]);
                let losses = numbers(&line["loss"]);
                // A lazy regulariser is not on every line.
                self.last_losses.extend(losses.clone());
                for (name, loss) in &losses {
                    let (count, sum) = sums.entry(name.clone()).or_default();
                    (*count, *sum) = (*count + 1.0, *sum + loss);
                }
            }
            self.peaks.push((step, peak as f64));
            for (name, (count, sum)) in sums {
                self.losses.entry(name).or_default().push((step, sum / count));
            }
            for (name, rate) in rates {
                self.learning_rates.entry(name).or_default().push((step, rate));
            }
        }
    }

    /// The first release logged only the time of the line's own step.
    fn note_throughput(&mut self, line: &Value, images_before: &mut Option<u64>) {
        let (images, batch) = (whole(&line["images"]), whole(&line["batch_size"]));
        let new =
            images_before.replace(images).map_or(batch, |own| images.saturating_sub(own)) as f64;
        let rate = (line["images_per_second"].as_f64())
            .or_else(|| Some(batch as f64 / line["step_seconds"].as_f64()?));
        if let Some(rate) = rate.filter(|&rate| rate > 0.0) {
            self.throughput = (self.throughput.0 + new, self.throughput.1 + new / rate);
        }
    }

    fn read_events(&mut self, log: &Path) {
        let mut limit = 0;
        let mut shortage = None;
        let mut is_on_gpu = false;
        for event in json_lines(log) {
            let kind = text(&event["event"]);
            let step = whole(&event["step"]);
            let place = format!("{} at {}", text(&event["pass"]), text(&event["stage"]));
            is_on_gpu =
                event["device"].as_str().map_or(is_on_gpu, |device| !device.starts_with("cpu"));
            // The line is that of the device's limit.
            if let Some(bytes) = event["limit_bytes"]
                .as_u64()
                .filter(|_| !(is_on_gpu && (event["memory"] == "host" || kind == "restart")))
            {
                self.change_limit(step as f64, bytes as f64);
                limit = bytes;
            }
            let mut recover = |cause, change, is_exact| {
                self.recoveries.push(Recovery {
                    step,
                    limit_bytes: limit,
                    place: place.clone(),
                    cause,
                    change,
                    is_exact,
                })
            };
            match kind {
                "out_of_memory" => {
                    shortage = Some(
                        [&event["needed_bytes"], &event["limit_bytes"]]
                            .map(|bytes| Size(whole(bytes))),
                    )
                }
                "remedy" => {
                    let cause = shortage.map_or("the --fit file".to_owned(), |[needed, limit]| {
                        format!("needed {needed} of {limit}")
                    });
                    recover(cause, text(&event["change"]).to_owned(), event["exact"] != false)
                }
                "restart" => {
                    let budget = event["tightened_to_bytes"]
                        .as_u64()
                        .map(|bytes| format!(" with a budget of {}", Size(bytes)));
                    recover(
                        format!("the process {}", text(&event["cause"])),
                        format!("restarted{}", budget.unwrap_or_default()),
                        true,
                    )
                }
                "start" => self.is_synthetic = event["synthetic"] == true,
                "damaged_image" => self.skipped_images.extend([text(&event["path"]).to_owned()]),
                _ => {}
            }
        }
        if let Some(&(from, bytes)) = self.limits.last() {
            self.limits.push((self.peaks.last().map_or(1.0, |last| last.0).max(from), bytes));
        }
    }

    /// A resume may go back some steps, and then its limit replaces what followed.
    fn change_limit(&mut self, step: f64, bytes: f64) {
        self.limits.retain(|corner| corner.0 <= step);
        match self.limits.last() {
            None => self.limits.push((0.0, bytes)),
            Some(&(_, before)) if before != bytes => {
                self.limits.extend([(step, before), (step, bytes)])
            }
            Some(_) => {}
        }
    }
}
