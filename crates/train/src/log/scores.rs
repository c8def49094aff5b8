//! Reads `eval.jsonl`, and finds the best step.

use std::collections::BTreeMap;
use std::path::Path;

use gantrain_config::{Eval, Metric, Protocol};
use gantrain_eval::Scores;

use super::status::json_lines;
use crate::folder::SCORES;

/// One metric's scores that were all measured in the same way, and so can be compared.
pub struct ScoreSeries {
    pub metric: Metric,
    /// The images, protocol and weights, in words.
    pub method: String,
    /// A step that was measured again has its latest score.
    pub by_step: BTreeMap<u64, f64>,
    /// The latest line that belongs to the series.
    pub line: Scores,
    /// The latest step that training itself scored in this way.
    last_in_training: Option<u64>,
}

impl ScoreSeries {
    /// In the order of the metrics, and then of the methods.
    pub fn read_all(run: &Path) -> Vec<Self> {
        let mut all = BTreeMap::<(Metric, String), Self>::new();
        let lines =
            json_lines(&run.join(SCORES)).filter_map(|own| serde_json::from_value(own).ok());
        for line in lines {
            for (metric, score) in Scores::named(&line) {
                let method = line.method(metric);
                let (mut by_step, before) = (all.remove(&(metric, method.clone())))
                    .map_or_else(Default::default, |own| (own.by_step, own.last_in_training));
                by_step.insert(line.step, score);
                let last_in_training = line.in_training.then_some(line.step).or(before);
                let line = line.clone();
                let series =
                    Self { metric, method: method.clone(), by_step, line, last_in_training };
                all.insert((metric, method), series);
            }
        }
        all.into_values().collect()
    }

    /// The series that `--step best` goes by. Training's own comes first, so that an
    /// evaluation of another kind changes nothing. Of a network that grows, they are those
    /// of the latest size.
    pub fn ranking(run: &Path, settings: &Eval) -> Option<Self> {
        let own = Self::read_all(run).into_iter().filter(|own| own.metric == settings.ranking());
        own.max_by_key(|series| {
            let Scores { task, split, protocol, count, generated, .. } = &series.line;
            let has_count = *protocol == Protocol::FewShot
                || count.unwrap_or(*generated.max(&series.line.pairs)) == settings.count;
            let is_usual =
                task.is_empty() && split.is_none() && *protocol == settings.protocol && has_count;
            let last_step = series.by_step.keys().next_back().copied().filter(|_| is_usual);
            let trained = series.last_in_training;
            (is_usual && trained.is_some(), trained, is_usual, last_step, series.by_step.len())
        })
    }

    pub fn is_higher_better(&self) -> bool {
        self.metric.is_higher_better(self.line.protocol)
    }

    /// The best of these steps, and its score. A tie goes to the earliest.
    pub fn best_of(&self, is_candidate: &dyn Fn(u64) -> bool) -> Option<(u64, f64)> {
        let sign = if self.is_higher_better() { -1.0 } else { 1.0 };
        let scored = self.by_step.iter().filter(|(step, _)| is_candidate(**step));
        scored
            .map(|(&step, &score)| (step, score))
            .min_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))
    }
}
