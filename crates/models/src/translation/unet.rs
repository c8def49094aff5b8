//! pix2pix's generator: each level halves the image, and hands it across to the level that doubles it.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, VarBuilder, conv_transpose2d, conv2d};
use gantrain_host::random::RngKey;

use super::Settings;
use super::layers::{ConvNorm, DROPOUT, SLOPE};

const FIRST_DROPOUT_LEVEL: usize = 5;

pub struct Unet {
    outermost: [Conv2d; 2],
    /// The down and up layers of each level, from level 2.
    middle: Vec<[ConvNorm; 2]>,
    innermost: (Conv2d, ConvNorm),
    dropout: f64,
}

impl Unet {
    pub fn new(
        settings: &Settings,
        [inputs, outputs]: [usize; 2],
        levels: usize,
        vb: VarBuilder,
    ) -> Self {
        let width = |level: usize| settings.model.ngf << (level - 1).min(3);
        let down = |from, to| conv2d(from, to, 4).stride(2).padding(1).bias(settings.has_bias());
        let up = |from, to| conv_transpose2d(from, to, 4).stride(2).padding(1);
        let top = vb.pp("model.model");
        let at = |level: usize| top.pp(format!("1.model{}", ".3.model".repeat(level - 2)));
        let level = |level| {
            [
                settings.conv_norm(down(width(level - 1), width(level)), &at(level), 1),
                settings.conv_norm(up(2 * width(level), width(level - 1)), &at(level), 5),
            ]
        };
        Self {
            outermost: [
                down(inputs, width(1)).build(top.pp(0)),
                up(2 * width(1), outputs).build(top.pp(3)),
            ],
            middle: (2..levels).map(level).collect(),
            innermost: (
                down(width(levels - 1), width(levels)).build(at(levels).pp(1)),
                settings.conv_norm(up(width(levels), width(levels - 1)), &at(levels), 3),
            ),
            dropout: if settings.model.dropout { DROPOUT } else { 0.0 },
        }
    }

    /// The output before the tanh.
    pub fn forward(&self, x: &Tensor, dropout: RngKey) -> Tensor {
        let join = |skip: &Tensor, x: &Tensor| Tensor::cat(&[&skip.relu(), &x.relu()], 1);
        let mut skips = vec![x.apply(&self.outermost[0])];
        for (index, [down, _]) in self.middle.iter().enumerate() {
            skips.push(skips[index].leaky_relu(SLOPE).apply(down));
        }
        let (down, up) = &self.innermost;
        let mut x = skips[self.middle.len()].leaky_relu(SLOPE).apply(down).relu().apply(up);
        for (index, [_, up]) in self.middle.iter().enumerate().rev() {
            x = join(&skips[index + 1], &x).apply(up);
            if index + 2 >= FIRST_DROPOUT_LEVEL {
                x = x.dropout(self.dropout, dropout.at(index));
            }
        }
        join(&skips[0], &x).apply(&self.outermost[1])
    }
}
