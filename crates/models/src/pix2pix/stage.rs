//! One iteration: the discriminator's update, then the generator's against the new discriminator.

use gantrain_data::BatchRequest;
use gantrain_graph::nn::{GanLoss, VarBuilder, gradient_penalty, l1_loss};
use gantrain_graph::{Adam, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Batch, GeneratorInfo, SampleRequest, Stage};

use super::{Loss, PenaltyPoint, Pix2pix};
use crate::translation::{Generator, PatchGan, Settings};
use crate::{DISCRIMINATOR, GENERATOR};

pub struct Networks<'s> {
    settings: &'s Settings,
    loss: &'s Loss,
    adam: Adam,
    vb: VarBuilder,
    pub generator: Generator,
    discriminator: PatchGan,
}

impl<'s> Networks<'s> {
    pub fn new(Pix2pix { settings, loss }: &'s Pix2pix, finished_epochs: u64) -> Self {
        let vb = settings.var_builder();
        let channels @ [a, b] = settings.channels();
        let generator = Generator::new(settings, channels, vb.pp("G"));
        let discriminator = PatchGan::new(settings, a + b, vb.pp("D"));
        Self { settings, loss, adam: settings.adam(finished_epochs), vb, generator, discriminator }
    }

    /// `mix` is the real image's share of each point of the penalty.
    pub fn losses(&self, step: &mut Step, [a, b]: &[Tensor; 2], mix: &Tensor, dropout: RngKey) {
        let gan = GanLoss::from(self.loss.gan_mode);
        let pair = |image: &Tensor| Tensor::cat(&[a, image], 1);
        let scores = |image: &Tensor, name| pair(image).apply(&self.discriminator).named(name);
        let fake = self.generator.translate(a, dropout).named("fake_B");

        let fixed = fake.detach();
        step.minimize_weighted("D_fake", 0.5, gan.d_fake(&scores(&fixed, "pred_fake")));
        step.minimize_weighted("D_real", 0.5, gan.d_real(&scores(b, "pred_real")));
        if self.loss.penalty_weight > 0.0 {
            let points = pair(&match self.loss.penalty_at {
                PenaltyPoint::Mixed => (b - &fixed) * mix + &fixed,
                PenaltyPoint::Real => b.clone(),
                PenaltyPoint::Fake => fixed,
            });
            let scores = points.apply(&self.discriminator).named("pred_mixed");
            step.minimize(
                "penalty",
                gradient_penalty(&scores, &points, 1.0) * self.loss.penalty_weight,
            );
        }
        step.optimize(DISCRIMINATOR);

        step.minimize("G_L1", l1_loss(&fake, b) * self.loss.l1_weight);
        step.minimize("G_GAN", gan.g(&scores(&fake, "pred_fake")));
        step.optimize(GENERATOR);
    }
}

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        self.settings.stage_name()
    }

    fn spec(&self) -> ModelSpec {
        let discriminator = Update::new(DISCRIMINATOR, "D.", self.adam);
        ModelSpec::new(&self.vb, &[discriminator, Update::new(GENERATOR, "G.", self.adam)])
    }

    fn request(&self) -> BatchRequest {
        self.settings.request()
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let key = batch.rng("mix");
        let mix = Tensor::from_fn([1; 3], move |sample, _| key.at(sample).uniform());
        self.losses(step, &[batch.part(0), batch.part(1)], &mix, batch.rng("dropout"))
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo::translating("G.", self.settings.channels(), 0)
    }

    /// As in the paper, dropout stays on.
    fn generate(&self, request: &SampleRequest) -> Tensor {
        self.generator.translate(&request.inputs()[0], request.rng())
    }

    /// Shows the condition, the translation and the target.
    fn preview(&self, _: usize, batch: Option<&Batch>, key: RngKey) -> Vec<Tensor> {
        let batch = batch.expect("the generator has inputs");
        vec![batch.part(0), self.generator.translate(&batch.part(0), key), batch.part(1)]
    }
}
