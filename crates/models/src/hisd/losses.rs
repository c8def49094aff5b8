//! What each update minimises. No layer couples samples, so each chunk goes through whole.

use gantrain_device::{Axis, Result};
use gantrain_engine::{Attempt, ChunkedTensor, Param, Pass, nn};

use super::blocks::Builder;
use super::discriminator::{Branch, Discriminator};
use super::generator::Generator;
use super::settings::Settings;
use crate::{DISCRIMINATOR, Elements, GENERATOR, Planes};

/// What the generator's update leaves for the discriminator's: two images, and their styles.
const CARRIED: [&str; 4] = ["x_trg", "x_cyc", "s_trg", "s"];
const BRANCHES: [Branch; 2] = [Branch::Translated, Branch::Cycled];

/// What a step is computed from.
#[derive(Clone, Copy)]
pub struct Draws<'e> {
    pub images: Planes<'e>,
    pub conditions: Elements<'e>,
    pub noise: Elements<'e>,
    pub tag: usize,
    /// The images' attribute, and the one that they are translated to.
    pub source: usize,
    pub target: usize,
}

pub struct Networks<'s> {
    pub settings: &'s Settings,
    pub generator: Generator,
    discriminator: Discriminator,
    pub params: Vec<Param>,
}

impl<'s> Networks<'s> {
    pub fn new(settings: &'s Settings) -> Self {
        let mut builder = Builder { init: settings.model.init.into(), params: Vec::new() };
        let (generator, discriminator) =
            (Generator::new(&mut builder, settings), Discriminator::new(&mut builder, settings));
        Self { settings, generator, discriminator, params: builder.params }
    }

    pub fn update_generator(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        self.carry_cycle(attempt, draws, true)
    }

    /// Only a test leaves out the losses.
    pub fn carry_cycle(
        &self,
        attempt: &mut Attempt,
        draws: Draws,
        with_losses: bool,
    ) -> Result<()> {
        let (generator, tag) = (&self.generator, draws.tag);
        attempt.pass(GENERATOR, |pass| {
            let carried = pass.chunk_by_chunk(true, |pass| {
                let (x, noise) = (
                    draws.images.input(pass)?,
                    pass.input([self.settings.model.noise_size, 1, 1], draws.noise)?,
                );
                let (e, s, s_trg) = (
                    generator.encode(pass, &x)?,
                    generator.extract(pass, &x, tag)?,
                    generator.invent(pass, &noise, tag, draws.target)?,
                );
                let x_trg = generator.restyle(pass, &e, tag, &s_trg)?;
                let x_cyc = generator
                    .encode(pass, &x_trg)
                    .and_then(|e_trg| generator.restyle(pass, &e_trg, tag, &s))?;
                let cycle = [x_trg, x_cyc, s_trg, s];
                pass.observe("e", &e);
                CARRIED.into_iter().zip(&cycle).for_each(|(name, batch)| pass.observe(name, batch));
                if with_losses {
                    self.generator_losses(pass, draws, [&x, &e], &cycle)?;
                }
                Ok(cycle)
            })?;
            CARRIED.into_iter().zip(carried).try_for_each(|(name, batch)| pass.carry(name, batch))
        })
    }

