//! One iteration: the discriminator's update, then the generator's with new draws.

use gantrain_data::{BatchRequest, ImageBatch, Resize, Sampler, Shape};
use gantrain_device::Result;
use gantrain_engine::nn::{self, Chain, Spectrum};
use gantrain_engine::{
    Adam, Attempt, ChunkedTensor, DualTensor, ModelSpec, Pass, SAMPLE, Tape, Update, Variable,
};
use gantrain_host::random::RngKey;

use super::discriminator::{DIS, Discriminator};
use super::fusion::{Fusion, fuse};
use super::generator::{CELL_SIDE, GEN, Generator};
use super::settings::Settings;
use crate::{
    DISCRIMINATOR, Elements, GENERATOR, GeneratorInfo, ImageSink, Inputs, Preview, SampleOptions,
    SampleRequest, Stage,
};

/// What an update is computed from.
#[derive(Clone, Copy)]
pub struct Draws<'e> {
    /// An episode's images, one after another.
    pub images: Elements<'e>,
    pub labels: &'e [usize],
    pub fusion: &'e Fusion,
}

pub struct Networks<'s> {
    settings: &'s Settings,
    /// Of the configured learning rates.
    rate_share: f64,
    generator: Generator,
    discriminator: Discriminator,
}

impl<'s> Networks<'s> {
    pub fn new(settings: &'s Settings, rate_share: f64) -> Self {
        Self {
            settings,
            rate_share,
            generator: Generator::new(&settings.model),
            discriminator: Discriminator::new(&settings.model),
        }
    }

    pub fn update_discriminator(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        let weight = self.settings.loss.discriminator_weight;
        self.in_one_forward(attempt, |attempt, spectrum| {
            attempt.pass(DISCRIMINATOR, |pass| {
                pass.each_chunk(true, |pass| {
                    let reals = self.reals(pass, draws.images)?;
                    let heads = self.judge(pass, spectrum, reals, ["adv_real", "cls_real"])?;
                    pass.minimise(heads, |tape, [scores, logits]| {
                        let scores = self.by_episode(tape, scores.primal);
                        let hinge = nn::term(tape, &scores.into(), move |scores| {
                            (-scores + 1.0).clamp_min(0.0) * weight
                        })?;
                        Ok([
                            ("d_adv_real", hinge),
                            (
                                "d_cls",
                                self.class_loss(tape, logits, draws.labels, self.settings.shots)?,
                            ),
                        ])
                    })
                })
            })?;
            if self.settings.loss.penalty_weight > 0.0 {
                self.penalise(attempt, spectrum, draws)
            } else {
                Ok(())
            }
        })?;
        self.in_one_forward(attempt, |attempt, spectrum| {
            attempt.pass(DISCRIMINATOR, |pass| {
                let [fake, _] = self.generate(pass, draws)?;
                pass.each_chunk_of([fake], |pass, [fake]| {
                    let [scores, _] = self.judge(pass, spectrum, fake, ["adv_fake", "cls_fake"])?;
                    pass.minimise([scores], |tape, [scores]| {
                        Ok([(
                            "d_adv_fake",
                            nn::term(tape, &scores, move |scores| {
                                (scores + 1.0).clamp_min(0.0) * weight
                            })?,
                        )])
                    })
                })
            })
        })
    }

    /// One logical forward of the discriminator, which is one power iteration however it is split.
    pub fn in_one_forward(
        &self,
        attempt: &mut Attempt,
        work: impl FnOnce(&mut Attempt, &Spectrum) -> Result<()>,
    ) -> Result<()> {
        let spectrum =
            attempt.pass(DISCRIMINATOR, |pass| self.discriminator.norms.advance(pass))?;
        work(attempt, &spectrum)?;
        attempt.pass(DISCRIMINATOR, |pass| spectrum.finish(pass))
    }

