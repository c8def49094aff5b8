//! The usual protocol: the images of seeds 0, 1, 2 and so on against real ones, and each pair's
//! translation against its target.

use anyhow::Result;
use gantrain_config::MOST_IMAGES;
use gantrain_host::error::bad_input;
use gantrain_recipe::{Inputs, Seed};

use super::{EvalSamples, Scoring};
use crate::Evaluation;
use crate::measures::Side;
use crate::pipeline::batch_for;

impl Scoring<'_, '_> {
    pub(super) fn pooled(&mut self, dims: [usize; 3]) -> Result<()> {
        let Evaluation { settings, on_progress, .. } = self.evaluation;
        self.scores.count = Some(settings.count).filter(|&count| count < MOST_IMAGES);
        let for_memory = batch_for([dims[1], dims[2]]).max(settings.neighbours + 1);
        let count =
            settings.count.min(if self.pipeline.memory_only { for_memory } else { usize::MAX });
        let [has_pairs, has_sets] = self.evaluation.kinds();
        let of_sets = f64::from(has_sets) / (f64::from(has_sets) + f64::from(has_pairs));
        if has_sets {
            self.sets(dims, count, &|share| on_progress(share * of_sets))?;
        }
        if has_pairs {
            self.pairs(count, &|share| on_progress(of_sets + share * (1.0 - of_sets)))?;
        }
        Ok(())
    }

    fn sets(&mut self, dims: [usize; 3], count: usize, on_progress: &dyn Fn(f64)) -> Result<()> {
        let Self {
            evaluation: Evaluation { device, .. },
            pipeline,
            loader,
            ranks,
            measures,
            scores,
        } = self;
        let generator = pipeline.generator;
        let mut reals = EvalSamples::of_reals(pipeline, loader, count);
        let mut inputs = EvalSamples::of_inputs(pipeline, loader);
        let from_noise = generator.inputs == Inputs::None;
        let repeats_itself = !from_noise && !generator.has_latent && generator.variations == 1;
        scores.real = count.min(reals.different);
        scores.generated = if repeats_itself { count.min(inputs.different) } else { count };

        let own_real = ranks.rank().share(scores.real);
        // A batch from noise stays whole, since its images may depend on each other.
        let batch = pipeline.batch_size();
        let batches = ranks.rank().share(scores.generated.div_ceil(batch));
        let [first, end] =
            [batches.start, batches.end].map(|own| scores.generated.min(own * batch));
        let total = (own_real.len() + end - first) as f64;
        measures.expect_sets(dims, [scores.real, scores.generated], [own_real.start, first])?;

        reals.skip(own_real.start, loader);
        for done in 1..=own_real.len() {
            let image = reals.next(pipeline, loader, device)?.remove(0);
            measures.add(&mut pipeline.runner(), Side::Real, image)?;
            on_progress(done as f64 / total);
        }
        measures.flush(&mut pipeline.runner(), Side::Real)?;

        let (subjects, each) = if from_noise { (1, end - first) } else { (end - first, 1) };
        inputs.skip(if from_noise { 0 } else { first }, loader);
        // A split is translated as `gantrain sample` does it, all with one seed.
        let is_split = scores.split.is_some();
        for subject in 0..subjects {
            let images =
                if from_noise { Vec::new() } else { inputs.next(pipeline, loader, device)? };
            let seed =
                |index| Seed::new(if is_split { 0 } else { (first + subject + index) as u64 });
            pipeline.make(
                (each, &seed),
                &images,
                &|done| on_progress(((own_real.len() + subject) as f64 + done) / total),
                &mut |pipeline, _, image| {
                    measures.add(&mut pipeline.runner(), Side::Generated, image)
                },
            )?;
        }
        measures.flush(&mut pipeline.runner(), Side::Generated)
    }

    fn pairs(&mut self, count: usize, on_progress: &dyn Fn(f64)) -> Result<()> {
        let Self {
            evaluation: Evaluation { device, .. },
            pipeline,
            loader,
            ranks,
            measures,
            scores,
        } = self;
        let generator = pipeline.generator;
        let mut pairs = EvalSamples::of_pairs(pipeline, loader);
        scores.pairs = count.min(pairs.different);
        let own = ranks.rank().share(scores.pairs);
        pairs.skip(own.start, loader);
        for done in 1..=own.len() {
            let name = pairs.next_name(loader);
            let pair = pairs.next(pipeline, loader, device)?;
            let (inputs, target) =
                (&pair[generator.input_parts.clone()], &pair[generator.real_part]);
            if done == 1 {
                scores.pair_size = format!("{}x{}", target.dims[2], target.dims[1]);
            }
            if pipeline.dims_for(inputs) != target.dims {
                return Err(bad_input!(
                    "{} and its target differ in size, so their pixels cannot be compared",
                    name.display()
                ));
            }
            pipeline.make((1, &|_| Seed::new(0)), inputs, &drop, &mut |pipeline, _, image| {
                measures.add_pair(&mut pipeline.runner(), [&image, target])
            })?;
            on_progress(done as f64 / own.len() as f64);
        }
        Ok(())
    }
}
