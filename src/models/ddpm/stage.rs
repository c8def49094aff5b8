//! One step of training, and the way from noise to a picture.

use super::blocks::UNET;
use super::process::{Process, Reversal};
use super::settings::{Loss, Settings};
use super::unet::Unet;
use super::{DENOISER, Ddpm};
use crate::data::{Canvas, Images, Order, Request, Resize, Shape};
use crate::device::{Curve, Result};
use crate::engine::{Adam, Attempt, Average, Batch, Layout, Pass, SAMPLE, Update};
use crate::models::{
    Choices, Commission, Easel, Elements, Generation, Planes, Preview, Stage, normal,
};
use crate::nn;
use crate::random::Key;

/// Until this step the average is a copy of the weights.
const WARM_UP: u64 = 100;

/// What a step is computed from.
#[derive(Clone, Copy)]
pub struct Draws<'e> {
    pub images: Planes<'e>,
    pub noise: Elements<'e>,
    pub timestep: &'e dyn Fn(usize) -> usize,
    pub dropout: Key,
}

pub struct Denoiser<'s> {
    settings: &'s Settings,
    process: &'s Process,
    steps_taken: u64,
    unet: Unet,
}

impl<'s> Denoiser<'s> {
    pub(super) fn new(Ddpm { settings, process }: &'s Ddpm, steps_taken: u64) -> Self {
        Self { settings, process, steps_taken, unet: Unet::new(&settings.model) }
    }

    pub fn losses(
        &self,
        attempt: &mut Attempt,
        Draws { images, noise, timestep, dropout }: Draws,
    ) -> Result<()> {
        let curve =
            if self.settings.diffusion.loss == Loss::L1 { Curve::Abs } else { Curve::Square };
        attempt.pass(DENOISER, |pass| {
            pass.each_chunk(true, |pass| {
                let mixed = |pass: &Pass, weights: fn(&Process, usize) -> [f64; 2]| {
                    pass.input(images.dims, |sample, index| {
                        let [of_image, of_noise] = weights(self.process, timestep(sample));
                        of_image * (images.values)(sample, index) + of_noise * noise(sample, index)
                    })
                };
                let noisy = mixed(pass, Process::mixture)?;
                pass.observe("x_t", &noisy);
                let prediction = self.unet.forward(
                    pass,
                    noisy,
                    timestep,
                    (self.settings.model.dropout, dropout),
                )?;
                pass.observe("prediction", &prediction);
                let [losses] = pass.per_sample(
                    [prediction, mixed(pass, Process::target)?],
                    move |tape, [prediction, target]| {
                        let errors = tape.in_full_precision(|tape| {
                            nn::mean_error(tape, prediction, target, curve)
                        })?;
                        Ok([nn::scale_samples(tape, errors.into(), |sample| {
                            self.process.loss_weight(timestep(sample))
                        })?])
                    },
                )?;
                pass.observe("per_sample_loss", &losses);
                pass.minimise([losses], |_, [losses]| Ok([("loss", losses.primal)]))
            })
        })
    }

    /// One step of either sampler.
    pub fn reverse<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        state: Batch,
        step: Reversal,
        noise: Elements,
    ) -> Result<Batch> {
        let ([_, channels, height, width], [of_state, of_output]) =
            (state.dims(), self.process.estimate(step.timestep));
        let output =
            self.unet.forward(pass, state.clone(), |_| step.timestep, (0.0, Key::new(0)))?;
        let noise = pass.input([channels, height, width], |sample, index| {
            if step.noise > 0.0 { step.noise * noise(sample, index) } else { 0.0 }
        })?;
        let [next] = pass.per_sample([state, output, noise], move |tape, inputs| {
            let (dims, inputs) = (inputs[0].dims(), inputs.map(|input| input.primal));
            let next = tape.in_full_precision(|tape| {
                tape.formula(inputs, dims, move |[state, output, noise]| {
                    (state.clone() * of_state + output * of_output).clamp(-1.0, 1.0) * step.estimate
                        + state * step.state
                        + noise
                })
            });
            Ok([next?.into()])
        })?;
        Ok(next)
    }

    /// `noise` takes the timestep, or none for the start, and then a sample and an index.
    fn denoise(
        &self,
        attempt: &mut Attempt,
        pass: &'static str,
        noise: &dyn Fn(Option<usize>, usize, usize) -> f64,
        easel: &mut dyn Easel,
    ) -> Result<()> {
        let Settings { sample, diffusion, .. } = self.settings;
        let way_back =
            self.process.way_back(sample.timesteps.unwrap_or(diffusion.timesteps), sample.eta);
        attempt.pass(pass, |pass| {
            let (mut done, total) = (0, pass.batch_size() * way_back.len());
            pass.each_chunk(true, |pass| {
                let mut state =
                    pass.input(self.dims(), |sample, index| noise(None, sample, index))?;
                for &step in &way_back[..pass.turns(way_back.len())] {
                    state = self.reverse(pass, state, step, &|sample, index| {
                        noise(Some(step.timestep), sample, index)
                    })?;
                    done += state.rows();
                    if !pass.device().is_dry_run() {
                        easel.advance(done as f64 / total as f64);
                    }
                }
                pass.show(&state, |value| easel.paint(0, value))
            })
        })
    }

    /// The average moves at every so many steps, and its memory lengthens as training goes on.
    fn average(&self) -> Average {
        let (optimizer, step) = (&self.settings.optimizer, self.steps_taken);
        let decay = match step {
            _ if !step.is_multiple_of(optimizer.ema_every as u64) => 1.0,
            ..=WARM_UP => 0.0,
            _ => optimizer.ema_decay.min(1.0 - ((step + 1 - WARM_UP) as f64).powf(-2.0 / 3.0)),
        };
        Average { network: UNET, decay }
    }

    fn dims(&self) -> [usize; 3] {
        [
            self.settings.model.channels,
            self.settings.model.resolution,
            self.settings.model.resolution,
        ]
    }
}