    /// Each side branch goes backward as soon as its loss is known.
    fn generator_losses<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        draws: Draws<'a>,
        [x, e]: [&ChunkedTensor; 2],
        [x_trg, x_cyc, s_trg, s]: &[ChunkedTensor; 4],
    ) -> Result<()> {
        let (generator, loss) = (&self.generator, &self.settings.loss);
        let compare = |pass: &mut Pass<'a>, name, weight, a: ChunkedTensor, b: &ChunkedTensor| {
            pass.minimise_weighted(weight, [a, b.clone()], |tape, [a, b]| {
                Ok([(name, nn::mean_absolute_error(tape, a, b, 1.0)?)])
            })
        };
        compare(pass, "g_rec", loss.reconstruction_weight, x_cyc.clone(), x)?;
        for (name, style) in [("x_rec", None), ("x_slf", Some(s))] {
            pass.branch(|pass| {
                let same = match style {
                    Some(style) => generator.restyle(pass, e, draws.tag, style)?,
                    None => generator.decode(pass, e)?,
                };
                pass.observe(name, &same);
                compare(pass, "g_rec", loss.reconstruction_weight, same, x)
            })?;
        }
        pass.branch(|pass| {
            generator
                .extract(pass, x_trg, draws.tag)
                .and_then(|style| compare(pass, "g_sty", loss.style_weight, style, s_trg))
        })?;
        // The reals' scores train the extractor, through the style.
        for (images, style, branches, attribute, sign) in [
            (x, s.clone(), &BRANCHES[..], draws.source, 1.0),
            (x_trg, s_trg.detached(), &BRANCHES[..1], draws.target, -1.0),
            (x_cyc, s.detached(), &BRANCHES[1..], draws.source, -1.0),
        ] {
            pass.branch(|pass| {
                let scores =
                    self.judge(pass, draws, [images.clone(), style], branches, attribute)?;
                pass.minimise_weighted(loss.adversarial_weight, [scores], |tape, [scores]| {
                    Ok([(
                        "g_adv",
                        nn::term(tape, &scores, move |scores| {
                            scores * (sign * branches.len() as f64)
                        })?,
                    )])
                })
            })?;
        }
        Ok(())
    }

    pub fn update_discriminator(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        attempt.pass(DISCRIMINATOR, |pass| {
            let carried = |place: usize| {
                pass.carried(
                    CARRIED[place],
                    if place < 2 {
                        draws.images.dims
                    } else {
                        [self.settings.model.style_size, 1, 1]
                    },
                )
                .map(ChunkedTensor::of)
            };
            let [x_trg, x_cyc, s_trg, s] = [carried(0)?, carried(1)?, carried(2)?, carried(3)?];
            for (names, fakes, style, branches, attribute) in [
                (["d_real", "d_adv_real"], None, &s, &BRANCHES[..], draws.source),
                (["d_trg", "d_adv_trg"], Some(&x_trg), &s_trg, &BRANCHES[..1], draws.target),
                (["d_cyc", "d_adv_cyc"], Some(&x_cyc), &s, &BRANCHES[1..], draws.source),
            ] {
                let sign = if fakes.is_some() { 1.0 } else { -1.0 };
                pass.each_chunk(true, |pass| {
                    let images = match fakes {
                        Some(fakes) => pass.adopt(fakes.clone())?,
                        None => draws.images.input(pass)?,
                    };
                    let style = pass.adopt(style.clone())?;
                    let scores = self.judge(pass, draws, [images, style], branches, attribute)?;
                    pass.observe(names[0], &scores);
                    pass.minimise([scores], |tape, [scores]| {
                        Ok([(
                            names[1],
                            nn::term(tape, &scores, move |scores| {
                                (scores * sign + 1.0).clamp_min(0.0) * branches.len() as f64
                            })?,
                        )])
                    })
                })?;
            }
            Ok(())
        })?;
        if self.settings.loss.penalty_weight > 0.0 { self.penalise(attempt, draws) } else { Ok(()) }
    }

    /// A penalty for each branch, and not one on their sum.
    pub fn penalise(&self, attempt: &mut Attempt, draws: Draws) -> Result<()> {
        let Discriminator { trunk, heads } = &self.discriminator;
        attempt.penalty_pass(|pass| {
            BRANCHES.into_iter().try_for_each(|branch| {
                pass.each_chunk(true, |pass| {
                    pass.penalise(
                        draws.images.input(pass)?,
                        |pass, images| {
                            pass.map(&images, move |tape, images| {
                                let summary = trunk.summary(tape, images)?;
                                heads[draws.tag].score(tape, summary, None, branch, draws.source)
                            })
                        },
                        |tape, gradient| {
                            nn::squared_norms(tape, gradient, 0.0).and_then(|squares| {
                                tape.scale(squares, self.settings.loss.penalty_weight)
                            })
                        },
                    )
                })
            })
        })
    }

    /// Of images in a style: a channel for each branch.
    fn judge<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        draws: Draws<'a>,
        inputs: [ChunkedTensor; 2],
        branches: &'a [Branch],
        attribute: usize,
    ) -> Result<ChunkedTensor> {
        let (head, conditions) =
            (&self.discriminator.heads[draws.tag], self.settings.data.tags[draws.tag].conditions);
        let [scores] = pass.per_sample(inputs, move |tape, [images, mut context]| {
            if conditions > 0 {
                let conditions =
                    tape.draw([context.dims()[0], conditions, 1, 1], draws.conditions)?;
                context = tape.cat(Axis::Channels, context.primal, conditions)?.into();
            }
            let summary = self.discriminator.trunk.summary(tape, images)?;
            let mut scores =
                head.score(tape, summary.clone(), Some(context.clone()), branches[0], attribute)?;
            for &branch in &branches[1..] {
                let more =
                    head.score(tape, summary.clone(), Some(context.clone()), branch, attribute)?;
                scores = nn::concat_channels(tape, scores, more)?;
            }
            Ok([scores])
        })?;
        Ok(scores)
    }
}
