//! One iteration: the generator's update and the discriminator's, each followed by its lazy regularizer.

use std::rc::Rc;

use gantrain_data::BatchRequest;
use gantrain_graph::nn::{GanLoss, VarBuilder, r1_penalty};
use gantrain_graph::{Adam, Init, ModelSpec, Step, Tensor, Update};
use gantrain_recipe::{Batch, GeneratorInfo, SampleRequest, SchedulePoint, Stage};

use super::ada::Controller;
use super::augment::Transform;
use super::discriminator::Discriminator;
use super::generator::Generator;
use super::settings::Settings;
use super::{PATH_PENALTY, R1_PENALTY};
use crate::{DISCRIMINATOR, GENERATOR};

const W_AVG_DECAY: f64 = 0.995;

/// A step's data and random draws. Each is asked for by the name of the update that uses it.
pub trait StepInputs {
    fn real(&self) -> (Tensor, Vec<usize>);
    fn fake(&self, update: &str) -> FakeInputs;
    /// The direction in which the path length is measured.
    fn path_noise(&self, shape: [usize; 3]) -> Tensor;
    fn transforms(&self, update: &str, is_real: bool) -> Option<Rc<[Transform]>>;
}

pub struct FakeInputs {
    pub latents: [Tensor; 2],
    /// The styles from this one on come from the second latent.
    pub cutoff: usize,
    pub labels: Vec<usize>,
    pub noise: Vec<Tensor>,
}

pub struct Networks<'s> {
    settings: &'s Settings,
    at: SchedulePoint,
    vb: VarBuilder,
    generator: Generator<'s>,
    discriminator: Discriminator<'s>,
    controller: Controller<'s>,
    pl_mean: Tensor,
}

impl<'s> Networks<'s> {
    pub fn new(settings: &'s Settings, at: SchedulePoint) -> Self {
        let Settings { model, augment, optimizer, .. } = settings;
        let vb = VarBuilder::new();
        Self {
            settings,
            at,
            generator: Generator::new(model, vb.pp("gen")),
            discriminator: Discriminator::new(model, optimizer.freeze_layers, vb.pp("dis")),
            controller: Controller::new(augment, vb.pp("ada")),
            pl_mean: vb.buffer(&[], "loss.pl_mean", Init::Constant(0.0)),
            vb,
        }
    }

    pub fn losses(&self, step: &mut Step, inputs: &dyn StepInputs) {
        let Settings { loss, augment, .. } = self.settings;
        let scores = |update, is_real: bool, images: &Tensor, labels: Option<&Tensor>| {
            let [shown, scored] =
                if is_real { ["real_aug", "d_real"] } else { ["fake_aug", "d_fake"] };
            let augmented = inputs
                .transforms(update, is_real)
                .map(|own| augment.pipeline.apply(images, &own).named(shown));
            self.discriminator.scores(augmented.as_ref().unwrap_or(images), labels).named(scored)
        };

        let (fake, _, labels) = self.fake(step, inputs.fake(GENERATOR));
        step.minimize(
            "g_adv",
            GanLoss::Vanilla.g(&scores(GENERATOR, false, &fake, labels.as_ref())),
        );
        step.optimize(GENERATOR);

        if step.makes(PATH_PENALTY) {
            let (fake, ws, _) = self.fake(step, inputs.fake(PATH_PENALTY));
            let penalty =
                self.path_length_penalty(step, &fake, &ws, &inputs.path_noise(fake.shape()));
            step.minimize_weighted(
                "path_length",
                loss.pl_interval as f64,
                penalty * loss.pl_weight,
            );
            step.optimize(PATH_PENALTY);
        }

        let (fake, _, labels) = self.fake(step, inputs.fake(DISCRIMINATOR));
        let fake_scores = scores(DISCRIMINATOR, false, &fake.detach(), labels.as_ref());
        step.minimize("d_adv_fake", GanLoss::Vanilla.d_fake(&fake_scores));
        let (real, labels) = inputs.real();
        let (batch_size, labels) = (labels.len(), self.one_hot(labels));
        let real_scores = scores(DISCRIMINATOR, true, &real, labels.as_ref());
        step.minimize("d_adv_real", GanLoss::Vanilla.d_real(&real_scores));
        step.log("real_sign", &real_scores.sign());
        self.controller.log(step);
        let ends_interval = (self.at.steps_taken + 1).is_multiple_of(augment.interval as u64);
        let images = ends_interval.then_some(augment.interval * batch_size);
        // As in the reference, R1's scores count too, so the probability moves after them.
        let has_r1 = step.makes(R1_PENALTY);
        self.controller.observe(step, &real_scores, images.filter(|_| !has_r1));
        step.optimize(DISCRIMINATOR);

        if has_r1 {
            let real_scores = scores(R1_PENALTY, true, &real, labels.as_ref());
            let penalty = r1_penalty(&real_scores, &real) * (loss.r1_gamma / 2.0);
            step.minimize_weighted("r1", loss.r1_interval as f64, penalty);
            self.controller.observe(step, &real_scores, images);
            step.optimize(R1_PENALTY);
        }
    }

