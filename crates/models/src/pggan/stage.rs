//! One iteration: the discriminator's update, then the generator's.

use gantrain_data::{BatchRequest, ImageBatch, Sampler};
use gantrain_device::{RawTensor, Result};
use gantrain_engine::{
    Adam, Attempt, Ema, EpsilonPlacement, Init, ModelSpec, Param, SAMPLE, Update,
};
use gantrain_host::random::RngKey;

use super::discriminator::DIS;
use super::generator::GEN;
use super::losses::Networks;
use super::schedule::Growth;
use super::settings::{Loss, Settings, Variant};
use crate::{
    DISCRIMINATOR, Elements, GENERATOR, GeneratorInfo, ImageSink, Preview, SampleOptions,
    SampleRequest, Stage, normal,
};

/// What the discriminator's update is computed from.
pub struct Draws<'e> {
    pub images: Elements<'e>,
    pub latents: Elements<'e>,
    pub mix: Elements<'e>,
    pub noise: Elements<'e>,
    pub noise_strength: f64,
    /// The weight of the real images' half-resolution copy.
    pub blur: Option<f64>,
}

pub struct GrowthStage<'s> {
    settings: &'s Settings,
    growth: Growth,
    pub networks: Networks<'s>,
}

/// The least-squares variant's running mean of the fakes' score, which sets the noise on reals.
fn fake_score() -> Param {
    Param::per_channel("noise.fake_score".into(), 1, Init::Constant(0.0)).into_buffer()
}

impl<'s> GrowthStage<'s> {
    pub fn new(settings: &'s Settings, growth: Growth) -> Self {
        Self { settings, growth, networks: Networks::new(settings, growth) }
    }

    /// Returns the fakes' mean score.
    pub fn discriminator_losses(&self, attempt: &mut Attempt, draws: &Draws) -> Result<RawTensor> {
        let real = match self.settings.variant {
            Variant::Wgangp => self.networks.reals(attempt, draws.images, draws.blur)?,
            Variant::Lsgan => self.networks.reals(
                attempt,
                &|sample, index| self.noisy_real(draws, sample, index),
                None,
            )?,
        };
        self.networks.judge_reals(attempt, real.clone())?;
        let (fake, mean_score) = self.networks.judge_fakes(attempt, draws.latents)?;
        if let Loss::Wasserstein(loss) = &self.settings.loss
            && loss.penalty_weight > 0.0
        {
            self.networks.penalise(attempt, loss, real, fake, draws.mix)?;
        }
        Ok(mean_score)
    }

    /// The variant blurs by nearest neighbour, which takes the last pixel of each 2×2 square.
    fn noisy_real(&self, draws: &Draws, sample: usize, index: usize) -> f64 {
        let (sharp, coarse) = (
            (draws.images)(sample, index),
            (draws.images)(sample, index | 1 | self.growth.resolution),
        );
        let noise = if draws.noise_strength > 0.0 {
            draws.noise_strength * (draws.noise)(sample, index)
        } else {
            0.0
        };
        sharp + draws.blur.unwrap_or(0.0) * (coarse - sharp) + noise
    }

    fn adds_noise(&self) -> bool {
        matches!(&self.settings.loss, Loss::LeastSquares(loss) if loss.noise_on_reals)
    }

    fn update_discriminator(
        &self,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
        let score = self.adds_noise().then(|| attempt.scalar(&fake_score())).transpose()?;
        let mix = key.named("mix");
        let draws = Draws {
            images: &|sample, index| images.value(sample, 0, index),
            latents: &normal(key.named("latents")),
            mix: &|sample, _| mix.at(sample).uniform(),
            noise: &normal(key.named("noise")),
            noise_strength: score.map_or(0.0, |score| 0.2 * (score - 0.5).max(0.0).powi(2)),
            blur: self.growth.generator_fade.map(|alpha| 1.0 - alpha),
        };
        let latest = self.discriminator_losses(attempt, &draws)?;
        score.map_or(Ok(()), |_| attempt.stage_running_mean(&fake_score(), &latest, 0.9))
    }
}

impl Stage for GrowthStage<'_> {
    fn name(&self) -> String {
        self.growth.name()
    }

    fn layout(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let adam = Adam {
            rate: self.settings.learning_rate(self.growth.resolution),
            beta1: optimizer.beta1,
            beta2: optimizer.beta2,
            epsilon: optimizer.epsilon,
            weight_decay: 0.0,
            placement: match self.settings.variant {
                Variant::Wgangp => EpsilonPlacement::BeforeBiasCorrection,
                Variant::Lsgan => EpsilonPlacement::AfterBiasCorrection,
            },
        };
        // As in the reference, the generator's average moves with the discriminator's update.
        let average =
            (optimizer.ema_decay > 0.0).then_some(Ema { network: GEN, decay: optimizer.ema_decay });
        ModelSpec {
            params: self
                .networks
                .params()
                .into_iter()
                .chain(self.adds_noise().then(fake_score))
                .collect(),
            updates: vec![
                Update { average, ..Update::new(DISCRIMINATOR, DIS, adam) },
                Update::new(GENERATOR, GEN, adam),
            ],
            optimizer_resets: self.settings.optimizer_resets(self.growth),
        }
    }

    fn request(&self, images_seen: u64) -> BatchRequest {
        let order = if self.settings.variant == Variant::Wgangp {
            Sampler::Epochs
        } else {
            Sampler::Subsets
        };
        let (settings, side) = (self.settings, self.growth.resolution);
        BatchRequest {
            images_seen,
            mirror: settings.mirror,
            ..BatchRequest::new(settings.batch_size.at(side), settings.shape(side), order)
        }
    }

    fn accepts_batch(&self, batch_size: usize) -> bool {
        self.settings.stddev().accepts(batch_size)
    }

    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
        match (name, self.settings.variant) {
            (DISCRIMINATOR, _) => self.update_discriminator(attempt, images, key),
            (_, Variant::Wgangp) => self.networks.fool(attempt, &normal(key.named("new latents"))),
            // The same latents through the same generator make the same fakes again.
            (_, Variant::Lsgan) => self.networks.fool(attempt, &normal(key.named("latents"))),
        }
    }

    fn preview(&self, _count: usize) -> Preview {
        Preview { request: None, strip: vec![self.settings.model.channels] }
    }

    fn generation(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        choices.check(false, false)?;
        Ok(GeneratorInfo::from_noise(GEN, self.settings.model.channels))
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        self.networks.sample(
            attempt,
            sample_request.pass,
            &|sample, index| sample_request.seeds[sample].normal(0, index),
            sink,
        )
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        _: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        self.networks.sample(attempt, SAMPLE, &normal(key), sink)
    }
}
