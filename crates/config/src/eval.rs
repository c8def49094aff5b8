//! The `[eval]` table.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Document;

/// The most images that one evaluation or one `gantrain sample` may make.
pub const MOST_IMAGES: usize = 1_000_000;
const MOST_NEIGHBOURS: usize = 100;
const MOST_IN_A_CLASS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Swd,
    Fid,
    Kid,
    FdDinov2,
    Precision,
    Recall,
    Lpips,
    Psnr,
    Ssim,
}

impl Metric {
    pub const ALL: [Self; 9] = [
        Self::Swd,
        Self::Fid,
        Self::Kid,
        Self::FdDinov2,
        Self::Precision,
        Self::Recall,
        Self::Lpips,
        Self::Psnr,
        Self::Ssim,
    ];

    /// Under the few-shot protocol, LPIPS measures how varied the images of a class are.
    pub fn is_higher_better(self, protocol: Protocol) -> bool {
        match self {
            Self::Swd | Self::Fid | Self::Kid | Self::FdDinov2 => false,
            Self::Lpips => protocol == Protocol::FewShot,
            Self::Precision | Self::Recall | Self::Psnr | Self::Ssim => true,
        }
    }

    /// Whether it compares each image with its own target, and not two sets.
    pub fn is_of_pairs(self, protocol: Protocol) -> bool {
        matches!((self, protocol), (Self::Psnr | Self::Ssim, _) | (Self::Lpips, Protocol::Pooled))
    }

    /// A score with as many digits as papers give it, or more.
    pub fn show(self, score: f64) -> String {
        let digits = match self {
            Self::Swd | Self::FdDinov2 | Self::Psnr => 2,
            Self::Fid => 3,
            Self::Precision | Self::Recall | Self::Lpips | Self::Ssim => 4,
            Self::Kid => 5,
        };
        format!("{score:.digits$}")
    }
}

/// Which images are compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// So many generated images against as many real ones.
    #[default]
    Pooled,
    /// LoFGAN's: some images of each unseen class are inputs, and the rest are real.
    FewShot,
}

/// A network that turns an image into a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Features {
    Inception,
    Dinov2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SsimWindow {
    Uniform,
    Gaussian,
}

macro_rules! display_as_in_the_config {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_in_the_config!(Metric, Protocol, Features, SsimWindow);

#[derive(Clone, Serialize, Deserialize)]
pub struct Eval {
    /// Training steps between evaluations, where 0 is never.
    pub every: u64,
    pub count: usize,
    pub metrics: Vec<Metric>,
    /// The metric whose best checkpoint is kept.
    pub best: Option<Metric>,
    pub protocol: Protocol,
    /// Under the few-shot protocol, the images of each class that serve as inputs.
    pub support: usize,
    /// Under the few-shot protocol, the generated and the real images of each class.
    pub per_class: usize,
    /// Those that precision and recall use.
    pub features: Features,
    pub neighbours: usize,
    pub ssim_window: SsimWindow,
    pub inception_weights: Option<PathBuf>,
    /// A model on the Hugging Face hub, or a folder.
    pub dinov2: String,
    /// A model on the hub, or a file.
    pub vgg: String,
}

impl Eval {
    pub fn read(document: &mut Document) -> Result<Self> {
        let defaults = Self {
            every: 0,
            count: 2048,
            metrics: vec![Metric::Swd],
            best: None,
            protocol: Protocol::Pooled,
            support: 10,
            per_class: 128,
            features: Features::Inception,
            neighbours: 3,
            ssim_window: SsimWindow::Uniform,
            inception_weights: None,
            dinov2: "facebook/dinov2-large".to_owned(),
            vgg: "timm/vgg16.tv_in1k".to_owned(),
        };
        let mut eval = document.section("eval", defaults)?;
        let resolve = |file: PathBuf| document.resolve_path("eval.inception_weights", &file);
        eval.inception_weights = eval.inception_weights.map(resolve).transpose()?;
        for (key, model) in [("eval.dinov2", &mut eval.dinov2), ("eval.vgg", &mut eval.vgg)] {
            if !is_hub_name(model) || document.locate(key, model.as_ref())?.exists() {
                *model = document.resolve_path(key, model.as_ref())?.to_string_lossy().into();
            }
        }
        Ok(eval)
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        for (key, value, range) in [
            ("eval.count", self.count, 2..=MOST_IMAGES),
            ("eval.support", self.support, 1..=MOST_IN_A_CLASS),
            ("eval.per_class", self.per_class, 2..=MOST_IN_A_CLASS),
            ("eval.neighbours", self.neighbours, 1..=MOST_NEIGHBOURS),
        ] {
            let wanted = format!("from {} to {}", range.start(), range.end());
            document.require(key, range.contains(&value), wanted)?;
        }
        let all = Metric::ALL.map(|metric| metric.to_string()).join(", ");
        document.require("eval.metrics", !self.metrics.is_empty(), format!("some of {all}"))
    }

    pub fn has(&self, metric: Metric) -> bool {
        self.metrics.contains(&metric)
    }

    pub fn has_precision_or_recall(&self) -> bool {
        self.has(Metric::Precision) || self.has(Metric::Recall)
    }

    pub fn needs(&self, features: Features) -> bool {
        let has_distance = match features {
            Features::Inception => self.has(Metric::Fid) || self.has(Metric::Kid),
            Features::Dinov2 => self.has(Metric::FdDinov2),
        };
        has_distance || (self.features == features && self.has_precision_or_recall())
    }

    /// The metric that `--step best` goes by.
    pub fn ranking(&self) -> Metric {
        self.best.unwrap_or(self.metrics[0])
    }

    /// The settings of an evaluation in training, which also measures `best`.
    pub fn in_training(&self) -> Self {
        let mut settings = self.clone();
        settings.metrics.extend(self.best.filter(|&best| !self.has(best)));
        settings
    }
}

/// Whether this has the form `owner/model`. It then goes into an address and a path as it is.
pub fn is_hub_name(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|letter: char| letter.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
    };
    let is_file = [".pth", ".pt", ".safetensors"].iter().any(|end| text.ends_with(end));
    !is_file && text.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}