    /// The images, their styles and their labels.
    fn fake(&self, step: &mut Step, inputs: FakeInputs) -> (Tensor, Tensor, Option<Tensor>) {
        let FakeInputs { latents, cutoff, labels, noise } = inputs;
        let (generator, labels) = (&self.generator, self.one_hot(labels));
        let map = |latent| generator.mapping.forward(Some(latent), labels.as_ref());
        let w = map(&latents[0]);
        step.update_running_mean(&generator.w_avg, &w, W_AVG_DECAY);
        let shares = Tensor::from_fn([self.settings.model.styles(), 1, 1], move |_, style| {
            f64::from(style >= cutoff)
        });
        let other =
            (self.settings.loss.style_mixing_prob > 0.0).then(|| (map(&latents[1]), shares));
        let ws = generator.styles(&w, other).named("ws");
        (generator.synthesize(&ws, Some(&noise)).named("fake"), ws, labels)
    }

    /// The squared distance of each path length from their running mean, which it moves.
    fn path_length_penalty(
        &self,
        step: &mut Step,
        fake: &Tensor,
        ws: &Tensor,
        noise: &Tensor,
    ) -> Tensor {
        let Settings { model, loss, .. } = self.settings;
        let gradient = (fake * (noise / model.resolution as f64)).grad(ws).named("pl_grads");
        let lengths = (gradient.squared_norm() / model.styles() as f64).sqrt().named("pl_lengths");
        let mean = lengths.batch_mean();
        step.update_running_mean(&self.pl_mean, &mean, 1.0 - loss.pl_decay);
        (lengths - self.pl_mean.lerp(&mean, loss.pl_decay)).square()
    }

    fn one_hot(&self, labels: Vec<usize>) -> Option<Tensor> {
        let classes = self.settings.model.classes;
        (classes > 0).then(|| Tensor::one_hot(labels, classes))
    }

    fn ema_decay(&self) -> f64 {
        let optimizer = &self.settings.optimizer;
        let mut half_life = 1000.0 * optimizer.ema_kimg;
        if optimizer.ema_rampup > 0.0 {
            half_life = half_life.min(optimizer.ema_rampup * self.at.images_seen as f64);
        }
        0.5f64.powf(self.settings.batch_size as f64 / half_life.max(1e-8))
    }
}

struct Draws<'d> {
    networks: &'d Networks<'d>,
    batch: &'d Batch,
    probability: Option<f64>,
}

