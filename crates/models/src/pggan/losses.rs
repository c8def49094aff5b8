//! What each update minimises.

use gantrain_device::{RawTensor, Result};
use gantrain_engine::nn::{self, term};
use gantrain_engine::{Attempt, ChunkedTensor, DualTensor, Param, Pass};

use super::discriminator::Discriminator;
use super::generator::Generator;
use super::schedule::Growth;
use super::settings::{Loss, Settings, Wasserstein};
use crate::{DISCRIMINATOR, Elements, GENERATOR, ImageSink};

pub struct Networks<'s> {
    settings: &'s Settings,
    resolution: usize,
    generator: Generator<'s>,
    discriminator: Discriminator<'s>,
}

impl<'s> Networks<'s> {
    pub fn new(settings: &'s Settings, growth: Growth) -> Self {
        Self {
            settings,
            resolution: growth.resolution,
            generator: Generator::new(settings, growth.resolution, growth.generator_fade),
            discriminator: Discriminator::new(
                settings,
                growth.resolution,
                growth.discriminator_fade,
            ),
        }
    }

    pub fn params(&self) -> Vec<Param> {
        self.generator.params().chain(self.discriminator.params()).collect()
    }

    /// The real images, with `blur` as the weight of their half-resolution copy.
    pub fn reals(
        &self,
        attempt: &mut Attempt,
        images: Elements,
        blur: Option<f64>,
    ) -> Result<ChunkedTensor> {
        attempt.pass(DISCRIMINATOR, |pass| {
            let mut real = pass
                .input([self.settings.model.channels, self.resolution, self.resolution], images)?;
            if let Some(blur) = blur {
                [real] = pass.per_sample([real], move |tape, [real]| {
                    let coarse = nn::downsample(tape, real.clone())?;
                    let coarse = nn::upsample(tape, coarse)?;
                    Ok([nn::fade(tape, real, coarse, blur)?])
                })?;
            }
            pass.observe("real", &real);
            Ok(real)
        })
    }

    pub fn judge_reals(&self, attempt: &mut Attempt, real: ChunkedTensor) -> Result<()> {
        attempt.pass(DISCRIMINATOR, |pass| {
            let scores = self.discriminator.scores(pass, real)?;
            pass.observe("d_real", &scores);
            match self.settings.loss {
                Loss::Wasserstein(Wasserstein { drift_weight, .. }) => {
                    pass.minimise([scores], |tape, [score]| {
                        Ok([
                            ("d_adv", term(tape, &score, |score| -score)?),
                            (
                                "drift",
                                term(tape, &score, move |score| score.square() * drift_weight)?,
                            ),
                        ])
                    })
                }
                Loss::LeastSquares(_) => pass.minimise([scores], |tape, [score]| {
                    Ok([("d_adv_real", term(tape, &score, |score| (score - 1.0).square())?)])
                }),
            }
        })
    }

    /// Returns the fakes and their mean score.
    pub fn judge_fakes(
        &self,
        attempt: &mut Attempt,
        latents: Elements,
    ) -> Result<(ChunkedTensor, RawTensor)> {
        attempt.pass(DISCRIMINATOR, |pass| {
            let (fake, scores) = self.fakes_and_scores(pass, latents)?;
            let mean_score = pass.mean(&scores)?;
            pass.minimise([scores], |tape, [score]| match self.settings.loss {
                Loss::Wasserstein(_) => Ok([("d_adv", score.primal)]),
                Loss::LeastSquares(_) => {
                    Ok([("d_adv_fake", term(tape, &score, |score| score.square())?)])
                }
            })?;
            Ok((fake, mean_score))
        })
    }

    /// WGAN-GP, at the points a fraction `mix` of the way from each real image to its fake.
    pub fn penalise(
        &self,
        attempt: &mut Attempt,
        loss: &Wasserstein,
        real: ChunkedTensor,
        fake: ChunkedTensor,
        mix: Elements,
    ) -> Result<()> {
        let Wasserstein { penalty_weight: weight, penalty_target: target, .. } = *loss;
        attempt.penalty_pass(|pass| {
            let inputs = [pass.adopt(real)?, pass.adopt(fake)?, pass.input([1; 3], mix)?];
            let [mixed] = pass.per_sample(inputs, |tape, inputs| {
                let (dims, inputs) = (inputs[0].dims(), inputs.map(|input| input.primal));
                let primal = tape.custom_op(inputs, dims, |[real, fake, mix]| {
                    real.clone() + (fake - real) * mix
                })?;
                Ok([DualTensor { primal, tangent: None }])
            })?;
            pass.observe("mixed", &mixed);
            pass.penalise(
                mixed,
                |pass, images| self.discriminator.scores(pass, images),
                |tape, gradient| {
                    let samples = gradient.dims()[0];
                    tape.custom_op([gradient], [samples, 1, 1, 1], move |[gradient]| {
                        let norm = nn::sqrt(
                            gradient.square().reshape([samples as i64, -1, 1, 1]).sum_dim(1),
                        );
                        (norm - target).square() * (weight / (target * target))
                    })
                },
            )
        })
    }

    pub fn fool(&self, attempt: &mut Attempt, latents: Elements) -> Result<()> {
        attempt.pass(GENERATOR, |pass| {
            let (_, scores) = self.fakes_and_scores(pass, latents)?;
            pass.minimise([scores], |tape, [score]| match self.settings.loss {
                Loss::Wasserstein(_) => Ok([("g_adv", term(tape, &score, |score| -score)?)]),
                Loss::LeastSquares(_) => {
                    Ok([("g_adv", term(tape, &score, |score| (score - 1.0).square())?)])
                }
            })
        })
    }

    pub fn sample(
        &self,
        attempt: &mut Attempt,
        pass: &'static str,
        latents: Elements,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        attempt.pass(pass, |pass| {
            pass.each_chunk(true, |pass| {
                let fake = self.fakes(pass, latents)?;
                pass.show(&fake, |value| sink.set_next(0, value))
            })
        })
    }

    fn fakes<'a>(&'a self, pass: &mut Pass<'a>, latents: Elements) -> Result<ChunkedTensor> {
        let latents = pass.input([self.settings.model.latent_size, 1, 1], latents)?;
        let [fake] = pass.per_sample([latents], |tape, [latents]| {
            Ok([self.generator.forward(tape, latents)?])
        })?;
        Ok(fake)
    }

    fn fakes_and_scores<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        latents: Elements,
    ) -> Result<(ChunkedTensor, ChunkedTensor)> {
        let fake = self.fakes(pass, latents)?;
        pass.observe("fake", &fake);
        let scores = self.discriminator.scores(pass, fake.clone())?;
        pass.observe("d_fake", &scores);
        Ok((fake, scores))
    }
}
