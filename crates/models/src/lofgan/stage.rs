//! One iteration: the discriminator's update, then the generator's with new draws.

use gantrain_data::{BatchRequest, Sampler};
use gantrain_graph::nn::{GanLoss, VarBuilder, cross_entropy, l1_loss, r1_penalty};
use gantrain_graph::{Adam, Init, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Batch, GeneratorInfo, Inputs, SampleRequest, Stage};

use super::discriminator::Discriminator;
use super::fusion::Fusion;
use super::generator::{CELL_SIDE, Generator};
use super::settings::Settings;
use crate::{DISCRIMINATOR, GENERATOR};

pub struct Networks<'s> {
    settings: &'s Settings,
    /// The factor on the configured learning rates.
    rate_share: f64,
    vb: VarBuilder,
    generator: Generator,
    discriminator: Discriminator,
}

impl<'s> Networks<'s> {
    pub fn new(settings: &'s Settings, rate_share: f64) -> Self {
        let vb = VarBuilder::new().with_init(settings.model.init.into(), Init::Constant(0.0));
        let generator = Generator::new(&settings.model, vb.pp("gen"));
        let discriminator = Discriminator::new(&settings.model, vb.pp("dis"));
        Self { settings, rate_share, vb, generator, discriminator }
    }

    /// `real` has a row for each image, so several for each label. Each update has its own fusion.
    pub fn losses(
        &self,
        step: &mut Step,
        real: &Tensor,
        labels: Vec<usize>,
        fusions: [&Fusion; 2],
    ) {
        let Settings { loss, shots, model, .. } = self.settings;
        let images_in_batch = (labels.len() * shots) as f64;
        let class = Tensor::one_hot(labels, model.classes);
        let class_of_each = Tensor::cat(&vec![&class; *shots], 1).channels_to_batch(*shots);

        let [scores, logits] = self.heads(real, ["adv_real", "cls_real"]);
        step.minimize("d_adv_real", GanLoss::Hinge.d_real(&scores) * loss.discriminator_weight);
        step.minimize("d_cls", cross_entropy(&logits, &class_of_each) * loss.class_weight);
        if loss.penalty_weight > 0.0 {
            // The reference penalizes the batch mean of the true class's logit, so the penalty's
            // strength depends on the batch size.
            let true_logits = (logits * class_of_each * images_in_batch.recip()).named("d_mixed");
            step.minimize("penalty", r1_penalty(&true_logits, real) * loss.penalty_weight);
        }
        let (fake, _) = self.fake(&self.generator.encode(real), fusions[0]);
        let [scores, _] = self.heads(&fake.detach(), ["adv_fake", "cls_fake"]);
        step.minimize("d_adv_fake", GanLoss::Hinge.d_fake(&scores) * loss.discriminator_weight);
        step.optimize(DISCRIMINATOR);

        let (fake, matches) = self.fake(&self.generator.encode(real), fusions[1]);
        let target = fusions[1].fuse(&real.subsample(CELL_SIDE), &matches);
        let reconstruction = l1_loss(&fake.subsample(CELL_SIDE), &target);
        step.minimize("g_recon", reconstruction * loss.reconstruction_weight);
        // The reference also scores the reals here. All that comes of it is a power iteration.
        real.apply(&self.discriminator);
        let [scores, logits] = self.heads(&fake, ["adv_fake", "cls_fake"]);
        step.minimize("g_adv", GanLoss::Hinge.g(&scores) * loss.generator_weight);
        step.minimize("g_cls", cross_entropy(&logits, &class) * loss.class_weight);
        step.optimize(GENERATOR);
    }

