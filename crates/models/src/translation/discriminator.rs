//! PatchGAN: a score for each patch of the image, or for each pixel.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d};

use super::layers::{ConvNorm, SLOPE};
use super::settings::{DiscriminatorKind, Settings};

pub struct PatchGan {
    first: Conv2d,
    layers: Vec<ConvNorm>,
    head: Conv2d,
    /// A smaller image would leave no patch, and is padded.
    least_side: usize,
}

impl PatchGan {
    pub fn new(settings: &Settings, channels: usize, vb: VarBuilder) -> Self {
        let model = &settings.model;
        let is_pixel = model.discriminator == DiscriminatorKind::Pixel;
        let vb = vb.pp(if is_pixel { "net" } else { "model" });
        let depth = if is_pixel { 1 } else { model.discriminator_layers };
        let width = |i: usize| model.ndf << i.min(3);
        let conv = |i: usize, inputs, outputs| match is_pixel {
            true => conv2d(inputs, outputs, 1),
            false => conv2d(inputs, outputs, 4).stride(if i < depth { 2 } else { 1 }).padding(1),
        };
        let layer = |i| settings.conv_norm(conv(i, width(i - 1), width(i)), &vb, 3 * i - 1);
        let head = conv(depth, width(depth), 1).bias(!is_pixel || settings.has_bias());
        Self {
            first: conv(0, channels, width(0)).build(vb.pp(0)),
            layers: (1..=depth).map(layer).collect(),
            head: head.build(vb.pp(3 * depth + 2)),
            least_side: if is_pixel { 1 } else { 3 << depth },
        }
    }
}

impl Module for PatchGan {
    fn forward(&self, x: &Tensor) -> Tensor {
        let [_, size @ ..] = x.shape();
        let x = x.crop_or_pad(size.map(|side| side.max(self.least_side)));
        let mut x = x.apply(&self.first).leaky_relu(SLOPE);
        for layer in &self.layers {
            x = x.apply(layer).leaky_relu(SLOPE);
        }
        x.apply(&self.head)
    }
}
