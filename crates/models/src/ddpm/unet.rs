//! The network, which is told the timestep and predicts the objective.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, VarBuilder, conv2d, linear};

use super::attention::Attention;
use super::blocks::{Dropout, Residual, same_size};
use super::settings::{Model, Variant};

const LONGEST_PERIOD: f64 = 10_000.0;

struct Level {
    blocks: [Residual; 2],
    attention: Attention,
    /// This layer changes the size, except at the last level of each side.
    last: Conv2d,
}

pub struct Unet {
    width: usize,
    timesteps: usize,
    time: [Conv2d; 2],
    first: Conv2d,
    down: Vec<Level>,
    middle: (Residual, Attention, Residual),
    up: Vec<Level>,
    last: (Residual, Conv2d),
}

impl Unet {
    pub fn new(model: &Model, timesteps: usize, vb: VarBuilder) -> Self {
        let levels = model.multipliers.len();
        let widths = Vec::from_iter([1].iter().chain(&model.multipliers).map(|n| n * model.width));
        let time_width = 4 * model.width;
        let block = |name: &str, widths| Residual::new(model, name, widths, time_width, &vb);
        let level = |name: &str, widths: [usize; 2], is_full, last| Level {
            blocks: [0, 1].map(|index| block(&format!("{name}.{index}"), widths)),
            attention: Attention::new(
                model,
                widths[1],
                is_full && model.variant == Variant::RmsNorm,
                vb.pp(name).pp(2),
            ),
            last,
        };
        let down = |i: usize| {
            let name = format!("downs.{i}");
            let [outer, inner] = [widths[i], widths[i + 1]];
            // Moving each 2×2 patch into channels and mixing those is a strided convolution.
            let halving = conv2d(outer, inner, 2).stride(2).stored_as(&[inner, 4 * outer, 1, 1]);
            let last = match i + 1 == levels {
                true => same_size(outer, inner, 3).build(vb.pp(&name).pp(3)),
                false => halving.build(vb.pp(&name).pp("3.1")),
            };
            level(&name, [outer; 2], i + 1 == levels, last)
        };
        let up = |i: usize| {
            let name = format!("ups.{i}");
            let [outer, inner] = [widths[levels - 1 - i], widths[levels - i]];
            let last = vb.pp(&name).pp(if i + 1 == levels { "3" } else { "3.1" });
            level(&name, [inner + outer, inner], i == 0, same_size(inner, outer, 3).build(last))
        };
        let deepest = [widths[levels]; 2];
        Self {
            width: model.width,
            timesteps,
            time: [
                linear(model.width, time_width).build(vb.pp("time_mlp.1")),
                linear(time_width, time_width).build(vb.pp("time_mlp.3")),
            ],
            first: same_size(model.channels, model.width, 7).build(vb.pp("init_conv")),
            down: (0..levels).map(down).collect(),
            middle: (
                block("mid_block1", deepest),
                Attention::new(model, deepest[0], true, vb.pp("mid_attn")),
                block("mid_block2", deepest),
            ),
            up: (0..levels).map(up).collect(),
            last: (
                block("final_res_block", [2 * model.width, model.width]),
                conv2d(model.width, model.channels, 1).build(vb.pp("final_conv")),
            ),
        }
    }

    /// `timestep` takes a sample's place in the batch.
    pub fn predict(
        &self,
        noisy: &Tensor,
        timestep: impl Fn(usize) -> usize + 'static,
        dropout: Dropout,
    ) -> Tensor {
        let half = self.width / 2;
        let waves =
            Tensor::lookup("timestep", [self.timesteps, self.width], timestep, move |t, index| {
                let frequency = LONGEST_PERIOD.powf(-((index % half) as f64) / (half - 1) as f64);
                let angle = t as f64 * frequency;
                if index < half { angle.sin() } else { angle.cos() }
            });
        noisy.apply(&|noisy: &Tensor| self.forward(noisy, &waves, dropout))
    }

    fn forward(&self, noisy: &Tensor, waves: &Tensor, dropout: Dropout) -> Tensor {
        let time = waves.apply(&self.time[0]).gelu().apply(&self.time[1]).named("time_embedding");
        let time = time.silu();
        let run =
            |block: &Residual, x: &Tensor| x.apply(&|x: &Tensor| block.forward(x, &time, dropout));

        let first = noisy.apply(&self.first);
        let mut x = first.clone();
        let mut skips = Vec::new();
        for (index, level) in self.down.iter().enumerate() {
            let name = |x: Tensor, name| if index == 0 { x.named(name) } else { x };
            let early = name(run(&level.blocks[0], &x), "first_block");
            x = run(&level.blocks[1], &early);
            let late = name(x.apply(&level.attention), "first_attention") + x;
            x = name(late.apply(&level.last), "first_downsample");
            skips.push([late, early]);
        }
        x = run(&self.middle.0, &x);
        x = run(&self.middle.2, &(x.apply(&self.middle.1).named("mid_attention") + x));
        for (level, (above, skips)) in self.up.iter().zip(skips.iter().enumerate().rev()) {
            for (block, skip) in level.blocks.iter().zip(skips) {
                x = run(block, &Tensor::cat(&[&x, skip], 1));
            }
            x = x.apply(&level.attention) + x;
            x = if above > 0 { x.upsample2x() } else { x }.apply(&level.last);
        }
        run(&self.last.0, &Tensor::cat(&[&x, &first], 1)).apply(&self.last.1)
    }
}
