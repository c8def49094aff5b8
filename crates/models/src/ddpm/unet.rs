//! The network, which is told the timestep and predicts the objective.

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::nn::{self, Chain, Conv, Initializer};
use gantrain_engine::{ChunkedTensor, Param, Pass};

use super::attention::Attention;
use super::blocks::{Builder, Dropout, Residual, UNET};
use super::settings::Model;

const LONGEST_PERIOD: f64 = 10_000.0;

struct Level {
    blocks: [Residual; 2],
    attention: Attention,
    /// It changes the size, except at the last level of each side.
    last: Conv,
}

pub struct Unet {
    width: usize,
    time: [Conv; 2],
    first: Conv,
    down: Vec<Level>,
    middle: (Residual, Attention, Residual),
    up: Vec<Level>,
    last: (Residual, Conv),
    pub params: Vec<Param>,
}

impl Unet {
    pub fn new(model: &Model) -> Self {
        let (builder, levels, time_width) =
            (&mut Builder::default(), model.multipliers.len(), 4 * model.width);
        let widths =
            Vec::from_iter([1].iter().chain(&model.multipliers).map(|times| times * model.width));
        let level = |builder: &mut Builder, name: &str, widths: [usize; 2], is_full, last| Level {
            blocks: [0, 1].map(|block| {
                Residual::new(builder, &format!("{name}.{block}"), widths, time_width)
            }),
            attention: Attention::new(builder, model, &format!("{name}.2"), widths[1], is_full),
            last,
        };
        let down = Vec::from_iter((0..levels).map(|index| {
            let (name, outer, inner, is_deepest) =
                (format!("downs.{index}"), widths[index], widths[index + 1], index + 1 == levels);
            // Moving each 2×2 patch into channels and mixing those is a strided convolution.
            let halving = Conv::new(
                &format!("{UNET}{name}.3.1"),
                [outer, inner],
                2,
                ConvConfig::zeros(2, 0),
                Initializer::Default,
            )
            .stored_as(vec![inner, 4 * outer, 1, 1]);
            let last = if is_deepest {
                builder.conv(&format!("{name}.3"), [outer, inner], 3)
            } else {
                builder.add(halving)
            };
            level(builder, &name, [outer; 2], is_deepest, last)
        }));
        let up = Vec::from_iter((0..levels).map(|index| {
            let (name, outer, inner) =
                (format!("ups.{index}"), widths[levels - 1 - index], widths[levels - index]);
            let last = builder.conv(
                &format!("{name}.3{}", if index + 1 == levels { "" } else { ".1" }),
                [inner, outer],
                3,
            );
            level(builder, &name, [inner + outer, inner], index == 0, last)
        }));
        let deepest = [widths[levels]; 2];
        Self {
            width: model.width,
            time: [
                builder.linear("time_mlp.1", [model.width, time_width]),
                builder.linear("time_mlp.3", [time_width; 2]),
            ],
            first: builder.conv("init_conv", [model.channels, model.width], 7),
            down,
            middle: (
                Residual::new(builder, "mid_block1", deepest, time_width),
                Attention::new(builder, model, "mid_attn", deepest[0], true),
                Residual::new(builder, "mid_block2", deepest, time_width),
            ),
            up,
            last: (
                Residual::new(
                    builder,
                    "final_res_block",
                    [2 * model.width, model.width],
                    time_width,
                ),
                builder.conv("final_conv", [model.width, model.channels], 1),
            ),
            params: std::mem::take(&mut builder.params),
        }
    }

    /// `timestep` takes a place in the whole batch.
    pub fn forward<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        noisy: ChunkedTensor,
        timestep: impl Fn(usize) -> usize,
        dropout: Dropout,
    ) -> Result<ChunkedTensor> {
        let time = self.embed(pass, timestep)?;
        let block = |pass: &mut Pass<'a>, block: &'a Residual, x: ChunkedTensor| {
            pass.layers([x, time.clone()], move |tape, [x, time]| {
                Ok([block.forward(tape, x, time, dropout)?])
            })
            .map(|[x]| x)
        };
        let joined_block =
            |pass: &mut Pass<'a>, block: &'a Residual, x: ChunkedTensor, skip: ChunkedTensor| {
                let body = pass.layers([x, skip, time.clone()], move |tape, [x, skip, time]| {
                    let x = nn::concat_channels(tape, x, skip)?;
                    Ok([block.forward(tape, x, time, dropout)?])
                });
                body.map(|[x]| x)
            };

        let first = Chain::from(noisy).conv(&self.first).run(pass)?;
        let (mut x, mut skips) = (first.clone(), Vec::new());
        for (index, level) in self.down.iter().enumerate() {
            let observed = |name| (index == 0).then_some(name);
            let early = block(pass, &level.blocks[0], x)?;
            x = block(pass, &level.blocks[1], early.clone())?;
            let late = attend(pass, &level.attention, x, observed("first_attention"))?;
            x = Chain::from(late.clone()).conv(&level.last).run(pass)?;
            if index == 0 {
                pass.observe("first_block", &early);
                pass.observe("first_downsample", &x);
            }
            skips.push([late, early]);
        }
        x = block(pass, &self.middle.0, x)?;
        x = attend(pass, &self.middle.1, x, Some("mid_attention"))?;
        x = block(pass, &self.middle.2, x)?;
        for (level, (above, skips)) in self.up.iter().zip(skips.into_iter().enumerate().rev()) {
            for (block, skip) in level.blocks.iter().zip(skips) {
                x = joined_block(pass, block, x, skip)?;
            }
            let attended = Chain::from(attend(pass, &level.attention, x, None)?);
            x = if above > 0 { attended.then(nn::upsample) } else { attended }
                .conv(&level.last)
                .run(pass)?;
        }
        Chain::from(joined_block(pass, &self.last.0, x, first)?).conv(&self.last.1).run(pass)
    }

    /// It ends in the SiLU that every block starts with.
    fn embed<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        timestep: impl Fn(usize) -> usize,
    ) -> Result<ChunkedTensor> {
        let half = self.width / 2;
        let waves = pass.input([self.width, 1, 1], |sample, index| {
            let angle = timestep(sample) as f64
                * LONGEST_PERIOD.powf(-((index % half) as f64) / (half - 1) as f64);
            if index < half { angle.sin() } else { angle.cos() }
        })?;
        let time =
            Chain::from(waves).conv(&self.time[0]).then(nn::gelu).conv(&self.time[1]).run(pass)?;
        pass.observe("time_embedding", &time);
        Chain::from(time).then(nn::silu).run(pass)
    }
}

fn attend<'a>(
    pass: &mut Pass<'a>,
    attention: &'a Attention,
    x: ChunkedTensor,
    observed_as: Option<&'static str>,
) -> Result<ChunkedTensor> {
    let attended = Chain::from(x.clone()).then(|tape, x| attention.forward(tape, x)).run(pass)?;
    observed_as.into_iter().for_each(|name| pass.observe(name, &attended));
    // Not a region: a sum keeps nothing, so recomputing it would only hold on to its terms.
    pass.per_sample([attended, x], |tape, [attended, x]| Ok([nn::add(tape, attended, x)?]))
        .map(|[sum]| sum)
}
