//! Measures how close generated images are to real ones, in memory that does not grow with their
//! number.

mod disk_buffer;
mod distances;
mod draws;
mod inception;
mod inception_file;
pub mod pipeline;
mod pyramid;
mod swd;
#[cfg(test)]
mod tests;

use gantrain_host::HostMemory;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use crate::pipeline::{Pipeline, batch_for};
use disk_buffer::DiskBuffer;
pub use draws::EvalSamples;
use gantrain_config::{Eval, Metric};
use gantrain_data::{ChwImage, Loader};
use gantrain_device::{Device, Ranks};
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_recipe::{Inputs, Seed};
use inception::Inception;
pub use inception_file::InceptionFile;
use swd::Patches;

const INCEPTION_BATCH: usize = 32;

/// A line of `eval.jsonl`.
#[derive(Default, Serialize)]
pub struct Scores {
    pub step: u64,
    /// The sampling options, such as a direction or a tag.
    pub task: String,
    /// The pictures' size, width by height. Only scores at one size are comparable.
    pub size: String,
    pub generated: usize,
    pub real: usize,
    pub held_out: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swd: Option<f64>,
    /// SWD for each level of the pyramid, keyed by its shorter side.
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
    /// Set if the metrics include FID or KID.
    pub inception: Option<&'e InceptionFile>,
    pub loader: &'e mut Loader,
    /// The real device, even when the executor's is a meta device.
    pub device: &'e Device,
    /// Called with the share of the images that is done.
    pub on_progress: &'e dyn Fn(f64),
}

/// What the metrics keep of a set of images: SWD patches and Inception features.
struct SetFeatures<'t> {
    patches: Option<Patches>,
    features: Option<(&'t Inception, DiskBuffer<f32>)>,
    waiting: Vec<ChwImage>,
}

