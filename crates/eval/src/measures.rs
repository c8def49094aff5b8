//! Keeps what the metrics need of each image, on the scratch disk, and computes them at the end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Features, Metric};
use gantrain_data::ChwImage;
use gantrain_device::Ranks;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;

use crate::disk_buffer::DiskBuffer;
use crate::metrics::swd::{self, Patches};
use crate::metrics::{distances, neighbours, pixels};
use crate::networks::Inception;
use crate::pipeline::{Runner, batch_for};
use crate::{Evaluation, Scores};

const INCEPTION_BATCH: usize = 32;
/// The columns of [`Measures::means`].
const MEANS: [Metric; 3] = [Metric::Lpips, Metric::Psnr, Metric::Ssim];

const SIDES: [&str; 2] = ["real", "generated"];

#[derive(Clone, Copy)]
pub enum Side {
    Real,
    Generated,
}

/// Where the features of each side are saved.
pub fn feature_files(folder: &Path, features: Features) -> [PathBuf; 2] {
    SIDES.map(|side| folder.join(format!("{features}-{side}.npy")))
}

#[derive(Default)]
struct ImageSet {
    patches: Option<Patches>,
    features: BTreeMap<Features, DiskBuffer<f32>>,
    /// Images that have yet to go through the networks.
    waiting: Vec<ChwImage>,
}

pub struct Measures<'m> {
    evaluation: Evaluation<'m>,
    inception: Option<Inception>,
    sets: [ImageSet; 2],
    /// A row for each pair or class. A metric that it has no score for is NaN.
    means: DiskBuffer<f64>,
}

impl<'m> Measures<'m> {
    pub fn new(evaluation: Evaluation<'m>, runner: &mut Runner) -> Result<Self> {
        let load = |(file, _): &(_, _)| {
            runner.retry("holding the Inception network", |device| Inception::load(file, device))
        };
        Ok(Self {
            evaluation,
            inception: evaluation.weights.inception.as_ref().map(load).transpose()?,
            sets: Default::default(),
            means: DiskBuffer::new(MEANS.len(), evaluation.device)?,
        })
    }

    /// Prepares for two sets of `counts` images in all, of which other ranks take the first `skipped`.
    pub fn expect_sets(
        &mut self,
        [channels, size @ ..]: [usize; 3],
        counts: [usize; 2],
        skipped: [usize; 2],
    ) -> Result<()> {
        let Evaluation { settings, weights, device, .. } = self.evaluation;
        let widths = [
            self.inception.as_ref().map(|network| (Features::Inception, network.features())),
            weights.dinov2.as_ref().map(|(network, _)| (Features::Dinov2, network.features())),
        ];
        let fewest = match settings.has_precision_or_recall() {
            true => settings.neighbours + 1,
            false => 1 + usize::from(widths.iter().any(Option::is_some)),
        };
        if counts.iter().any(|&count| count < fewest) {
            return Err(bad_input!(
                "these metrics need at least {fewest} real and {fewest} generated images, and there are {} and {}; give more, raise `eval.count`, or lower `eval.neighbours`",
                counts[0],
                counts[1]
            ));
        }
        for ((set, name), skipped) in self.sets.iter_mut().zip(SIDES).zip(skipped) {
            let patches = || Patches::new(size, channels, RngKey::new(0).named(name), device);
            let patches = settings.has(Metric::Swd).then(patches).transpose()?;
            set.patches = patches.map(|patches| patches.after(skipped));
            for (features, width) in widths.into_iter().flatten() {
                set.features.insert(features, DiskBuffer::new(width, device)?);
            }
        }
        Ok(())
    }

    pub fn add(&mut self, runner: &mut Runner, side: Side, image: ChwImage) -> Result<()> {
        let set = &mut self.sets[side as usize];
        if let Some(patches) = &mut set.patches {
            runner.retry("taking a picture's patches", |device| patches.add(&image, device))?;
        }
        let batch = batch_for(image.size()).min(INCEPTION_BATCH);
        set.waiting.extend((!set.features.is_empty()).then_some(image));
        if set.waiting.len() >= batch { self.flush(runner, side) } else { Ok(()) }
    }

    pub fn flush(&mut self, runner: &mut Runner, side: Side) -> Result<()> {
        let set = &mut self.sets[side as usize];
        let images = std::mem::take(&mut set.waiting);
        for (kind, features) in set.features.iter_mut().filter(|_| !images.is_empty()) {
            features.append(&match (kind, &self.inception, &self.evaluation.weights.dinov2) {
                (Features::Inception, Some(network), _) => network.describe(runner, &images)?,
                (Features::Dinov2, _, Some((network, _))) => network.describe(runner, &images)?,
                _ => unreachable!("a set has features only of the networks that are loaded"),
            })?;
        }
        Ok(())
    }

