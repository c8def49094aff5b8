//! Residual blocks under spectral norm, with a score and class logits for each image.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d};

use super::SLOPE;
use super::settings::Model;

const WIDEST: usize = 1024;

struct Block {
    convs: [Conv2d; 2],
    /// The shortcut's convolution, which exists only between different widths.
    shortcut: Option<Conv2d>,
    pools: bool,
}

pub struct Discriminator {
    first: Conv2d,
    blocks: Vec<Block>,
    pub score: Conv2d,
    pub classes: Conv2d,
}

impl Discriminator {
    pub fn new(model: &Model, vb: VarBuilder) -> Self {
        let last = model.discriminator_blocks;
        let width = |i: usize| (model.discriminator_width << i).min(WIDEST);
        let block = |i: usize| {
            let vb = vb.pp("cnn_f").pp(1 + 3 * i);
            let conv =
                |inputs| conv2d(inputs, width(i + 1), 3).reflection_padding(1).spectral_norm();
            let shortcut = conv2d(width(i), width(i + 1), 1).bias(false);
            Block {
                convs: [
                    conv(width(i)).build(vb.pp("conv_0.conv")),
                    conv(width(i + 1)).build(vb.pp("conv_1.conv")),
                ],
                shortcut: (width(i) != width(i + 1)).then(|| shortcut.build(vb.pp("conv_s.conv"))),
                pools: i < last,
            }
        };
        let first = conv2d(model.channels, width(0), 5).reflection_padding(2).spectral_norm();
        Self {
            first: first.build(vb.pp("cnn_f.0.conv")),
            blocks: (0..=last).map(block).collect(),
            score: conv2d(width(last + 1), 1, 1).build(vb.pp("cnn_adv.1.conv")),
            classes: conv2d(width(last + 1), model.classes, 1).build(vb.pp("cnn_c.1.conv")),
        }
    }
}

/// The features that both heads take.
impl Module for Discriminator {
    fn forward(&self, images: &Tensor) -> Tensor {
        images.apply(&self.first).apply(&self.blocks).spatial_mean()
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let residual = self.convs.iter().fold(x.clone(), |x, conv| x.leaky_relu(SLOPE).apply(conv));
        let sum = residual + x.apply(&self.shortcut);
        if self.pools { sum.avg_pool2d(3, 2, 1) } else { sum }
    }
}
