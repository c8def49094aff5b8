//! One iteration: the generators' update, then the discriminators' on the fakes from before it.

use std::ops::Range;

use anyhow::Result;
use gantrain_data::BatchRequest;
use gantrain_graph::nn::{GanLoss, ImagePool, VarBuilder, l1_loss};
use gantrain_graph::{Adam, ModelSpec, Step, Tensor, Update};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Batch, GeneratorInfo, SampleOptions, SampleRequest, Stage};

use super::{CycleGan, Loss};
use crate::translation::{Generator, PatchGan, Settings};
use crate::{DISCRIMINATOR, GENERATOR};

// The reference's names, for the direction from A to B and for that from B to A.
const G: [&str; 2] = ["G_A", "G_B"];
const D: [&str; 2] = ["D_A", "D_B"];
const TARGET: [&str; 2] = ["B", "A"];
const FAKE: [&str; 2] = ["fake_B", "fake_A"];
const RECONSTRUCTION: [&str; 2] = ["rec_A", "rec_B"];
const CYCLE: [&str; 2] = ["cycle_A", "cycle_B"];
const IDENTITY: [&str; 2] = ["idt_A", "idt_B"];
const REAL_SCORES: [&str; 2] = ["pred_real_B", "pred_real_A"];
const FAKE_SCORES: [&str; 2] = ["pred_fake_B", "pred_fake_A"];

/// A generator, a discriminator and a pool for each direction. The last two belong to the domain
/// that the direction leads to.
pub struct Networks<'s> {
    settings: &'s Settings,
    loss: &'s Loss,
    adam: Adam,
    vb: VarBuilder,
    generators: [Generator; 2],
    discriminators: [PatchGan; 2],
    pools: [ImagePool; 2],
}

impl<'s> Networks<'s> {
    pub fn new(CycleGan { settings, loss }: &'s CycleGan, finished_epochs: u64) -> Self {
        let vb = settings.var_builder();
        let [a, b] = settings.channels();
        let [height, width] = settings.request().shape.size;
        Self {
            settings,
            loss,
            adam: settings.adam(finished_epochs),
            generators: [0, 1].map(|i| Generator::new(settings, [[a, b], [b, a]][i], vb.pp(G[i]))),
            discriminators: [0, 1].map(|i| PatchGan::new(settings, [b, a][i], vb.pp(D[i]))),
            pools: [0, 1].map(|i| {
                ImagePool::new(TARGET[i], loss.pool_size, [[b, a][i], height, width], &vb)
            }),
            vb,
        }
    }

    /// `positions` are those of the images in the whole run.
    pub fn losses(
        &self,
        step: &mut Step,
        reals: &[Tensor; 2],
        positions: Range<u64>,
        [dropout, pool]: [RngKey; 2],
    ) {
        let gan = GanLoss::from(self.loss.gan_mode);
        let weights = [self.loss.cycle_weight_a, self.loss.cycle_weight_b];
        let scores = |i: usize, x: &Tensor, name| x.apply(&self.discriminators[i]).named(name);

        let fakes = [0, 1].map(|i| {
            let [fake, back] = self.there_and_back(i, &reals[i], dropout);
            step.minimize(CYCLE[i], l1_loss(&back, &reals[i]) * weights[i]);
            step.minimize(G[i], gan.g(&scores(i, &fake, FAKE_SCORES[i])));
            fake
        });
        for i in (0..2).filter(|_| self.loss.identity_share > 0.0) {
            let real = &reals[1 - i];
            let same = self.generators[i].translate(real, dropout.named(IDENTITY[i]));
            let weight = self.loss.identity_share * weights[1 - i];
            step.minimize(IDENTITY[i], l1_loss(&same.named(IDENTITY[i]), real) * weight);
        }
        step.optimize(GENERATOR);

        for i in 0..2 {
            let fake =
                self.pools[i].query(step, &fakes[i], positions.clone(), pool.named(TARGET[i]));
            step.minimize(D[i], gan.d_real(&scores(i, &reals[1 - i], REAL_SCORES[i])) * 0.5);
            step.minimize(D[i], gan.d_fake(&scores(i, &fake, FAKE_SCORES[i])) * 0.5);
        }
        step.optimize(DISCRIMINATOR);
    }

    fn there_and_back(&self, i: usize, real: &Tensor, dropout: RngKey) -> [Tensor; 2] {
        let fake = self.generators[i].translate(real, dropout.named(FAKE[i])).named(FAKE[i]);
        let back = self.generators[1 - i].translate(&fake, dropout.named(RECONSTRUCTION[i]));
        [fake, back.named(RECONSTRUCTION[i])]
    }
}

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        self.settings.stage_name()
    }

    fn spec(&self) -> ModelSpec {
        let generators = Update::new(GENERATOR, "G_", self.adam);
        ModelSpec::new(&self.vb, &[generators, Update::new(DISCRIMINATOR, "D_", self.adam)])
    }

    fn request(&self) -> BatchRequest {
        self.settings.request()
    }

    fn step(&self, step: &mut Step, batch: &Batch) {
        let keys = [batch.rng("dropout"), batch.rng("pool")];
        self.losses(step, &[batch.part(0), batch.part(1)], batch.positions(), keys)
    }

    fn generator(&self) -> GeneratorInfo {
        GeneratorInfo::translating("G_A.", self.settings.channels(), 0)
    }

    fn generator_for(&self, options: &SampleOptions) -> Result<GeneratorInfo> {
        options.check(true, false, &self.generator())?;
        let reverse = || GeneratorInfo::translating("G_B.", self.settings.channels(), 1);
        Ok(if options.reversed { reverse() } else { self.generator() })
    }

    fn generate(&self, request: &SampleRequest) -> Tensor {
        self.generators[usize::from(request.reversed)]
            .translate(&request.inputs()[0], request.rng())
    }

    /// Shows, for each domain, an image, its translation, and that translated back.
    fn preview(&self, _: usize, batch: Option<&Batch>, key: RngKey) -> Vec<Tensor> {
        let batch = batch.expect("the generator has inputs");
        let strips = [0, 1].map(|i| {
            let [fake, back] = self.there_and_back(i, &batch.part(i), key);
            [batch.part(i), fake, back]
        });
        strips.concat()
    }
}
