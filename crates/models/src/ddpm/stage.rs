//! One step of training, and the way from noise to a picture.

use gantrain_data::{BatchRequest, ImageBatch, Resize, ResizeTo, Sampler, Shape};
use gantrain_device::{Result, UnaryOp};
use gantrain_engine::{Adam, Attempt, ChunkedTensor, Ema, ModelSpec, Pass, SAMPLE, Update, nn};
use gantrain_host::random::RngKey;

use super::blocks::UNET;
use super::process::{Process, Reversal};
use super::settings::{Loss, Settings};
use super::unet::Unet;
use super::{DENOISER, Ddpm};
use crate::{
    Elements, GeneratorInfo, ImageSink, Planes, Preview, SampleOptions, SampleRequest, Stage,
    normal,
};

/// Until this step the average is a copy of the weights.
const WARM_UP: u64 = 100;

/// What a step is computed from.
#[derive(Clone, Copy)]
pub struct Draws<'e> {
    pub images: Planes<'e>,
    pub noise: Elements<'e>,
    pub timestep: &'e dyn Fn(usize) -> usize,
    pub dropout: RngKey,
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
            if self.settings.diffusion.loss == Loss::L1 { UnaryOp::Abs } else { UnaryOp::Square };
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
        state: ChunkedTensor,
        step: Reversal,
        noise: Elements,
    ) -> Result<ChunkedTensor> {
        let ([_, channels, height, width], [of_state, of_output]) =
            (state.dims(), self.process.estimate(step.timestep));
        let output =
            self.unet.forward(pass, state.clone(), |_| step.timestep, (0.0, RngKey::new(0)))?;
        let noise = pass.input([channels, height, width], |sample, index| {
            if step.noise > 0.0 { step.noise * noise(sample, index) } else { 0.0 }
        })?;
        let [next] = pass.per_sample([state, output, noise], move |tape, inputs| {
            let (dims, inputs) = (inputs[0].dims(), inputs.map(|input| input.primal));
            let next = tape.in_full_precision(|tape| {
                tape.custom_op(inputs, dims, move |[state, output, noise]| {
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
        sink: &mut dyn ImageSink,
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
                        sink.advance(done as f64 / total as f64);
                    }
                }
                pass.show(&state, |value| sink.set_next(0, value))
            })
        })
    }

    /// The average moves at every so many steps, and its memory lengthens as training goes on.
    fn average(&self) -> Ema {
        let (optimizer, step) = (&self.settings.optimizer, self.steps_taken);
        let decay = match step {
            _ if !step.is_multiple_of(optimizer.ema_every as u64) => 1.0,
            ..=WARM_UP => 0.0,
            _ => optimizer.ema_decay.min(1.0 - ((step + 1 - WARM_UP) as f64).powf(-2.0 / 3.0)),
        };
        Ema { network: UNET, decay }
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

    fn layout(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let adam = Adam {
            epsilon: optimizer.epsilon,
            ..Adam::like_pytorch(optimizer.learning_rate, optimizer.beta1, optimizer.beta2)
        };
        let (average, clip) = (
            (optimizer.ema_decay > 0.0).then(|| self.average()),
            Some(optimizer.max_grad_norm).filter(|&most| most > 0.0),
        );
        ModelSpec {
            params: self.unet.params.clone(),
            updates: vec![Update { average, clip, ..Update::new(DENOISER, UNET, adam) }],
            optimizer_resets: 0,
        }
    }

    fn request(&self, images_seen: u64) -> BatchRequest {
        let ([channels, side, _], data) = (self.dims(), &self.settings.data);
        let resize = if data.crop {
            Resize::Pyramid { full_side: side }
        } else {
            Resize::Whole(ResizeTo::Stretched([side; 2]))
        };
        BatchRequest {
            images_seen,
            mirror: data.mirror,
            ..BatchRequest::new(
                self.settings.batch_size,
                Shape { channels, size: [side; 2], resize },
                Sampler::Epochs,
            )
        }
    }

    fn update(
        &self,
        _: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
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

    fn generation(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        choices.check(false, false)?;
        Ok(GeneratorInfo::from_noise(UNET, self.settings.model.channels))
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        let noise = |timestep: Option<usize>, sample: usize, index| {
            sample_request.seeds[sample].normal(timestep.map_or(0, |timestep| timestep + 1), index)
        };
        self.denoise(attempt, sample_request.pass, &noise, sink)
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        _: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        let start = key.named("start");
        let noise = |timestep: Option<usize>, sample, index| {
            normal(timestep.map_or(start, |timestep| key.at(timestep)))(sample, index)
        };
        self.denoise(attempt, SAMPLE, &noise, sink)
    }
}

#[test]
fn the_average_warms_up_as_in_the_reference() {
    let recipe = Ddpm::read(
        &mut gantrain_config::Document::parse("".as_ref(), "model.width = 4", &[]).unwrap(),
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
