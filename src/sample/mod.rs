//! Makes the pictures that `gantrain sample` is asked for.

mod output;
mod seeds;
mod stream;

use std::path::PathBuf;

use anyhow::Result;

use crate::data::{Bitmap, Canvas, Files, Loader, Resize, Shape};
use crate::error::bad_input;
use crate::eval::Draws;
use crate::fit::DoesNotFit;
use crate::models::Inputs;
use crate::studio::Studio;
pub use output::Output;
pub use seeds::{SeedRange, Seeds};
pub use stream::{FrameSize, stream};

/// What pictures start from.
pub enum Origin<'o> {
    Noise,
    /// With whether to resize them as training does.
    Files(&'o Files, bool),
    /// So many samples of the run's own data.
    Data(&'o mut Loader, usize),
}

/// The inputs of some pictures, and the name to give those.
struct Subject {
    name: PathBuf,
    inputs: Vec<Bitmap>,
}

pub struct Order<'o> {
    pub origin: Origin<'o>,
    pub seeds: &'o Seeds,
    pub gauge: &'o dyn Fn(f64),
    pub warn: &'o dyn Fn(&str),
}

/// The shape that the generator takes a user's image in.
pub fn shape_for(studio: &Studio, as_in_training: bool) -> Shape {
    let shape = studio.stage.example().shape;
    match studio.generation.inputs {
        Inputs::Image(channels) if !as_in_training => {
            Shape { channels, resize: Resize::Whole(Canvas::Original), ..shape }
        }
        _ => shape,
    }
}

impl Order<'_> {
    /// Returns how many pictures it made.
    pub fn fill(mut self, studio: &mut Studio, output: &mut Output) -> Result<usize> {
        let (seeds, gauge, mut made) = (self.seeds, self.gauge, 0);
        let subjects = match &self.origin {
            Origin::Files(files, _) if studio.generation.inputs != Inputs::Episode => {
                files.iter().count()
            }
            Origin::Data(_, count) => *count,
            _ => 1,
        };
        output.expect(subjects, seeds);
        self.for_each_subject(studio, &mut |studio, subject| {
            output.begin(studio, &subject)?;
            let gauge = |done: f64| gauge((made as f64 + done) / (subjects * seeds.len()) as f64);
            let pictures = studio.make(
                (seeds.len(), &|index| seeds.at(index)),
                &subject.inputs,
                &gauge,
                &mut |studio, index, picture| output.put(studio, &seeds.name(index), picture),
            );
            pictures.map_err(|error| match &subject.inputs[..] {
                [image] if error.is::<DoesNotFit>() => error.context(format!(
                    "{} is {}x{}, and a smaller image or --resize would need less",
                    subject.name.display(),
                    image.dims[2],
                    image.dims[1]
                )),
                _ => error,
            })?;
            output.remove_stale(seeds.later_names());
            made += seeds.len();
            Ok(())
        })?;
        if made == 0 {
            return Err(bad_input!(
                "--input has no image that can be decoded; give PNG or JPEG files, or a folder of them"
            ));
        }
        output.finish(studio).map(|()| made)
    }

    fn for_each_subject(
        &mut self,
        studio: &mut Studio,
        visit: &mut dyn FnMut(&mut Studio, Subject) -> Result<()>,
    ) -> Result<()> {
        match &mut self.origin {
            Origin::Noise => visit(studio, Subject { name: PathBuf::new(), inputs: Vec::new() }),
            Origin::Data(loader, count) => {
                let (mut draws, device) =
                    (Draws::of_inputs(studio, loader), studio.executor.device().clone());
                (0..*count).try_for_each(|example| {
                    let inputs = draws.next(studio, loader, &device)?;
                    visit(
                        studio,
                        Subject { name: format!("example-{example:04}.png").into(), inputs },
                    )
                })
            }
            Origin::Files(files, _) if studio.generation.inputs == Inputs::Episode => {
                let shape = shape_for(studio, true);
                let inputs: Vec<_> = studio.persist("holding the input images", |device| {
                    files.iter().map(|file| file.read_sound(shape, device)).collect()
                })?;
                if inputs.len() < 2 {
                    return Err(bad_input!(
                        "LoFGAN fuses images of one class, so --input needs at least 2, and it has {}",
                        inputs.len()
                    ));
                }
                visit(studio, Subject { name: PathBuf::new(), inputs })
            }
            &mut Origin::Files(files, resizes) => files.iter().try_for_each(|file| {
                let shape = shape_for(studio, resizes);
                match studio
                    .persist("decoding an input image", |device| file.read(shape, device))?
                {
                    Ok(image) => {
                        visit(studio, Subject { name: file.relative(), inputs: vec![image] })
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
