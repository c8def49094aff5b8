//! One iteration: the discriminator's update, then the generator's against the new discriminator.

use gantrain_data::{BatchRequest, ImageBatch};
use gantrain_device::Result;
use gantrain_engine::nn::{self, Chain};
use gantrain_engine::{Attempt, ChunkedTensor, ModelSpec, Pass, SAMPLE, Update};
use gantrain_host::random::RngKey;

use super::{Loss, PenaltyPoint, Pix2pix};
use crate::translation::{Discriminator, Generator, Settings, with_sides};
use crate::{
    DISCRIMINATOR, GENERATOR, GeneratorInfo, ImageSink, Planes, Preview, SampleOptions,
    SampleRequest, Stage,
};

/// Added to each element of the gradient, as in the reference.
const PENALTY_OFFSET: f64 = 1e-16;

/// What a step is computed from.
#[derive(Clone, Copy)]
pub struct Draws<'e> {
    pub condition: Planes<'e>,
    pub target: Planes<'e>,
    pub dropout: RngKey,
    /// The real image's share of each point of the penalty.
    pub mix: &'e dyn Fn(usize) -> f64,
}

pub struct Networks<'s> {
    settings: &'s Settings,
    loss: &'s Loss,
    finished_epochs: u64,
    generator: Generator,
    discriminator: Discriminator,
}

impl<'s> Networks<'s> {
    pub(super) fn new(Pix2pix { settings, loss }: &'s Pix2pix, finished_epochs: u64) -> Self {
        let model = &settings.model;
        let generator =
            Generator::new(settings, "G", [model.input_channels, model.output_channels]);
        let discriminator =
            Discriminator::new(settings, "D", model.input_channels + model.output_channels);
        Self { settings, loss, finished_epochs, generator, discriminator }
    }

    pub fn update_discriminator(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        let per_sample = self.settings.is_per_sample();
        let fake = self.fakes(attempt, draws)?;
        attempt.pass(DISCRIMINATOR, |pass| {
            pass.each_chunk(per_sample, |pass| {
                let fake = pass.adopt(fake.clone())?;
                self.judge(pass, draws, fake, ("pred_fake", "D_fake"), false, 0.5)
            })?;
            pass.each_chunk(per_sample, |pass| {
                self.judge(
                    pass,
                    draws,
                    draws.target.input(pass)?,
                    ("pred_real", "D_real"),
                    true,
                    0.5,
                )
            })
        })?;
        if self.loss.penalty_weight > 0.0 { self.penalise(attempt, draws, fake) } else { Ok(()) }
    }

    /// The reference runs its generator once in a step. Here the generator's update repeats it,
    /// with the same dropout, and advances the statistics there.
    pub fn fakes(&self, attempt: &mut Attempt, draws: Draws) -> Result<ChunkedTensor> {
        let [fake] = attempt.pass(DISCRIMINATOR, |pass| {
            pass.chunk_by_chunk(self.settings.is_per_sample(), |pass| {
                Ok([pass.repeating(|pass| self.translate(pass, draws))?])
            })
        })?;
        Ok(fake)
    }

    pub fn penalise(&self, attempt: &mut Attempt, draws: Draws, fake: ChunkedTensor) -> Result<()> {
        let Loss { penalty_weight, penalty_at, .. } = *self.loss;
        let share = move |sample| match penalty_at {
            PenaltyPoint::Mixed => (draws.mix)(sample),
            PenaltyPoint::Real => 1.0,
            PenaltyPoint::Fake => 0.0,
        };
        attempt.penalty_pass(|pass| {
            pass.each_chunk(self.settings.is_per_sample(), |pass| {
                let inputs = [
                    draws.condition.input(pass)?,
                    draws.target.input(pass)?,
                    pass.adopt(fake.clone())?,
                ];
                let [points] = pass.per_sample(inputs, move |tape, [condition, real, fake]| {
                    let mixed = nn::mix(tape, real, fake, share)?;
                    Ok([nn::concat_channels(tape, condition, mixed)?])
                })?;
                pass.penalise(
                    points,
                    |pass, pairs| self.discriminator.scores(pass, pairs),
                    |tape, gradient| {
                        let squares = nn::squared_norms(tape, gradient, PENALTY_OFFSET)?;
                        nn::term(tape, &squares.into(), move |squares| {
                            (nn::sqrt(squares) - 1.0).square() * penalty_weight
                        })
                    },
                )
            })
        })
    }