    /// On the gradient of the true class's logit, averaged over the whole batch. So its strength
    /// depends on the batch size, as in the reference, and never on the chunk's.
    pub fn penalise(&self, attempt: &mut Attempt, spectrum: &Spectrum, draws: Draws) -> Result<()> {
        let shots = self.settings.shots;
        attempt.penalty_pass(|pass| {
            let share = ((pass.batch_size() * shots) as f64).recip();
            pass.each_chunk(true, |pass| {
                let true_logits = move |tape: &mut _, images| {
                    let features = self.discriminator.features(tape, spectrum, images)?;
                    let logits = self.discriminator.classes.forward(tape, features)?;
                    let truth = self.truth(tape, logits.dims()[0], draws.labels, shots)?;
                    logits.map_linear(|logits| {
                        tape.leaky_relu_backward(logits, &truth, 0.0)
                            .and_then(|logits| tape.scale(logits, share))
                    })
                };
                let reals = self.reals(pass, draws.images)?;
                pass.penalise(
                    reals,
                    |pass, images| {
                        pass.per_sample([images], move |tape, [images]| {
                            Ok([true_logits(tape, images)?])
                        })
                        .map(|[logits]| logits)
                    },
                    |tape, gradient| {
                        let gradient = self.by_episode(tape, gradient);
                        let squares = nn::squared_norms(tape, gradient, 0.0)?;
                        tape.scale(squares, self.settings.loss.penalty_weight)
                    },
                )
            })
        })
    }

    pub fn update_generator(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        let (loss, norms) = (&self.settings.loss, &self.discriminator.norms);
        // The reference also judges the reals here. All that comes of it is a power iteration.
        let spectrum = &attempt
            .pass(GENERATOR, |pass| norms.advance(pass).and_then(|_| norms.advance(pass)))?;
        attempt.pass(GENERATOR, |pass| {
            let [fake, matrix] = self.generate(pass, draws)?;
            let reals = self.reals(pass, draws.images)?;
            pass.minimise([fake.clone(), reals, matrix], |tape, [fake, reals, matrix]| {
                let (fake, reals) =
                    (nn::subsample(tape, fake, CELL_SIDE)?, nn::subsample(tape, reals, CELL_SIDE)?);
                let target = fuse(tape, reals, matrix)?;
                Ok([(
                    "g_recon",
                    nn::mean_absolute_error(tape, fake, target, loss.reconstruction_weight)?,
                )])
            })?;
            pass.each_chunk_of([fake], |pass, [fake]| {
                let heads = self.judge(pass, spectrum, fake, ["adv_fake", "cls_fake"])?;
                pass.minimise(heads, |tape, [scores, logits]| {
                    Ok([
                        ("g_adv", tape.scale(scores.primal, -loss.generator_weight)?),
                        ("g_cls", self.class_loss(tape, logits, draws.labels, 1)?),
                    ])
                })
            })
        })
    }

