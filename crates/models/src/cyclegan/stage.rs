//! One iteration: the generators' update, then the discriminators' on the fakes from before it.

use gantrain_data::{BatchRequest, ImageBatch};
use gantrain_device::Result;
use gantrain_engine::{Attempt, ChunkedTensor, ModelSpec, Pass, SAMPLE, Update, nn};
use gantrain_host::random::RngKey;

use super::pool::Pool;
use super::{CycleGan, Loss};
use crate::translation::{Discriminator, Generator, Settings, with_sides};
use crate::{
    DISCRIMINATOR, GENERATOR, GeneratorInfo, ImageSink, Planes, Preview, SampleOptions,
    SampleRequest, Stage,
};

/// The reference's names for what belongs to one direction.
pub struct Names {
    generator: &'static str,
    discriminator: &'static str,
    cycle: &'static str,
    identity: &'static str,
    target: &'static str,
    pub fake: &'static str,
    reconstruction: &'static str,
    real_scores: &'static str,
    fake_scores: &'static str,
}

const NAMES: [Names; 2] = [
    Names {
        generator: "G_A",
        discriminator: "D_A",
        cycle: "cycle_A",
        identity: "idt_A",
        target: "B",
        fake: "fake_B",
        reconstruction: "rec_A",
        real_scores: "pred_real_B",
        fake_scores: "pred_fake_B",
    },
    Names {
        generator: "G_B",
        discriminator: "D_B",
        cycle: "cycle_B",
        identity: "idt_B",
        target: "A",
        fake: "fake_A",
        reconstruction: "rec_B",
        real_scores: "pred_real_A",
        fake_scores: "pred_fake_A",
    },
];

/// A to B, or B to A. The discriminator and the pool are of the domain that it leads to.
pub struct Direction {
    pub names: &'static Names,
    pub generator: Generator,
    discriminator: Discriminator,
    pool: Pool,
    cycle_weight: f64,
}

pub struct Networks<'s> {
    settings: &'s Settings,
    loss: &'s Loss,
    finished_epochs: u64,
    pub directions: [Direction; 2],
}

impl<'s> Networks<'s> {
    pub(super) fn new(CycleGan { settings, loss }: &'s CycleGan, finished_epochs: u64) -> Self {
        let channels = channels(settings);
        let direction = |from: usize| {
            let (names, outputs) = (&NAMES[from], channels[1 - from]);
            Direction {
                names,
                generator: Generator::new(settings, names.generator, [channels[from], outputs]),
                discriminator: Discriminator::new(settings, names.discriminator, outputs),
                pool: Pool { domain: names.target, capacity: loss.pool_size },
                cycle_weight: [loss.cycle_weight_a, loss.cycle_weight_b][from],
            }
        };
        Self { settings, loss, finished_epochs, directions: [0, 1].map(direction) }
    }

    /// The loss falls into four graphs, which go backward one at a time. In this order each network
    /// still sees its inputs in the reference's order, which matters to running statistics.
    pub fn update_generators(
        &self,
        attempt: &mut Attempt,
        reals: [Planes; 2],
        key: RngKey,
    ) -> Result<()> {
        let per_sample = self.settings.is_per_sample();
        attempt.pass(GENERATOR, |pass| {
            for from in 0..2 {
                let [fake] = pass.chunk_by_chunk(per_sample, |pass| {
                    Ok([self.cycle(pass, from, reals[from].input(pass)?, key)?])
                })?;
                pass.carry(NAMES[from].fake, fake)?;
            }
            for from in (0..2).filter(|_| self.loss.identity_share > 0.0) {
                let (Direction { names, generator, .. }, to) = (&self.directions[from], 1 - from);
                let weight = self.loss.identity_share * self.directions[to].cycle_weight;
                pass.each_chunk(per_sample, |pass| {
                    let real = reals[to].input(pass)?;
                    let same = generator.forward(pass, real.clone(), key.named(names.identity))?;
                    pass.observe(names.identity, &same);
                    pass.minimise([same, real], |tape, [same, real]| {
                        Ok([(names.identity, nn::mean_absolute_error(tape, same, real, weight)?)])
                    })
                })?;
            }
            Ok(())
        })
    }

    /// `seen` images of each domain came before these.
    pub fn update_discriminators(
        &self,
        attempt: &mut Attempt,
        reals: [Planes; 2],
        seen: u64,
        key: RngKey,
    ) -> Result<()> {
        let per_sample = self.settings.is_per_sample();
        attempt.pass(DISCRIMINATOR, |pass| {
            for (from, direction @ Direction { names, pool, .. }) in
                self.directions.iter().enumerate()
            {
                let ([_, height, width], real) = (reals[from].dims, reals[1 - from]);
                let fresh = pass.carried(names.fake, [real.dims[0], height, width])?;
                let fakes = pool.exchange(pass, fresh, seen, key.named(names.target));
                pass.each_chunk(per_sample, |pass| {
                    self.judge(pass, direction, real.input(pass)?, true)
                })?;
                pass.each_chunk(per_sample, |pass| {
                    let fakes = pass.adopt(fakes.clone())?;
                    self.judge(pass, direction, fakes, false)
                })?;
            }
            Ok(())
        })
    }

