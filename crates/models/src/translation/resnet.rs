//! CycleGAN's generator: residual blocks at a quarter of the size.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, VarBuilder, conv_transpose2d, conv2d};
use gantrain_host::random::RngKey;

use super::Settings;
use super::layers::{ConvNorm, DROPOUT};

pub struct Resnet {
    down: [ConvNorm; 3],
    blocks: Vec<[ConvNorm; 2]>,
    up: [ConvNorm; 2],
    last: Conv2d,
    dropout: f64,
}

impl Resnet {
    pub fn new(
        settings: &Settings,
        [inputs, outputs]: [usize; 2],
        blocks: usize,
        vb: VarBuilder,
    ) -> Self {
        let vb = vb.pp("model");
        let ngf = settings.model.ngf;
        let layer = |conv, index| settings.conv_norm(conv, &vb, index);
        let down = |width| conv2d(width, 2 * width, 3).stride(2).padding(1);
        let up =
            |width| conv_transpose2d(2 * width, width, 3).stride(2).padding(1).output_padding(1);
        let block = |block| {
            let vb = vb.pp(10 + block).pp("conv_block");
            [1, 5 + usize::from(settings.model.dropout)].map(|index| {
                settings.conv_norm(conv2d(4 * ngf, 4 * ngf, 3).reflection_padding(1), &vb, index)
            })
        };
        let first = conv2d(inputs, ngf, 7).reflection_padding(3);
        Self {
            down: [layer(first, 1), layer(down(ngf), 4), layer(down(2 * ngf), 7)],
            blocks: (0..blocks).map(block).collect(),
            up: [layer(up(2 * ngf), 10 + blocks), layer(up(ngf), 13 + blocks)],
            last: conv2d(ngf, outputs, 7).reflection_padding(3).build(vb.pp(17 + blocks)),
            dropout: if settings.model.dropout { DROPOUT } else { 0.0 },
        }
    }

    /// The output before the tanh.
    pub fn forward(&self, x: &Tensor, dropout: RngKey) -> Tensor {
        let mut x = self.down.iter().fold(x.clone(), |x, layer| x.apply(layer).relu());
        for (index, [first, second]) in self.blocks.iter().enumerate() {
            x = x.apply(&|x: &Tensor| {
                x.apply(first).relu().dropout(self.dropout, dropout.at(index)).apply(second) + x
            });
        }
        self.up.iter().fold(x, |x, layer| x.apply(layer).relu()).apply(&self.last)
    }
}