impl Stage for Denoiser<'_> {
    fn name(&self) -> String {
        format!("{0}x{0}", self.settings.model.resolution)
    }

    fn layout(&self) -> Layout {
        let optimizer = &self.settings.optimizer;
        let adam = Adam {
            epsilon: optimizer.epsilon,
            ..Adam::like_pytorch(optimizer.learning_rate, optimizer.beta1, optimizer.beta2)
        };
        let (average, clip) = (
            (optimizer.ema_decay > 0.0).then(|| self.average()),
            Some(optimizer.max_grad_norm).filter(|&most| most > 0.0),
        );
        Layout {
            params: self.unet.params.clone(),
            updates: vec![Update { average, clip, ..Update::new(DENOISER, UNET, adam) }],
            optimiser_era: 0,
        }
    }

    fn request(&self, images_seen: u64) -> Request {
        let ([channels, side, _], data) = (self.dims(), &self.settings.data);
        let resize = if data.crop {
            Resize::Pyramid { full_side: side }
        } else {
            Resize::Whole(Canvas::Stretched([side; 2]))
        };
        Request {
            images_seen,
            mirror: data.mirror,
            ..Request::new(
                self.settings.batch_size,
                Shape { channels, size: [side; 2], resize },
                Order::Epochs,
            )
        }
    }

    fn update(&self, _: &str, attempt: &mut Attempt, images: &Images, key: Key) -> Result<()> {
        let (diffusion, pixels) = (&self.settings.diffusion, self.settings.model.resolution.pow(2));
        let (noise, offsets) = (normal(key.named("noise")), normal(key.named("offsets")));
        let offset = |sample, index: usize| {
            if diffusion.offset_noise > 0.0 {
                diffusion.offset_noise * offsets(sample, index / pixels)
            } else {
                0.0
            }
        };
        let timesteps = Vec::from_iter((0..images.len()).map(|sample| {
            key.named("timesteps").at(sample).below(diffusion.timesteps as u64) as usize
        }));
        let draws = Draws {
            images: Planes {
                dims: self.dims(),
                values: &|sample, index| images.value(sample, 0, index),
            },
            noise: &|sample, index| noise(sample, index) + offset(sample, index),
            timestep: &|sample| timesteps[sample],
            dropout: key.named("dropout"),
        };
        self.losses(attempt, draws)
    }

    fn preview(&self, _count: usize) -> Preview {
        Preview { request: None, strip: vec![self.settings.model.channels] }
    }

    fn generation(&self, choices: &Choices) -> anyhow::Result<Generation> {
        choices.check(false, false)?;
        Ok(Generation::from_noise(UNET, self.settings.model.channels))
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        commission: &Commission,
        easel: &mut dyn Easel,
    ) -> Result<()> {
        let noise = |timestep: Option<usize>, sample: usize, index| {
            commission.seeds[sample].normal(timestep.map_or(0, |timestep| timestep + 1), index)
        };
        self.denoise(attempt, commission.pass, &noise, easel)
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        _: Option<&Images>,
        key: Key,
        easel: &mut dyn Easel,
    ) -> Result<()> {
        let start = key.named("start");
        let noise = |timestep: Option<usize>, sample, index| {
            normal(timestep.map_or(start, |timestep| key.at(timestep)))(sample, index)
        };
        self.denoise(attempt, SAMPLE, &noise, easel)
    }
}

#[test]
fn the_average_warms_up_as_in_the_reference() {
    let recipe = Ddpm::read(
        &mut crate::config::Document::parse("".as_ref(), "model.width = 4", &[]).unwrap(),
    )
    .unwrap();
    for (step, expected) in [
        (0, 0.0),
        (100, 0.0),
        (105, 1.0),
        (110, 0.79782),
        (2920, 0.99499),
        (2930, 0.995),
        (9000, 0.995),
    ] {
        assert!((Denoiser::new(&recipe, step).average().decay - expected).abs() < 5e-6, "{step}");
    }
}
