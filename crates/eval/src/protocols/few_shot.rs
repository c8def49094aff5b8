//! LoFGAN's protocol. Each unseen class is split at random into a few inputs and the rest. Episodes
//! are drawn from the first, and real images from the second, both with replacement.

use anyhow::Result;
use gantrain_config::{Eval, Metric};
use gantrain_data::{ChwImage, Dataset, Loader};
use gantrain_device::Device;
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_recipe::Seed;

use super::Scoring;
use crate::Evaluation;
use crate::measures::Side;
use crate::networks::Diversity;
use crate::pipeline::Pipeline;
use crate::scores::FewShot;

fn class_sizes(settings: &Eval, dataset: &Dataset) -> Result<Vec<usize>> {
    let sizes = dataset.held_out_sizes();
    match sizes.iter().min() {
        None => Err(bad_input!(
            "the few-shot protocol needs classes that did not train, and the data has none beyond `model.classes`. Give data with more classes, or choose the protocol \"pooled\""
        )),
        Some(&fewest) if fewest <= settings.support => Err(bad_input!(
            "an unseen class has {fewest} images, and the few-shot protocol takes {} as inputs and needs more to compare with. Lower `eval.support`",
            settings.support
        )),
        Some(_) => Ok(sizes),
    }
}

/// One unseen class. Nothing depends on `train.seed`, so all runs on this data get the same episodes.
pub struct UnseenClass {
    index: usize,
    size: u64,
    support: u64,
    per_class: usize,
}

impl UnseenClass {
    pub fn all(settings: &Eval, dataset: &Dataset) -> Result<Vec<Self>> {
        let &Eval { support, per_class, .. } = settings;
        let class =
            |(index, size)| Self { index, size: size as u64, support: support as u64, per_class };
        Ok(class_sizes(settings, dataset)?.into_iter().enumerate().map(class).collect())
    }

    fn key(&self, purpose: &str) -> RngKey {
        RngKey::new(0).named("few-shot").at(self.index).named(purpose)
    }

    /// The first `support` places are the inputs.
    fn load(
        &self,
        pipeline: &mut Pipeline,
        loader: &mut Loader,
        place: u64,
        device: &Device,
    ) -> Result<ChwImage> {
        let (member, request) =
            (self.key("split").shuffle(place, self.size), pipeline.stage.example());
        pipeline.retry("loading an image", |_| {
            loader.load_member(request, self.index, member as usize, device)
        })
    }

    fn real(
        &self,
        pipeline: &mut Pipeline,
        loader: &mut Loader,
        number: usize,
        device: &Device,
    ) -> Result<ChwImage> {
        let place = self.support + self.key("real").at(number).below(self.size - self.support);
        self.load(pipeline, loader, place, device)
    }

    /// The inputs and the seed of one of the class's generated images.
    pub fn episode(
        &self,
        pipeline: &mut Pipeline,
        loader: &mut Loader,
        number: usize,
        device: &Device,
    ) -> Result<(Vec<ChwImage>, Seed)> {
        let shots = pipeline.generator.input_parts.clone();
        let places = shots.map(|shot| self.key("inputs").at(number).at(shot).below(self.support));
        let inputs = places.map(|place| self.load(pipeline, loader, place, device));
        Ok((
            inputs.collect::<Result<_>>()?,
            Seed::new((self.index * self.per_class + number) as u64),
        ))
    }
}

impl Scoring<'_, '_> {
    pub(super) fn few_shot(&mut self, dims: [usize; 3]) -> Result<()> {
        let Self { evaluation, pipeline, loader, ranks, measures, scores } = self;
        let Evaluation { settings, weights, device, on_progress, .. } = *evaluation;
        let &Eval { support, per_class, ref metrics, .. } = settings;
        let mut classes = UnseenClass::all(settings, loader.dataset())?;
        classes.truncate(if pipeline.memory_only { 1 } else { usize::MAX });
        let shots = pipeline.generator.input_parts.len();
        (scores.real, scores.generated) = (classes.len() * per_class, classes.len() * per_class);
        scores.few_shot = Some(FewShot { classes: classes.len(), support, shots });
        let own = ranks.rank().share(classes.len());
        measures.expect_sets(dims, [scores.real; 2], [own.start * per_class; 2])?;

        for (done, class) in classes[own.clone()].iter().enumerate() {
            let mut diversity = weights.lpips.as_ref().map(|(network, _)| Diversity::new(network));
            for index in 0..per_class {
                if metrics.iter().any(|&metric| metric != Metric::Lpips) {
                    let real = class.real(pipeline, loader, index, device)?;
                    measures.add(&mut pipeline.runner(), Side::Real, real)?;
                }
                let (inputs, seed) = class.episode(pipeline, loader, index, device)?;
                pipeline.make((1, &|_| seed), &inputs, &drop, &mut |pipeline, _, image| {
                    let runner = &mut pipeline.runner();
                    diversity.iter_mut().try_for_each(|own| own.add(runner, &image))?;
                    measures.add(runner, Side::Generated, image)
                })?;
                let done = done * per_class + index + 1;
                on_progress(done as f64 / (own.len() * per_class) as f64);
            }
            if let Some(diversity) = diversity {
                measures.add_diversity(diversity.finish(&mut pipeline.runner())?)?;
            }
        }
        Ok(())
    }
}
