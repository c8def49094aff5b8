//! The result of an evaluation, and how it was come by.

use std::collections::BTreeMap;
use std::fmt;

use gantrain_config::{Features, Metric, Protocol, SsimWindow};
use gantrain_data::Split;
use serde::{Deserialize, Serialize};

/// A line of `eval.jsonl`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Scores {
    pub step: u64,
    /// The sampling options, such as a direction or a tag.
    pub task: String,
    /// The pictures' size, width by height. Only scores at one size are comparable.
    pub size: String,
    pub protocol: Protocol,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub split: Option<Split>,
    /// The number that was asked for. The data may have fewer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
    pub generated: usize,
    pub real: usize,
    /// The images that were each compared with their own target.
    #[serde(skip_serializing_if = "is_zero")]
    pub pairs: usize,
    /// That of the first pair, which is not cropped.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub pair_size: String,
    pub held_out: bool,
    /// Training took the scores, and not `gantrain eval`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_training: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub few_shot: Option<FewShot>,
    /// SWD for each level of the pyramid, keyed by its shorter side.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", skip_deserializing)]
    pub swd_levels: BTreeMap<usize, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standard_inception: Option<bool>,
    /// What precision and recall used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub features: Option<Features>,
    #[serde(skip_serializing_if = "is_zero")]
    pub neighbours: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssim_window: Option<SsimWindow>,
    /// By the network's name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub weights: BTreeMap<String, WeightsUsed>,
    /// The scores by name, and whatever else a line that was read has.
    #[serde(flatten)]
    pub(crate) others: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FewShot {
    pub classes: usize,
    pub support: usize,
    pub shots: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WeightsUsed {
    /// A model on the hub, or a path.
    pub source: String,
    pub sha256: String,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Scores {
    pub(crate) fn set(&mut self, metric: Metric, score: f64) {
        self.others.insert(metric.to_string(), score.into());
    }

    pub fn named(&self) -> impl Iterator<Item = (Metric, f64)> {
        let score =
            |metric: Metric| Some((metric, self.others.get(&metric.to_string())?.as_f64()?));
        Metric::ALL.into_iter().filter_map(score)
    }

    /// All that a score of this metric depends on besides the generator. Scores are comparable if
    /// this is the same.
    pub fn method(&self, metric: Metric) -> String {
        let Self { size, generated, real, pairs, pair_size, .. } = self;
        let kind = match self.split {
            Some(split) => format!("{split} "),
            None if self.held_out => "held-out ".to_owned(),
            None => String::new(),
        };
        let mut parts = vec![match metric {
            _ if metric.is_of_pairs(self.protocol) => format!("{pairs} {kind}pairs of {pair_size}"),
            Metric::Lpips => format!("diversity of {generated} pictures of {size}"),
            _ => format!("{generated} pictures of {size} against {real} {kind}images"),
        }];
        parts.extend((!self.task.is_empty()).then(|| self.task.clone()));
        parts.extend(self.few_shot.as_ref().map(|FewShot { classes, support, shots }| {
            format!("{shots}-shot on {classes} classes with {support} inputs each")
        }));
        let network = match metric {
            Metric::Fid | Metric::Kid => Some(Features::Inception.to_string()),
            Metric::FdDinov2 => Some(Features::Dinov2.to_string()),
            Metric::Precision | Metric::Recall => {
                parts.push(format!("k = {}", self.neighbours));
                self.features.map(|features| features.to_string())
            }
            Metric::Lpips => Some("vgg".to_owned()),
            Metric::Ssim => {
                parts.extend(self.ssim_window.map(|window| format!("{window} window")));
                None
            }
            Metric::Swd | Metric::Psnr => None,
        };
        parts.extend(network.map(|network| match self.weights.get(&network) {
            _ if network == "inception" && self.standard_inception == Some(true) => {
                "the standard inception weights".to_owned()
            }
            Some(used) => format!("{network} weights {:.8}", used.sha256),
            None => format!("other {network} weights"),
        }));
        parts.join(", ")
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scores = self.named().map(|(metric, score)| format!("{metric} {}", metric.show(score)));
        f.write_str(&Vec::from_iter(scores).join(", "))
    }
}
