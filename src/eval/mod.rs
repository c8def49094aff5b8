//! Measures how close a generator's pictures are to real ones, in memory that does not grow with their number.

mod distances;
mod draws;
mod inception;
mod inception_file;
mod pyramid;
mod spool;
mod swd;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use serde::Serialize;

use crate::config::{Eval, Metric};
use crate::data::{Bitmap, Loader};
use crate::device::Device;
use crate::error::bad_input;
use crate::models::{Inputs, Seed};
use crate::random::Key;
use crate::studio::{Studio, batch_for};
pub use draws::Draws;
use inception::Inception;
pub use inception_file::InceptionFile;
use spool::Spool;
use swd::Patches;

const INCEPTION_BATCH: usize = 32;

/// A line of `eval.jsonl`.
#[derive(Default, Serialize)]
pub struct Scores {
    pub step: u64,
    /// What was chosen, such as a direction or a tag.
    pub task: String,
    /// Width by height, as the stage has it. Only scores at one size are comparable.
    pub size: String,
    pub generated: usize,
    pub real: usize,
    pub held_out: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swd: Option<f64>,
    /// By the shorter side of each level of the pyramid.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub swd_levels: BTreeMap<usize, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fid: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kid: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standard_inception: Option<bool>,
}

impl Scores {
    pub fn named(&self) -> impl Iterator<Item = (&'static str, f64)> {
        [("swd", self.swd), ("fid", self.fid), ("kid", self.kid)]
            .into_iter()
            .filter_map(|(name, score)| Some((name, score?)))
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scores = self
            .named()
            .map(|(name, score)| format!("{name} {score:.*}", if name == "kid" { 5 } else { 2 }));
        f.write_str(&Vec::from_iter(scores).join(", "))
    }
}

pub struct Evaluation<'e> {
    pub settings: &'e Eval,
    /// If the metrics need it.
    pub inception: Option<&'e InceptionFile>,
    pub loader: &'e mut Loader,
    /// The real one, also when the executor's is a stand-in.
    pub device: &'e Device,
    /// Hears the share of the pictures that is done.
    pub gauge: &'e dyn Fn(f64),
}

/// What is kept of a set of pictures.
struct Traces<'t> {
    patches: Option<Patches>,
    features: Option<(&'t Inception, Spool<f32>)>,
    waiting: Vec<Bitmap>,
}

