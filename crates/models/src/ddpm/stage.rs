//! One step of training, and sampling from noise to an image.

use std::rc::Rc;

use gantrain_data::{BatchRequest, Resize, ResizeTo};
use gantrain_graph::nn::{VarBuilder, l1_loss, mse_loss};
use gantrain_graph::{Adam, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Batch, GeneratorInfo, SampleRequest, Stage};

use super::process::{NoiseSchedule, ReverseStep};
use super::settings::{Loss, Objective, Settings};
use super::unet::Unet;
use super::{DENOISER, Ddpm};

/// Until this step the EMA is a copy of the weights.
const WARM_UP: u64 = 100;

pub struct Denoiser<'s> {
    settings: &'s Settings,
    schedule: &'s NoiseSchedule,
    steps_taken: u64,
    vb: VarBuilder,
    pub unet: Rc<Unet>,
}

impl<'s> Denoiser<'s> {
    pub fn new(Ddpm { settings, schedule }: &'s Ddpm, steps_taken: u64) -> Self {
        let vb = VarBuilder::new();
        let unet = Unet::new(&settings.model, settings.diffusion.timesteps, vb.pp("unet")).into();
        Self { settings, schedule, steps_taken, vb, unet }
    }

    pub fn losses(
        &self,
        step: &mut Step,
        images: &Tensor,
        noise: &Tensor,
        timesteps: Vec<usize>,
        key: RngKey,
    ) {
        let per_sample = |value: &dyn Fn(usize) -> f64| {
            let values = Vec::from_iter(timesteps.iter().map(|&t| value(t)));
            Tensor::from_fn([1; 3], move |sample, _| values[sample])
        };
        let mix = |weights: fn(&NoiseSchedule, usize) -> [f64; 2]| {
            let [of_image, of_noise] =
                [0, 1].map(|i| per_sample(&|t| weights(self.schedule, t)[i]));
            images * of_image + noise * of_noise
        };
        let noisy = mix(NoiseSchedule::mixture).named("x_t");
        let own = timesteps.clone();
        let prediction = self.unet.predict(
            &noisy,
            move |sample| own[sample],
            (self.settings.model.dropout, key),
        );
        let error = if self.settings.diffusion.loss == Loss::L1 { l1_loss } else { mse_loss };
        let errors = error(&prediction.named("prediction"), &mix(NoiseSchedule::target));
        let losses = errors * per_sample(&|t| self.schedule.loss_weight(t));
        step.minimize("loss", losses.named("per_sample_loss"));
        step.optimize(DENOISER);
    }

    /// `noise` takes the timestep, or none for the start.
    fn denoise(&self, noise: impl Fn(Option<usize>) -> Tensor + 'static) -> Tensor {
        let Settings { sample, diffusion, .. } = self.settings;
        let steps =
            self.schedule.way_back(sample.timesteps.unwrap_or(diffusion.timesteps), sample.eta);
        let unet = self.unet.clone();
        noise(None).iterate(steps.len(), move |index, x| {
            reverse(&unet, x, steps[index], &noise(Some(steps[index].timestep)))
        })
    }

    /// The EMA moves once in so many steps, and its decay rises as training goes on.
    fn ema_decay(&self) -> f64 {
        let optimizer = &self.settings.optimizer;
        match self.steps_taken + u64::from(optimizer.ema_steps) {
            step if !step.is_multiple_of(optimizer.ema_every as u64) => 1.0,
            ..=WARM_UP => 0.0,
            step => optimizer.ema_decay.min(1.0 - ((step + 1 - WARM_UP) as f64).powf(-2.0 / 3.0)),
        }
    }

    fn shape(&self) -> [usize; 3] {
        let model = &self.settings.model;
        [model.channels, model.resolution, model.resolution]
    }
}

/// One step of either sampler.
pub fn reverse(unet: &Unet, x: &Tensor, step: ReverseStep, noise: &Tensor) -> Tensor {
    let [of_state, of_output] = step.estimate_from;
    let output = unet.predict(x, move |_| step.timestep, (0.0, RngKey::new(0)));
    let estimate = (x * of_state + output * of_output).clamp(-1.0, 1.0);
    let mean = estimate * step.estimate + x * step.state;
    if step.noise > 0.0 { mean + noise * step.noise } else { mean }
}

impl Stage for Denoiser<'_> {
    fn spec(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let adam = Adam::new(optimizer.learning_rate, optimizer.beta1, optimizer.beta2);
        let update = Update::new(DENOISER, "unet.", adam.eps(optimizer.epsilon))
            .ema("unet.", (optimizer.ema_decay > 0.0).then(|| self.ema_decay()))
            .clip_grad_norm(optimizer.max_grad_norm);
        ModelSpec::new(&self.vb, &[update])
    }

    fn request(&self) -> BatchRequest {
        let [channels, side, _] = self.shape();
        let mut request = BatchRequest::square(self.settings.batch_size, channels, side);
        if !self.settings.data.crop {
            request.shape.resize = Resize::Whole(ResizeTo::Stretched([side; 2]));
        }
        request.mirror(self.settings.data.mirror)
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let diffusion = &self.settings.diffusion;
        let mut noise = Tensor::randn(self.shape(), batch.rng("noise"));
        if diffusion.offset_noise > 0.0 {
            let offsets = Tensor::randn([self.settings.model.channels, 1, 1], batch.rng("offsets"));
            noise = noise + offsets * diffusion.offset_noise;
        }
        let timestep = |sample| batch.rng("timesteps").at(sample).below(diffusion.timesteps as u64);
        let timesteps = (0..batch.size()).map(|sample| timestep(sample) as usize).collect();
        self.losses(step, &batch.images(), &noise, timesteps, batch.rng("dropout"))
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo::from_noise("unet.", self.settings.model.channels)
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        let shape = self.shape();
        let request = request.clone();
        self.denoise(move |timestep| request.noise(shape, timestep.map_or(0, |t| t + 1)))
    }

    fn exported(&self, request: &SampleRequest, [height, width]: [usize; 2]) -> Tensor {
        let noisy = request.noise([self.settings.model.channels, height, width], 0).named("sample");
        let last = self.settings.diffusion.timesteps - 1;
        self.unet.predict(&noisy, move |_| last, (0.0, RngKey::new(0)))
    }

    /// The names are those of the schedulers in diffusers.
    fn export_notes(&self) -> Vec<(&'static str, String)> {
        let prediction = match self.settings.diffusion.objective {
            Objective::Noise => "epsilon",
            Objective::Image => "sample",
            Objective::Velocity => "v_prediction",
        };
        vec![
            ("prediction_type", prediction.to_owned()),
            ("trained_betas", format!("{:?}", self.schedule.betas)),
        ]
    }

    fn preview(&self, _: usize, _: Option<&Batch>, key: RngKey) -> Vec<Tensor> {
        let shape = self.shape();
        let noise = move |t: Option<usize>| {
            Tensor::randn(shape, t.map_or(key.named("start"), |t| key.at(t)))
        };
        vec![self.denoise(noise)]
    }
}

#[test]
fn the_ema_warms_up_as_in_the_reference() {
    let mut document =
        gantrain_config::Document::parse("".as_ref(), "model.width = 4", &[]).unwrap();
    let recipe = Ddpm::read(&mut document).unwrap();
    for (step, expected) in [
        (0, 0.0),
        (100, 0.0),
        (105, 1.0),
        (110, 0.79782),
        (2920, 0.99499),
        (2930, 0.995),
        (9000, 0.995),
    ] {
        assert!((Denoiser::new(&recipe, step).ema_decay() - expected).abs() < 5e-6, "{step}");
    }
}