    /// The fakes, and the matrices that fused them.
    fn generate<'a>(&'a self, pass: &mut Pass<'a>, draws: Draws<'a>) -> Result<[ChunkedTensor; 2]> {
        let reals = self.reals(pass, draws.images)?;
        let encoded = self.generator.encode(pass, reals)?;
        pass.observe("encoded", &encoded);
        self.fuse_and_decode(pass, encoded, draws.fusion)
    }

    fn fuse_and_decode<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        encoded: ChunkedTensor,
        fusion: &'a Fusion,
    ) -> Result<[ChunkedTensor; 2]> {
        let matrix = Chain::from(encoded.clone())
            .then(|tape, features| fusion.matrix(tape, features))
            .run(pass)?;
        let fused = Chain::from(encoded).merge(pass, matrix.clone().into(), fuse)?.run(pass)?;
        pass.observe("fused", &fused);
        let fake = self.generator.decode(pass, fused)?;
        pass.observe("fake", &fake);
        Ok([fake, matrix])
    }

    /// With a row for each image, so several for each sample.
    fn reals(&self, pass: &mut Pass, images: Elements) -> Result<ChunkedTensor> {
        self.shots(pass, images, self.settings.shots)
    }

    fn shots(&self, pass: &mut Pass, images: Elements, shots: usize) -> Result<ChunkedTensor> {
        let Shape { channels, size: [height, width], .. } = self.shape();
        let episodes = Chain::from(pass.input([shots * channels, height, width], images)?);
        episodes
            .then(move |tape, x| {
                nn::reshape(tape, x.clone(), [x.dims()[0] * shots, channels, height, width])
            })
            .run(pass)
    }

    /// Scores and logits, observed under these names.
    fn judge<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        spectrum: &'a Spectrum,
        images: ChunkedTensor,
        names: [&'static str; 2],
    ) -> Result<[ChunkedTensor; 2]> {
        let heads = pass.per_sample([images], move |tape, [images]| {
            let features = self.discriminator.features(tape, spectrum, images)?;
            Ok([
                self.discriminator.score.forward(tape, features.clone())?,
                self.discriminator.classes.forward(tape, features)?,
            ])
        })?;
        names.into_iter().zip(&heads).for_each(|(name, head)| pass.observe(name, head));
        Ok(heads)
    }

    fn class_loss(
        &self,
        tape: &mut Tape,
        logits: DualTensor,
        labels: &[usize],
        rows_each: usize,
    ) -> Result<Variable> {
        let rows = logits.dims()[0];
        let truth = self.truth(tape, rows, labels, rows_each)?;
        let losses = nn::cross_entropy(tape, logits.primal, truth)?;
        let losses = tape.reshape(losses, [rows / rows_each, rows_each, 1, 1]);
        let means = nn::sample_means(tape, losses)?;
        tape.scale(means, self.settings.loss.class_weight)
    }

    /// 1 at the true class of each row, with `rows_each` to an episode.
    fn truth(
        &self,
        tape: &mut Tape,
        rows: usize,
        labels: &[usize],
        rows_each: usize,
    ) -> Result<Variable> {
        let classes = self.settings.model.classes;
        let truth = tape
            .draw([rows / rows_each, rows_each * classes, 1, 1], |episode, index| {
                f64::from(index % classes == labels[episode])
            })?;
        Ok(tape.reshape(truth, [rows, classes, 1, 1]))
    }

    /// From a row for each image to one for each episode.
    fn by_episode(&self, tape: &mut Tape, x: Variable) -> Variable {
        let ([rows, channels, height, width], shots) = (x.dims(), self.settings.shots);
        tape.reshape(x, [rows / shots, shots * channels, height, width])
    }

    fn shape(&self) -> Shape {
        let side = self.settings.model.resolution;
        Shape {
            channels: self.settings.model.channels,
            size: [side; 2],
            resize: Resize::Pyramid { full_side: side },
        }
    }

    fn draw_fusion(&self, key: RngKey, episodes: usize) -> Fusion {
        let Settings { model, shots, .. } = self.settings;
        Fusion::draw(
            key,
            episodes,
            *shots,
            (model.resolution / CELL_SIDE).pow(2),
            model.fusion_rate,
        )
    }

    fn episodes(&self, images: &ImageBatch) -> impl Fn(usize, usize) -> f64 {
        let len = self.shape().bytes();
        move |episode, index| images.value(episode, index / len, index % len)
    }
}