impl Evaluation<'_> {
    /// The pictures are those of seeds 0, 1, 2 and so on. A brief studio takes only the memory, and gives no scores.
    pub fn run(mut self, studio: &mut Studio) -> Result<Scores> {
        let (generation, size) = (studio.generation, studio.stage.request(0).shape.size);
        let inception = self
            .inception
            .map(|file| {
                studio.persist("holding the Inception network", |device| {
                    Inception::load(&file.weights, device)
                })
            })
            .transpose()?;
        let count = if studio.is_brief {
            self.settings.count.min(batch_for(size).max(2))
        } else {
            self.settings.count
        };

        let mut reals = Draws::of_reals(studio, self.loader, count);
        let inputs = Draws::of_inputs(studio, self.loader);
        let repeats_itself = generation.inputs != Inputs::None
            && !generation.has_latent
            && generation.variations == 1;
        let (real, generated) = (
            count.min(reals.different),
            if repeats_itself { count.min(inputs.different) } else { count },
        );
        if real.min(generated) < 2 && self.settings.needs_inception() {
            return Err(bad_input!(
                "FID and KID need at least 2 images to compare with, and the data has 1; give more with --data"
            ));
        }
        let (gauge, total) = (self.gauge, (real + generated) as f64);

        let mut of_real = self.traces(studio, inception.as_ref(), "real")?;
        for done in 1..=real {
            let image = reals.next(studio, self.loader, self.device)?.remove(0);
            of_real.add(studio, image)?;
            gauge(done as f64 / total);
        }
        of_real.flush(studio)?;
        let mut of_generated = self.traces(studio, inception.as_ref(), "generated")?;
        self.generate(studio, inputs, generated, &mut of_generated, &|done| {
            gauge((real as f64 + done) / total)
        })?;

        let [(real_patches, real_features), (patches, features)] = [of_real, of_generated]
            .map(|traces| (traces.patches, traces.features.map(|(_, features)| features)));
        drop(inception);
        let mut scores = Scores {
            step: studio.step,
            task: studio.choices.describe(),
            size: format!("{}x{}", size[1], size[0]),
            generated,
            real,
            held_out: reals.is_held_out,
            standard_inception: self.inception.map(|file| file.is_standard),
            ..Scores::default()
        };
        self.compare(studio, real_patches.zip(patches), real_features.zip(features), &mut scores)?;
        Ok(scores)
    }

    fn traces<'t>(
        &self,
        studio: &Studio,
        inception: Option<&'t Inception>,
        set: &str,
    ) -> Result<Traces<'t>> {
        let (size, channels) = (studio.stage.request(0).shape.size, studio.generation.channels);
        let patches = self
            .settings
            .metrics
            .contains(&Metric::Swd)
            .then(|| Patches::new(size, channels, Key::new(0).named(set), self.device));
        let features = inception.map(|network| {
            Spool::new(network.features(), self.device).map(|spool| (network, spool))
        });
        Ok(Traces {
            patches: patches.transpose()?,
            features: features.transpose()?,
            waiting: Vec::new(),
        })
    }

    fn generate(
        &mut self,
        studio: &mut Studio,
        mut inputs: Draws,
        count: usize,
        traces: &mut Traces,
        gauge: &dyn Fn(f64),
    ) -> Result<()> {
        let from_noise = studio.generation.inputs == Inputs::None;
        let (subjects, each) = if from_noise { (1, count) } else { (count, 1) };
        for subject in 0..subjects {
            let images = if from_noise {
                Vec::new()
            } else {
                inputs.next(studio, self.loader, self.device)?
            };
            let seed = |index: usize| Seed::new((subject + index) as u64);
            studio.make(
                (each, &seed),
                &images,
                &|done| gauge(subject as f64 + done),
                &mut |studio, _, picture| traces.add(studio, picture),
            )?;
        }
        traces.flush(studio)
    }

    fn compare(
        &self,
        studio: &mut Studio,
        patches: Option<(Patches, Patches)>,
        features: Option<(Spool<f32>, Spool<f32>)>,
        scores: &mut Scores,
    ) -> Result<()> {
        let for_features = features
            .as_ref()
            .map_or(0, |(real, generated)| distances::workspace([real, generated]));
        studio.persist("comparing the pictures", |device| {
            Ok(device.reserve_on_host(for_features.max(swd::WORKSPACE))?)
        })?;
        if studio.is_brief {
            return Ok(());
        }
        if let Some((real, generated)) = &patches {
            scores.swd_levels = swd::by_level([real, generated])?;
            scores.swd =
                Some(scores.swd_levels.values().sum::<f64>() / scores.swd_levels.len() as f64);
        }
        if let Some((real, generated)) = &features {
            let wanted = |metric| self.settings.metrics.contains(&metric);
            scores.fid =
                wanted(Metric::Fid).then(|| distances::frechet([real, generated])).transpose()?;
            scores.kid =
                wanted(Metric::Kid).then(|| distances::kernel([real, generated])).transpose()?;
        }
        Ok(())
    }
}

impl Traces<'_> {
    fn add(&mut self, studio: &mut Studio, picture: Bitmap) -> Result<()> {
        if let Some(patches) = &mut self.patches {
            studio.persist("taking a picture's patches", |device| patches.add(&picture, device))?;
        }
        let batch = batch_for(picture.size()).min(INCEPTION_BATCH);
        self.waiting.extend(self.features.is_some().then_some(picture));
        if self.waiting.len() >= batch { self.flush(studio) } else { Ok(()) }
    }

    fn flush(&mut self, studio: &mut Studio) -> Result<()> {
        let pictures = std::mem::take(&mut self.waiting);
        match &mut self.features {
            Some((network, features)) if !pictures.is_empty() => {
                features.append(&network.describe(studio, &pictures)?)
            }
            _ => Ok(()),
        }
    }
}
