//! Shares out batches among the ranks, a round at a time. The leader writes all images, in order.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use gantrain_data::{ChwImage, ImageBuilder};
use gantrain_device::Ranks;
use gantrain_eval::pipeline::Pipeline;
use gantrain_fit::DoesNotFit;

use super::{Output, Seeds, Subject};

pub(super) struct Rounds<'r> {
    ranks: &'r Ranks,
    seeds: &'r Seeds,
    output: &'r mut Output,
    /// Each rank's batch in this round: a subject, and some of the seeds.
    batches: Vec<(Rc<Subject>, Range<usize>)>,
}

impl<'r> Rounds<'r> {
    pub fn new(ranks: &'r Ranks, seeds: &'r Seeds, output: &'r mut Output) -> Self {
        Self { ranks, seeds, output, batches: Vec::new() }
    }

    /// `on_progress` is called with how many of this subject's images are done.
    pub fn add(
        &mut self,
        pipeline: &mut Pipeline,
        subject: Subject,
        on_progress: &dyn Fn(f64),
    ) -> Result<()> {
        let (subject, count, size) = (Rc::new(subject), self.seeds.len(), pipeline.batch_size());
        for first in (0..count).step_by(size) {
            self.batches.push((subject.clone(), first..count.min(first + size)));
            if self.batches.len() == self.ranks.rank().count {
                self.flush(pipeline, &|done| on_progress(first as f64 + done))?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self, pipeline: &mut Pipeline, on_progress: &dyn Fn(f64)) -> Result<()> {
        let Self { ranks, seeds, ref mut output, .. } = *self;
        let batches = std::mem::take(&mut self.batches);
        if !ranks.rank().is_leader() {
            return follow(pipeline, ranks, seeds, &batches);
        }
        for (owner, (subject, indices)) in batches.into_iter().enumerate() {
            if indices.start == 0 {
                output.begin(pipeline, &subject)?;
            }
            let mut put = |pipeline: &mut Pipeline, index, image| {
                output.put(pipeline, &seeds.name(index), image)
            };
            if owner == 0 {
                make(pipeline, &subject, seeds, &indices, on_progress, &mut put)?;
            }
            for index in indices.clone().filter(|_| owner > 0) {
                let (dims, is_float) = (pipeline.dims_for(&subject.inputs), pipeline.keeps_floats);
                let mut image = pipeline.retry("holding the pictures", |device| {
                    Ok(ImageBuilder::new(dims, is_float, device)?)
                })?;
                let len = ChwImage::bytes_for(dims, is_float);
                ranks.patiently(|| ranks.receive_pixels(owner, len, &mut image.pixels))?;
                put(pipeline, index, image.finish()?)?;
            }
            if indices.end == seeds.len() {
                output.remove_stale(seeds.later_names());
            }
        }
        Ok(())
    }
}

fn follow(
    pipeline: &mut Pipeline,
    ranks: &Ranks,
    seeds: &Seeds,
    batches: &[(Rc<Subject>, Range<usize>)],
) -> Result<()> {
    let mut images = Vec::new();
    if let Some((subject, indices)) = batches.get(ranks.rank().index) {
        make(pipeline, subject, seeds, indices, &drop, &mut |_, _, image| {
            images.push(image);
            Ok(())
        })?;
    }
    for (owner, (subject, indices)) in batches.iter().enumerate().skip(1) {
        let len = ChwImage::bytes_for(pipeline.dims_for(&subject.inputs), pipeline.keeps_floats);
        for place in 0..indices.len() {
            let pixels = images.get(place).map(|image| &*image.pixels);
            ranks.patiently(|| ranks.send_pixels(owner, len, pixels))?;
        }
    }
    Ok(())
}

fn make(
    pipeline: &mut Pipeline,
    Subject { name, inputs, seed }: &Subject,
    seeds: &Seeds,
    indices: &Range<usize>,
    on_progress: &dyn Fn(f64),
    take: &mut dyn FnMut(&mut Pipeline, usize, ChwImage) -> Result<()>,
) -> Result<()> {
    let seed = |index| seed.unwrap_or_else(|| seeds.at(indices.start + index));
    let made = pipeline.make(
        (indices.len(), &seed),
        inputs,
        on_progress,
        &mut |pipeline, index, image| take(pipeline, indices.start + index, image),
    );
    made.map_err(|error| match &inputs[..] {
        [image] if error.is::<DoesNotFit>() => error.context(format!(
            "{} is {}x{}, and a smaller image or --resize would need less",
            name.display(),
            image.dims[2],
            image.dims[1]
        )),
        _ => error,
    })
}