    pub fn update_generator(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        attempt.pass(GENERATOR, |pass| {
            pass.each_chunk(self.settings.is_per_sample(), |pass| {
                let fake = self.translate(pass, draws)?;
                pass.minimise([fake.clone(), draws.target.input(pass)?], |tape, [fake, real]| {
                    Ok([("G_L1", nn::mean_absolute_error(tape, fake, real, self.loss.l1_weight)?)])
                })?;
                self.judge(pass, draws, fake, ("pred_fake", "G_GAN"), true, 1.0)
            })
        })
    }

    pub fn translate<'a>(&'a self, pass: &mut Pass<'a>, draws: Draws) -> Result<ChunkedTensor> {
        let fake = self.generator.forward(pass, draws.condition.input(pass)?, draws.dropout)?;
        pass.observe("fake_B", &fake);
        Ok(fake)
    }

    /// The names are of the scores and of the loss.
    fn judge<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        draws: Draws,
        image: ChunkedTensor,
        names: (&'static str, &'static str),
        as_real: bool,
        weight: f64,
    ) -> Result<()> {
        let pairs = Chain::from(draws.condition.input(pass)?)
            .merge(pass, image.into(), nn::concat_channels)?
            .run(pass)?;
        let scores = self.discriminator.scores(pass, pairs)?;
        pass.observe(names.0, &scores);
        pass.minimise_weighted(weight, [scores], |tape, [scores]| {
            Ok([(names.1, self.loss.gan_mode.loss(tape, &scores, as_real)?)])
        })
    }
}

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        self.settings.stage_name()
    }

    fn layout(&self) -> ModelSpec {
        let adam = self.settings.adam(self.finished_epochs);
        ModelSpec {
            params: [&self.generator.params[..], &self.discriminator.params].concat(),
            updates: vec![
                Update::new(DISCRIMINATOR, "D.", adam),
                Update::new(GENERATOR, "G.", adam),
            ],
            optimizer_resets: 0,
        }
    }

    fn request(&self, images_seen: u64) -> BatchRequest {
        self.settings.request(images_seen)
    }

    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
        let update =
            if name == DISCRIMINATOR { Self::update_discriminator } else { Self::update_generator };
        let mix = |sample| key.named("mix").at(sample).uniform();
        with_sides(images, |[condition, target]| {
            update(
                self,
                attempt,
                Draws { condition, target, dropout: key.named("dropout"), mix: &mix },
            )
        })
    }

    /// The condition, the translation and the target.
    fn preview(&self, count: usize) -> Preview {
        let model = &self.settings.model;
        Preview {
            request: Some(self.settings.preview_request(count)),
            strip: vec![model.input_channels, model.output_channels, model.output_channels],
        }
    }

    fn generation(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        choices.check(false, false)?;
        let model = &self.settings.model;
        Ok(GeneratorInfo::translating("G.", [model.input_channels, model.output_channels], 0))
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        self.generator.generate(attempt, sample_request, sink)
    }

    /// As in the paper, dropout stays on.
    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        with_sides(images.expect("the preview asks for images"), |[condition, target]| {
            attempt.pass(SAMPLE, |pass| {
                pass.each_chunk(true, |pass| {
                    let input = condition.input(pass)?;
                    let strip = [
                        input.clone(),
                        self.generator.forward(pass, input, key)?,
                        target.input(pass)?,
                    ];
                    strip.iter().enumerate().try_for_each(|(place, batch)| {
                        pass.show(batch, |value| sink.set_next(place, value))
                    })
                })
            })
        })
    }
}
