//! Generates the images that `gantrain sample` is asked for.

mod format;
mod output;
mod seeds;
mod shared;
mod stream;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use gantrain_data::{ChwImage, Files, Loader, Ranges, Rendering, Resize, ResizeTo, Shape};
use gantrain_device::Ranks;
use gantrain_eval::pipeline::Pipeline;
use gantrain_eval::{EvalSamples, UnseenClass};
use gantrain_host::error::bad_input;
use gantrain_recipe::{Inputs, Seed};

pub use format::{Encoding, Format};
pub use output::Output;
pub use seeds::{SeedRange, Seeds};
use shared::Rounds;
pub use stream::{FrameSize, stream};

/// What the generator starts from.
pub enum SampleSource<'o> {
    Noise,
    /// Input files, and whether to resize them as training does.
    Files(&'o Files, bool),
    /// This many samples of the run's own data, or all of a split.
    Data(&'o mut Loader, Option<usize>),
    /// The episodes of the few-shot protocol, so many for each class.
    Unseen(&'o mut Loader, Vec<UnseenClass>, usize),
}

/// One set of inputs to the generator, and the name for its outputs.
struct Subject {
    name: PathBuf,
    inputs: Vec<ChwImage>,
    /// It replaces the job's.
    seed: Option<Seed>,
}

pub struct SampleJob<'o> {
    pub origin: SampleSource<'o>,
    pub seeds: &'o Seeds,
    pub ranges: Ranges,
    /// Whether the generator was trained on pairs, which an input might be.
    pub is_paired: bool,
    pub on_progress: &'o dyn Fn(f64),
    pub warn: &'o dyn Fn(&str),
    /// The ranks that share the work. The pipeline itself works alone.
    pub ranks: &'o Ranks,
}

/// The shape that the generator takes a user's image in.
pub fn shape_for(pipeline: &Pipeline, as_in_training: bool) -> Shape {
    let shape = pipeline.stage.example().shape;
    match pipeline.generator.inputs {
        Inputs::Image(channels) if !as_in_training => {
            Shape { channels, resize: Resize::Whole(ResizeTo::Original), ..shape }
        }
        _ => shape,
    }
}

/// No sample of a split comes twice.
fn examples(pipeline: &Pipeline, loader: &Loader, wanted: Option<usize>) -> usize {
    let all = EvalSamples::of_inputs(pipeline, loader).different;
    wanted.filter(|&count| loader.options().split.is_none() || count < all).unwrap_or(all)
}

impl SampleJob<'_> {
    /// Generates the images into `output`, and returns how many.
    pub fn fill(mut self, pipeline: &mut Pipeline, output: &mut Output) -> Result<usize> {
        let seeds = self.seeds;
        let on_progress = self.on_progress;
        let mut made = 0;
        let subjects = match &self.origin {
            SampleSource::Files(files, _) if pipeline.generator.inputs != Inputs::Episode => {
                files.iter().count()
            }
            SampleSource::Data(loader, count) => examples(pipeline, loader, *count),
            SampleSource::Unseen(_, classes, each) => classes.len() * each,
            _ => 1,
        };
        output.expect(subjects, seeds)?;
        pipeline.keeps_floats = output.needs_floats();
        let (ranks, total) = (self.ranks, (subjects * seeds.len()) as f64);
        let mut rounds = Rounds::new(ranks, seeds, output);
        self.for_each_subject(pipeline, &mut |pipeline, subject| {
            let before = made as f64;
            made += seeds.len();
            rounds.add(pipeline, subject, &|done| on_progress((before + done) / total))
        })?;
        rounds.flush(pipeline, &drop)?;
        if made == 0 {
            return Err(bad_input!(
                "--input has no image that can be decoded; give PNG or JPEG files, or a folder of them"
            ));
        }
        if ranks.rank().is_leader() {
            output.finish(pipeline)?;
        }
        Ok(made)
    }

    fn for_each_subject(
        &mut self,
        pipeline: &mut Pipeline,
        visit: &mut dyn FnMut(&mut Pipeline, Subject) -> Result<()>,
    ) -> Result<()> {
        let range = self.ranges.of_part(pipeline.generator.input_parts.start);
        let mut warned = BTreeSet::new();
        match &mut self.origin {
            SampleSource::Noise => {
                visit(pipeline, Subject { name: PathBuf::new(), inputs: Vec::new(), seed: None })
            }
            SampleSource::Data(loader, count) => {
                let mut samples = EvalSamples::of_inputs(pipeline, loader);
                let device = pipeline.executor.device().clone();
                (0..examples(pipeline, loader, *count)).try_for_each(|example| {
                    let name = match loader.options().split {
                        Some(_) => samples.next_name(loader),
                        None => format!("example-{example:04}.png").into(),
                    };
                    let inputs = samples.next(pipeline, loader, &device)?;
                    visit(pipeline, Subject { name, inputs, seed: None })
                })
            }
            SampleSource::Unseen(loader, classes, each) => {
                let device = pipeline.executor.device().clone();
                (0..classes.len() * *each).try_for_each(|index| {
                    let (class, number) = (index / *each, index % *each);
                    let (inputs, seed) = classes[class].episode(pipeline, loader, number, &device)?;
                    let name = format!("{class}_{number:03}.png").into();
                    visit(pipeline, Subject { name, inputs, seed: Some(seed) })
                })
            }
            SampleSource::Files(files, _) if pipeline.generator.inputs == Inputs::Episode => {
                let rendering = Rendering { shape: shape_for(pipeline, true), range };
                let inputs: Vec<_> = pipeline.retry("holding the input images", |device| {
                    files.iter().map(|file| file.read_required(rendering, device)).collect()
                })?;
                if inputs.len() < 2 {
                    return Err(bad_input!(
                        "LoFGAN fuses images of one class, so --input needs at least 2, and it has {}",
                        inputs.len()
                    ));
                }
                visit(pipeline, Subject { name: PathBuf::new(), inputs, seed: None })
            }
            &mut SampleSource::Files(files, resizes) => files.iter().try_for_each(|file| {
                let rendering = Rendering { shape: shape_for(pipeline, resizes), range };
                match pipeline
                    .retry("decoding an input image", |device| file.read(rendering, device))?
                {
                    Ok(input) => {
                        let name = file.path().display().to_string();
                        if let Some(remark) = input.remark.filter(|&own| warned.insert(Some(own))) {
                            (self.warn)(&remark.warning(&name));
                        }
                        if self.is_paired && input.looks_like_a_pair && warned.insert(None) {
                            (self.warn)(&format!("WARNING: {name} is twice as wide as high. If it holds a pair side by side, add --pairs"));
                        }
                        visit(pipeline, Subject { name: file.relative(), inputs: vec![input.image], seed: None })
                    }
                    Err(problem) => {
                        (self.warn)(&format!("WARNING: skipping an image: {problem}"));
                        Ok(())
                    }
                }
            }),
        }
    }
}