    /// The scores and the class logits.
    fn heads(&self, images: &Tensor, names: [&'static str; 2]) -> [Tensor; 2] {
        let Discriminator { score, classes, .. } = &self.discriminator;
        let features = images.apply(&self.discriminator);
        [features.apply(score).named(names[0]), features.apply(classes).named(names[1])]
    }

    /// An image for each episode, and the matches that fused it.
    fn fake(&self, encoded: &Tensor, fusion: &Fusion) -> (Tensor, Vec<Tensor>) {
        let matches = fusion.matches(encoded);
        let fused = fusion.fuse(encoded, &matches).named("fused");
        (self.generator.decode(&fused).named("fake"), matches)
    }

    fn draw_fusion(&self, key: RngKey, episodes: usize, shots: usize) -> Fusion {
        let model = &self.settings.model;
        let cells = (model.resolution / CELL_SIDE).pow(2) as u64;
        Fusion::draw(key, episodes, shots, cells, model.fusion_rate)
    }

    fn shots(&self, batch: &Batch) -> Vec<Tensor> {
        (0..self.settings.shots).map(|shot| batch.part(shot)).collect()
    }
}

fn episode(shots: &[Tensor]) -> Tensor {
    Tensor::cat(&Vec::from_iter(shots), 1).channels_to_batch(shots.len())
}

impl Stage for Networks<'_> {
    fn spec(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let adam = |rate: f64| {
            Adam::new(rate * self.rate_share, optimizer.beta1, optimizer.beta2)
                .weight_decay(optimizer.weight_decay)
        };
        let discriminator = Update::new(DISCRIMINATOR, "dis.", adam(optimizer.discriminator_rate));
        let generator = Update::new(GENERATOR, "gen.", adam(optimizer.generator_rate));
        ModelSpec::new(&self.vb, &[discriminator, generator])
    }

    fn request(&self) -> BatchRequest {
        let Settings { model, batch_size, .. } = self.settings;
        let request = BatchRequest::square(*batch_size, model.channels, model.resolution);
        BatchRequest { order: Sampler::DroppingLast, ..request }
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let draw = |update| self.draw_fusion(batch.rng(update), batch.size(), self.settings.shots);
        let fusions = [&draw(DISCRIMINATOR), &draw(GENERATOR)];
        self.losses(step, &episode(&self.shots(batch)), batch.labels(), fusions)
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo {
            inputs: Inputs::Episode,
            has_latent: false,
            variations: self.settings.sample.variations,
            input_parts: 0..self.settings.shots,
            ..GeneratorInfo::from_noise("gen.", self.settings.model.channels)
        }
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        let fusion = self.draw_fusion(request.rng(), 1, request.inputs().len());
        self.fake(&self.generator.encode(&episode(request.inputs())), &fusion).0
    }

    fn export_notes(&self) -> Vec<(&'static str, String)> {
        let how = format!(
            "Choose `base` at random. In a share {} of the cells, `shares` has the same random weights for the images, which sum to 1. In the others it is 1 for the base, and 0 for the rest",
            self.settings.model.fusion_rate
        );
        vec![("shares", how)]
    }

    fn exported(&self, request: &SampleRequest, _: [usize; 2]) -> Tensor {
        let encoded = self.generator.encode(&episode(request.inputs()));
        let ([_, rows, columns], Settings { shots, model, .. }) = (encoded.shape(), self.settings);
        let fusion =
            Fusion::draw(request.rng(), 1, *shots, (rows * columns) as u64, model.fusion_rate);
        self.generator.decode(&fusion.exported(&encoded))
    }

    fn preview_request(&self, count: usize) -> Option<BatchRequest> {
        let model = &self.settings.model;
        Some(BatchRequest::square(count, model.channels, model.resolution).held_out())
    }

    /// Shows an episode of an unseen class, and then the images generated from it.
    fn preview(&self, _: usize, batch: Option<&Batch>, key: RngKey) -> Vec<Tensor> {
        let batch = batch.expect("the generator has inputs");
        let mut strip = self.shots(batch);
        let encoded = self.generator.encode(&episode(&strip));
        strip.extend((0..self.settings.sample.variations).map(|variation| {
            let fusion = self.draw_fusion(key.at(variation), batch.size(), self.settings.shots);
            self.fake(&encoded, &fusion).0
        }));
        strip
    }
}