impl StepInputs for Draws<'_> {
    fn real(&self) -> (Tensor, Vec<usize>) {
        (self.batch.images(), self.batch.labels())
    }

    fn fake(&self, update: &str) -> FakeInputs {
        let (Settings { model, loss, .. }, key) = (self.networks.settings, self.batch.rng(update));
        let styles = model.styles();
        let mixes = key.named("mixes").uniform() < loss.style_mixing_prob;
        let noise = (0..).zip(self.networks.generator.noise_shapes());
        FakeInputs {
            latents: [0, 1]
                .map(|own| Tensor::randn([model.z_dim, 1, 1], key.named("latents").at(own))),
            cutoff: if mixes {
                1 + key.named("cutoff").below(styles as u64 - 1) as usize
            } else {
                styles
            },
            labels: self.batch.random_labels(key.named("labels")),
            noise: noise
                .map(|(layer, shape)| Tensor::randn(shape, key.named("noise").at(layer)))
                .collect(),
        }
    }

    fn path_noise(&self, shape: [usize; 3]) -> Tensor {
        Tensor::randn(shape, self.batch.rng("path noise"))
    }

    fn transforms(&self, update: &str, is_real: bool) -> Option<Rc<[Transform]>> {
        let (Settings { model, augment, .. }, p) = (self.networks.settings, self.probability?);
        let key = self.batch.rng(update).named("augment").at(is_real.into());
        let draw = |sample| augment.pipeline.draw(p, model.resolution, key.at(sample));
        Some((0..self.batch.size()).map(draw).collect())
    }
}

impl Stage for Networks<'_> {
    fn spec(&self) -> ModelSpec {
        let Settings { loss, optimizer, .. } = self.settings;
        // A lazy regularizer takes steps too, so each step counts for that much less.
        let adam = |rate: f64, interval: usize| {
            let share = interval as f64 / (interval + 1) as f64;
            Adam::new(rate * share, optimizer.beta1.powf(share), optimizer.beta2.powf(share))
                .eps(optimizer.epsilon)
        };
        let for_generator = adam(optimizer.learning_rate, loss.pl_interval);
        let for_discriminator =
            adam(optimizer.discriminator_rate.unwrap_or(optimizer.learning_rate), loss.r1_interval);
        let path = Update::new(PATH_PENALTY, "gen.", for_generator).every(loss.pl_interval as u64);
        let r1 = Update::new(R1_PENALTY, "dis.", for_discriminator).every(loss.r1_interval as u64);
        // The reference's Adam also steps the weights that a regularizer does not depend on.
        let updates = [
            Some(Update::new(GENERATOR, "gen.", for_generator)),
            (loss.pl_weight > 0.0)
                .then(|| path.batch_shrink(loss.pl_batch_shrink).zero_missing_grads()),
            // By then the generator and `w_avg` have made all of the step's moves.
            Some(
                Update::new(DISCRIMINATOR, "dis.", for_discriminator)
                    .ema_of_weights("gen.", self.ema_decay()),
            ),
            (loss.r1_gamma > 0.0).then(|| r1.zero_missing_grads()),
        ];
        ModelSpec::new(&self.vb, &Vec::from_iter(updates.into_iter().flatten()))
    }

    fn request(&self) -> BatchRequest {
        let Settings { data, model, batch_size, .. } = self.settings;
        BatchRequest::square(*batch_size, model.channels, model.resolution).mirror(data.mirror)
    }

    fn accepts_batch(&self, batch_size: usize) -> bool {
        self.settings.model.stddev().accepts(batch_size)
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let probability = self.controller.probability(step);
        self.losses(step, &Draws { networks: self, batch, probability })
    }

    fn generator(&self) -> GeneratorInfo {
        let model = &self.settings.model;
        GeneratorInfo::from_noise("gen.", model.channels)
            .with_classes(model.classes)
            .with_styles(model.styles())
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        let (generator, model) = (&self.generator, &self.settings.model);
        let map = |request: &SampleRequest| {
            let labels = self.one_hot(request.labels(model.classes));
            let w =
                generator.mapping.forward(Some(&request.numpy_randn(model.z_dim)), labels.as_ref());
            request.truncation().map_or(w.clone(), |psi| generator.w_avg.lerp(&w, psi))
        };
        let w = map(request);
        let other =
            request.second_seeds(model.styles()).map(|(other, shares)| (map(&other), shares));
        generator.synthesize(&generator.styles(&w, other), None)
    }
}