impl Stage for Networks<'_> {
    fn name(&self) -> String {
        format!("{0}x{0}", self.settings.model.resolution)
    }

    fn layout(&self) -> ModelSpec {
        let optimizer = &self.settings.optimizer;
        let adam = |rate: f64| Adam {
            weight_decay: optimizer.weight_decay,
            ..Adam::like_pytorch(rate * self.rate_share, optimizer.beta1, optimizer.beta2)
        };
        ModelSpec {
            params: self.generator.params().chain(self.discriminator.params()).collect(),
            updates: vec![
                Update::new(DISCRIMINATOR, DIS, adam(optimizer.discriminator_rate)),
                Update::new(GENERATOR, GEN, adam(optimizer.generator_rate)),
            ],
            optimizer_resets: 0,
        }
    }

    fn request(&self, images_seen: u64) -> BatchRequest {
        BatchRequest {
            images_seen,
            ..BatchRequest::new(self.settings.batch_size, self.shape(), Sampler::DroppingLast)
        }
    }

    fn update(
        &self,
        name: &str,
        attempt: &mut Attempt,
        images: &ImageBatch,
        key: RngKey,
    ) -> Result<()> {
        let labels = Vec::from_iter((0..images.len()).map(|episode| images.label(episode)));
        let draws = Draws {
            images: &self.episodes(images),
            labels: &labels,
            fusion: &self.draw_fusion(key.named(name), images.len()),
        };
        if name == DISCRIMINATOR {
            self.update_discriminator(attempt, draws)
        } else {
            self.update_generator(attempt, draws)
        }
    }

    /// An episode of an unseen class, and then what is made of it.
    fn preview(&self, count: usize) -> Preview {
        let Settings { model, sample, shots, .. } = self.settings;
        Preview {
            request: Some(BatchRequest {
                held_out: true,
                ..BatchRequest::new(count, self.shape(), Sampler::Epochs)
            }),
            strip: vec![model.channels; shots + sample.variations],
        }
    }

    fn generation(&self, choices: &SampleOptions) -> anyhow::Result<GeneratorInfo> {
        choices.check(false, false)?;
        Ok(GeneratorInfo {
            inputs: Inputs::Episode,
            has_latent: false,
            variations: self.settings.sample.variations,
            input_parts: 0..self.settings.shots,
            ..GeneratorInfo::from_noise(GEN, self.settings.model.channels)
        })
    }

    fn generate(
        &self,
        attempt: &mut Attempt,
        sample_request: &SampleRequest,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        let (SampleRequest { seeds, inputs, .. }, model) = (sample_request, &self.settings.model);
        let cells = (model.resolution / CELL_SIDE).pow(2);
        let fusion = Fusion::draw(seeds[0].key(), 1, inputs.len(), cells, model.fusion_rate);
        let len = self.shape().bytes();
        attempt.pass(sample_request.pass, |pass| {
            let shots =
                self.shots(pass, &|_, index| inputs[index / len].value(index % len), inputs.len())?;
            let encoded = self.generator.encode(pass, shots)?;
            let [fake, _] = self.fuse_and_decode(pass, encoded, &fusion)?;
            pass.show(&fake, |value| sink.set_next(0, value))
        })
    }

    fn sample(
        &self,
        attempt: &mut Attempt,
        images: Option<&ImageBatch>,
        key: RngKey,
        sink: &mut dyn ImageSink,
    ) -> Result<()> {
        let (images, shots) = (images.expect("the preview asks for images"), self.settings.shots);
        let fusions = Vec::from_iter(
            (0..self.settings.sample.variations)
                .map(|variation| self.draw_fusion(key.at(variation), images.len())),
        );
        attempt.pass(SAMPLE, |pass| {
            pass.each_chunk(true, |pass| {
                let (reals, mut places) = (
                    self.reals(pass, &self.episodes(images))?,
                    (0..).map(|index| index / self.shape().bytes() % shots),
                );
                pass.show(&reals, |value| sink.set_next(places.next().unwrap_or_default(), value))?;
                let encoded = self.generator.encode(pass, reals)?;
                fusions.iter().zip(shots..).try_for_each(|(fusion, place)| {
                    let [fake, _] = self.fuse_and_decode(pass, encoded.clone(), fusion)?;
                    pass.show(&fake, |value| sink.set_next(place, value))
                })
            })
        })
    }
}