    /// Compares an image with its target, which has the same dimensions.
    pub fn add_pair(&mut self, runner: &mut Runner, pair: [&ChwImage; 2]) -> Result<()> {
        let Evaluation { settings, weights, .. } = self.evaluation;
        let mut row = [f64::NAN; MEANS.len()];
        for (score, metric) in row.iter_mut().zip(MEANS).filter(|own| settings.has(own.1)) {
            *score = match &weights.lpips {
                Some((network, _)) if metric == Metric::Lpips => network.distance(runner, pair)?,
                _ => runner.retry("comparing the pictures", |device| match metric {
                    Metric::Psnr => pixels::psnr(pair, device),
                    _ => pixels::ssim(pair, settings.ssim_window, device),
                })?,
            };
        }
        self.means.append(&row)
    }

    pub fn add_diversity(&mut self, lpips: f64) -> Result<()> {
        self.means.append(&MEANS.map(|own| if own == Metric::Lpips { lpips } else { f64::NAN }))
    }

    /// Completes `scores`, which says what the images were.
    pub fn finish(mut self, runner: &mut Runner, ranks: &Ranks, scores: Scores) -> Result<Scores> {
        self.flush(runner, Side::Real)?;
        self.flush(runner, Side::Generated)?;
        self.inception = None;
        let mut reserve = |bytes: u64| {
            runner.retry("comparing the pictures", |device| Ok(device.reserve_on_host(bytes)?))
        };
        if ranks.is_connected() {
            reserve(swd::WORKSPACE)?;
            for ImageSet { patches, features, .. } in &mut self.sets {
                patches.iter_mut().try_for_each(|patches| patches.gather(ranks))?;
                features.values_mut().try_for_each(|features| features.gather(ranks))?;
            }
            self.means.gather(ranks)?;
        }
        let mut scores = self.described(scores);
        if ranks.rank().is_leader() {
            let has_neighbours = self.evaluation.settings.has_precision_or_recall();
            let workspaces = self.features().map(|(_, sets)| {
                distances::workspace(sets)
                    .max(u64::from(has_neighbours) * neighbours::workspace(sets))
            });
            let for_swd = u64::from(self.evaluation.settings.has(Metric::Swd)) * swd::WORKSPACE;
            reserve(workspaces.fold(for_swd, u64::max))?;
            if !runner.memory_only {
                self.compute(&mut scores)?;
            }
        }
        ranks.patiently(|| ranks.barrier("scores"))?;
        Ok(scores)
    }

    fn described(&self, scores: Scores) -> Scores {
        let Evaluation { settings, weights, .. } = self.evaluation;
        let has_neighbours = settings.has_precision_or_recall();
        Scores {
            protocol: settings.protocol,
            standard_inception: weights.has_standard_inception(),
            weights: weights.used(),
            features: has_neighbours.then_some(settings.features),
            neighbours: if has_neighbours { settings.neighbours } else { 0 },
            ssim_window: settings.has(Metric::Ssim).then_some(settings.ssim_window),
            ..scores
        }
    }

    fn features(&self) -> impl Iterator<Item = (Features, [&DiskBuffer<f32>; 2])> {
        let [real, generated] = &self.sets;
        real.features.iter().map(|(kind, real)| (*kind, [real, &generated.features[kind]]))
    }

    fn compute(&self, scores: &mut Scores) -> Result<()> {
        let Evaluation { settings, device, features_folder, .. } = self.evaluation;
        if let [Some(real), Some(generated)] = self.sets.each_ref().map(|set| set.patches.as_ref())
        {
            scores.swd_levels = swd::by_level([real, generated])?;
            let mean = scores.swd_levels.values().sum::<f64>() / scores.swd_levels.len() as f64;
            scores.set(Metric::Swd, mean);
        }
        for (kind, sets) in self.features() {
            let files = features_folder.into_iter().flat_map(|folder| feature_files(folder, kind));
            files.zip(sets).try_for_each(|(file, set)| set.save(&file))?;
            let frechet = if kind == Features::Inception { Metric::Fid } else { Metric::FdDinov2 };
            if settings.has(frechet) {
                scores.set(frechet, distances::frechet(sets)?);
            }
            if kind == Features::Inception && settings.has(Metric::Kid) {
                scores.set(Metric::Kid, distances::kernel(sets)?);
            }
            // Neither means much without the other, and both come of the same distances.
            if kind == settings.features && settings.has_precision_or_recall() {
                let [recall, precision] = neighbours::coverage(sets, settings.neighbours, device)?;
                scores.set(Metric::Precision, precision);
                scores.set(Metric::Recall, recall);
            }
        }
        let mut sums = [0.0; MEANS.len()];
        for rows in self.means.blocks(1024) {
            let block = self.means.read(rows)?;
            sums.iter_mut().zip(block.row_iter()).for_each(|(sum, row)| *sum += row.sum());
        }
        for (metric, sum) in MEANS.into_iter().zip(sums).filter(|own| settings.has(own.0)) {
            scores.set(metric, sum / self.means.rows as f64);
        }
        Ok(())
    }
}
