//! One iteration: the discriminator's update, then the generator's.

use gantrain_data::{BatchRequest, Sampler};
use gantrain_graph::nn::{GanLoss, VarBuilder, gradient_penalty};
use gantrain_graph::{Adam, Init, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Batch, GeneratorInfo, SampleRequest, Stage};

use super::discriminator::Discriminator;
use super::generator::Generator;
use super::schedule::Growth;
use super::settings::{Loss, Settings, Variant};
use crate::{DISCRIMINATOR, GENERATOR};

/// The inputs of one step.
pub struct StepInputs {
    pub real: Tensor,
    /// The latents of each update.
    pub latents: [Tensor; 2],
    /// How far each point of the penalty is from its real image to its fake.
    pub mix: Tensor,
}

pub struct GrowthStage<'s> {
    settings: &'s Settings,
    growth: Growth,
    vb: VarBuilder,
    generator: Generator<'s>,
    discriminator: Discriminator<'s>,
    /// The least-squares variant's running mean of the fakes' score, which sets the noise on reals.
    fake_score: Option<Tensor>,
}

impl<'s> GrowthStage<'s> {
    pub fn new(settings: &'s Settings, growth: Growth) -> Self {
        let vb = VarBuilder::new();
        let Growth { resolution, generator_fade, discriminator_fade } = growth;
        let adds_noise = matches!(&settings.loss, Loss::LeastSquares(loss) if loss.noise_on_reals);
        Self {
            settings,
            growth,
            generator: Generator::new(settings, resolution, generator_fade, vb.pp("gen")),
            discriminator: Discriminator::new(
                settings,
                resolution,
                discriminator_fade,
                vb.pp("dis"),
            ),
            fake_score: adds_noise
                .then(|| vb.buffer(&[1], "noise.fake_score", Init::Constant(0.0))),
            vb,
        }
    }

    pub fn losses(&self, step: &mut Step, StepInputs { real, latents, mix }: &StepInputs) {
        let scores = |images: &Tensor, name| images.apply(&self.discriminator).named(name);
        let real_scores = scores(&real.clone().named("real"), "d_real");
        let fake = latents[0].apply(&self.generator).named("fake").detach();
        let fake_scores = scores(&fake, "d_fake");
        let gan = match &self.settings.loss {
            Loss::Wasserstein(loss) => {
                step.minimize("d_adv", &fake_scores - &real_scores);
                step.minimize("drift", real_scores.square() * loss.drift_weight);
                if loss.penalty_weight > 0.0 {
                    let mixed = (real + (fake - real) * mix).named("mixed");
                    let target = loss.penalty_target;
                    let penalty = gradient_penalty(&scores(&mixed, "d_mixed"), &mixed, target);
                    step.minimize("penalty", penalty * (loss.penalty_weight / (target * target)));
                }
                GanLoss::Wasserstein
            }
            Loss::LeastSquares(_) => {
                step.minimize("d_adv_real", GanLoss::LeastSquares.d_real(&real_scores));
                step.minimize("d_adv_fake", GanLoss::LeastSquares.d_fake(&fake_scores));
                GanLoss::LeastSquares
            }
        };
        if let Some(fake_score) = &self.fake_score {
            step.update_running_mean(fake_score, &fake_scores, 0.9);
        }
        step.optimize(DISCRIMINATOR);

        let fake = latents[1].apply(&self.generator).named("fake");
        step.minimize("g_adv", gan.g(&scores(&fake, "d_fake")));
        step.optimize(GENERATOR);
    }

    /// While the generator fades in, real images are mixed with their half-resolution copy.
    pub fn faded(&self, real: Tensor) -> Tensor {
        let Some(alpha) = self.growth.generator_fade else { return real };
        let side = self.growth.resolution;
        let coarse = match self.settings.variant {
            Variant::Wgangp => real.avg_pool2x(),
            // The variant's nearest neighbour is the last pixel of each 2×2 square.
            Variant::Lsgan => real.narrow(2, 1..side).narrow(3, 1..side).subsample(2),
        };
        real.lerp(&coarse.upsample2x(), 1.0 - alpha)
    }

    fn latent_shape(&self) -> [usize; 3] {
        [self.settings.model.latent_size, 1, 1]
    }
}

impl Stage for GrowthStage<'_> {
    fn name(&self) -> String {
        self.growth.name()
    }

    fn spec(&self) -> ModelSpec {
        let Self { settings, growth, .. } = *self;
        let optimizer = &settings.optimizer;
        let adam =
            Adam::new(settings.learning_rate(growth.resolution), optimizer.beta1, optimizer.beta2)
                .eps(optimizer.epsilon);
        let adam = if settings.variant == Variant::Wgangp { adam.like_tensorflow() } else { adam };
        // As in the reference, the generator's EMA moves with the discriminator's update.
        let discriminator = Update::new(DISCRIMINATOR, "dis.", adam)
            .ema("gen.", Some(optimizer.ema_decay).filter(|&decay| decay > 0.0));
        ModelSpec::new(&self.vb, &[discriminator, Update::new(GENERATOR, "gen.", adam)])
            .optimizer_resets(settings.optimizer_resets(growth))
    }

    fn request(&self) -> BatchRequest {
        let Self { settings, growth: Growth { resolution, .. }, .. } = *self;
        let order =
            if settings.variant == Variant::Wgangp { Sampler::Epochs } else { Sampler::Subsets };
        BatchRequest::new(settings.batch_size.at(resolution), settings.shape(resolution), order)
            .mirror(settings.mirror)
    }

    fn accepts_batch(&self, batch_size: usize) -> bool {
        self.settings.stddev().accepts(batch_size)
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let mut real = self.faded(batch.images());
        if let Some(score) = &self.fake_score {
            let strength = (score - 0.5).relu().square() * 0.2;
            real = &real + Tensor::randn(real.shape(), batch.rng("noise")) * strength;
        }
        // The variant makes the same fakes for both updates.
        let second =
            if self.settings.variant == Variant::Wgangp { "new latents" } else { "latents" };
        let latents =
            ["latents", second].map(|key| Tensor::randn(self.latent_shape(), batch.rng(key)));
        let key = batch.rng("mix");
        let mix = Tensor::from_fn([1; 3], move |sample, _| key.at(sample).uniform());
        self.losses(step, &StepInputs { real, latents, mix })
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo::from_noise("gen.", self.settings.model.channels)
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        request.noise(self.latent_shape(), 0).apply(&self.generator)
    }

    fn preview(&self, _: usize, _: Option<&Batch>, key: RngKey) -> Vec<Tensor> {
        vec![Tensor::randn(self.latent_shape(), key).apply(&self.generator)]
    }
}