    /// Returns the fakes.
    fn cycle<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        from: usize,
        real: ChunkedTensor,
        key: RngKey,
    ) -> Result<ChunkedTensor> {
        let Direction { names, discriminator, cycle_weight, .. } = &self.directions[from];
        let [fake, back] = self.there_and_back(pass, from, real.clone(), key)?;
        pass.minimise([back, real], |tape, [back, real]| {
            Ok([(names.cycle, nn::mean_absolute_error(tape, back, real, *cycle_weight)?)])
        })?;
        let scores = discriminator.scores(pass, fake.clone())?;
        pass.observe(names.fake_scores, &scores);
        pass.minimise([scores], |tape, [scores]| {
            Ok([(names.generator, self.loss.gan_mode.loss(tape, &scores, true)?)])
        })?;
        Ok(fake)
    }

    fn there_and_back<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        from: usize,
        real: ChunkedTensor,
        key: RngKey,
    ) -> Result<[ChunkedTensor; 2]> {
        let names = &NAMES[from];
        let fake = self.directions[from].generator.forward(pass, real, key.named(names.fake))?;
        let back = self.directions[1 - from].generator.forward(
            pass,
            fake.clone(),
            key.named(names.reconstruction),
        )?;
        pass.observe(names.fake, &fake);
        pass.observe(names.reconstruction, &back);
        Ok([fake, back])
    }

    fn judge<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        direction: &'a Direction,
        images: ChunkedTensor,
        are_real: bool,
    ) -> Result<()> {
        let (names, scores) = (direction.names, direction.discriminator.scores(pass, images)?);
        pass.observe(if are_real { names.real_scores } else { names.fake_scores }, &scores);
        pass.minimise([scores], |tape, [scores]| {
            let loss = self.loss.gan_mode.loss(tape, &scores, are_real)?;
            Ok([(names.discriminator, tape.scale(loss, 0.5)?)])
        })
    }
}

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        self.settings.stage_name()
    }

    fn layout(&self) -> ModelSpec {
        let (adam, [height, width]) =
            (self.settings.adam(self.finished_epochs), self.request(0).shape.size);
        let mut params = Vec::new();
        for (from, Direction { generator, discriminator, pool, .. }) in
            self.directions.iter().enumerate()
        {
            params.extend(generator.params.iter().chain(&discriminator.params).cloned());
            params.extend(pool.params([channels(self.settings)[1 - from], height, width]));
        }
        ModelSpec {
            params,
            updates: vec![
                Update::new(GENERATOR, "G_", adam),
                Update::new(DISCRIMINATOR, "D_", adam),
            ],
            optimizer_resets: 0,
        }
    }

    fn request(&self, images_seen: u64) -> BatchRequest {
        self.settings.request(images_seen)
    }

    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
        with_sides(images, |reals| match name {
            GENERATOR => self.update_generators(attempt, reals, key.named("dropout")),
            _ => self.update_discriminators(attempt, reals, images.position(), key.named("pool")),
        })
    }

    /// For each domain: an image, its translation, and that translated back.
    fn preview(&self, count: usize) -> Preview {
        let [a, b] = channels(self.settings);
        Preview {
            request: Some(self.settings.preview_request(count)),
            strip: vec![a, b, a, b, a, b],
        }
    }

    fn generation(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        choices.check(true, false)?;
        let from = usize::from(choices.reversed);
        Ok(GeneratorInfo::translating(["G_A.", "G_B."][from], channels(self.settings), from))
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        self.directions[usize::from(sample_request.choices.reversed)].generator.generate(
            attempt,
            sample_request,
            sink,
        )
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        with_sides(images.expect("the preview asks for images"), |reals| {
            attempt.pass(SAMPLE, |pass| {
                (0..2).try_for_each(|from| {
                    pass.each_chunk(true, |pass| {
                        let real = reals[from].input(pass)?;
                        let [fake, back] = self.there_and_back(pass, from, real.clone(), key)?;
                        [real, fake, back].iter().zip(3 * from..).try_for_each(|(batch, place)| {
                            pass.show(batch, |value| sink.set_next(place, value))
                        })
                    })
                })
            })
        })
    }
}

fn channels(settings: &Settings) -> [usize; 2] {
    [settings.model.input_channels, settings.model.output_channels]
}