impl Evaluation<'_> {
    /// Scores the images of seeds 0, 1, 2 and so on. A `memory_only` pipeline only takes the
    /// memory, and gives no scores. With several ranks each takes its share of the images, on a
    /// pipeline that works alone, and only the leader gets scores.
    pub fn run(mut self, pipeline: &mut Pipeline) -> Result<Scores> {
        let generator = pipeline.generator;
        let first = EvalSamples::of_reals(pipeline, self.loader, 0).next(
            pipeline,
            self.loader,
            self.device,
        )?;
        // Without a crop, the pictures' size is the data's own.
        let size = first[0].size();
        pipeline.keeps_floats = first[0].is_float;
        drop(first);
        let inception = self
            .inception
            .map(|file| {
                pipeline.retry("holding the Inception network", |device| {
                    Inception::load(&file.weights, device)
                })
            })
            .transpose()?;
        let count = if pipeline.memory_only {
            self.settings.count.min(batch_for(size).max(2))
        } else {
            self.settings.count
        };

        let mut reals = EvalSamples::of_reals(pipeline, self.loader, count);
        let inputs = EvalSamples::of_inputs(pipeline, self.loader);
        let repeats_itself =
            generator.inputs != Inputs::None && !generator.has_latent && generator.variations == 1;
        let real = count.min(reals.different);
        let generated = if repeats_itself { count.min(inputs.different) } else { count };
        if real.min(generated) < 2 && self.settings.needs_inception() {
            return Err(bad_input!(
                "FID and KID need at least 2 images to compare with, and the data has 1; give more with --data"
            ));
        }
        let alone = Ranks::alone();
        let ranks = if pipeline.memory_only { &alone } else { self.device.ranks() };
        let own_real = ranks.rank().share(real);
        // A batch from noise stays whole, since its images may depend on each other.
        let batch = pipeline.batch_size();
        let batches = ranks.rank().share(generated.div_ceil(batch));
        let own_generated =
            generated.min(batches.start * batch)..generated.min(batches.end * batch);
        let on_progress = self.on_progress;
        let total = (own_real.len() + own_generated.len()) as f64;

        let network = inception.as_ref();
        let mut of_real = self.new_features(pipeline, size, network, "real", own_real.start)?;
        reals.skip(own_real.start, self.loader);
        for done in 1..=own_real.len() {
            let image = reals.next(pipeline, self.loader, self.device)?.remove(0);
            of_real.add(pipeline, image)?;
            on_progress(done as f64 / total);
        }
        of_real.flush(pipeline)?;
        let mut of_generated =
            self.new_features(pipeline, size, network, "generated", own_generated.start)?;
        self.generate(pipeline, inputs, own_generated, &mut of_generated, &|done| {
            on_progress((own_real.len() as f64 + done) / total)
        })?;

        let [(real_patches, real_features), (patches, features)] = [of_real, of_generated]
            .map(|collected| (collected.patches, collected.features.map(|(_, features)| features)));
        drop(inception);
        let mut scores = Scores {
            step: pipeline.step,
            task: pipeline.options.describe(),
            size: format!("{}x{}", size[1], size[0]),
            generated,
            real,
            held_out: reals.is_held_out,
            standard_inception: self.inception.map(|file| file.is_standard),
            ..Scores::default()
        };
        self.compare(
            pipeline,
            ranks,
            real_patches.zip(patches),
            real_features.zip(features),
            &mut scores,
        )?;
        ranks.patiently(|| ranks.barrier("scores"))?;
        Ok(scores)
    }

    fn new_features<'t>(
        &self,
        pipeline: &Pipeline,
        size: [usize; 2],
        inception: Option<&'t Inception>,
        set: &str,
        skipped: usize,
    ) -> Result<SetFeatures<'t>> {
        let channels = pipeline.generator.channels;
        let patches = self
            .settings
            .metrics
            .contains(&Metric::Swd)
            .then(|| Patches::new(size, channels, RngKey::new(0).named(set), self.device));
        let features = inception.map(|network| {
            DiskBuffer::new(network.features(), self.device)
                .map(|disk_buffer| (network, disk_buffer))
        });
        Ok(SetFeatures {
            patches: patches.transpose()?.map(|patches| patches.after(skipped)),
            features: features.transpose()?,
            waiting: Vec::new(),
        })
    }

    fn generate(
        &mut self,
        pipeline: &mut Pipeline,
        mut inputs: EvalSamples,
        seeds: Range<usize>,
        collected: &mut SetFeatures,
        on_progress: &dyn Fn(f64),
    ) -> Result<()> {
        let from_noise = pipeline.generator.inputs == Inputs::None;
        let (subjects, each) = if from_noise { (1, seeds.len()) } else { (seeds.len(), 1) };
        inputs.skip(if from_noise { 0 } else { seeds.start }, self.loader);
        for subject in 0..subjects {
            let images = if from_noise {
                Vec::new()
            } else {
                inputs.next(pipeline, self.loader, self.device)?
            };
            let seed = |index: usize| Seed::new((seeds.start + subject + index) as u64);
            pipeline.make(
                (each, &seed),
                &images,
                &|done| on_progress(subject as f64 + done),
                &mut |pipeline, _, image| collected.add(pipeline, image),
            )?;
        }
        collected.flush(pipeline)
    }

    fn compare(
        &self,
        pipeline: &mut Pipeline,
        ranks: &Ranks,
        mut patches: Option<(Patches, Patches)>,
        mut features: Option<(DiskBuffer<f32>, DiskBuffer<f32>)>,
        scores: &mut Scores,
    ) -> Result<()> {
        let reserve = |pipeline: &mut Pipeline, bytes: u64| {
            pipeline.retry("comparing the pictures", |device| Ok(device.reserve_on_host(bytes)?))
        };
        if ranks.is_connected() {
            reserve(pipeline, swd::WORKSPACE)?;
            patches
                .iter_mut()
                .try_for_each(|(a, b)| a.gather(ranks).and_then(|()| b.gather(ranks)))?;
            features
                .iter_mut()
                .try_for_each(|(a, b)| a.gather(ranks).and_then(|()| b.gather(ranks)))?;
        }
        if !ranks.rank().is_leader() {
            return Ok(());
        }
        let for_features = features
            .as_ref()
            .map_or(0, |(real, generated)| distances::workspace([real, generated]));
        reserve(pipeline, for_features.max(swd::WORKSPACE))?;
        if pipeline.memory_only {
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

impl SetFeatures<'_> {
    fn add(&mut self, pipeline: &mut Pipeline, image: ChwImage) -> Result<()> {
        if let Some(patches) = &mut self.patches {
            pipeline.retry("taking a picture's patches", |device| patches.add(&image, device))?;
        }
        let batch = batch_for(image.size()).min(INCEPTION_BATCH);
        self.waiting.extend(self.features.is_some().then_some(image));
        if self.waiting.len() >= batch { self.flush(pipeline) } else { Ok(()) }
    }

    fn flush(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let images = std::mem::take(&mut self.waiting);
        match &mut self.features {
            Some((network, features)) if !images.is_empty() => {
                features.append(&network.describe(pipeline, &images)?)
            }
            _ => Ok(()),
        }
    }
}
