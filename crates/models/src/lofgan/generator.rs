//! An encoder to a grid of cells, and a decoder from the fused grid.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{BatchNorm, Conv2d, Module, VarBuilder, batch_norm, conv2d};

use super::SLOPE;
use super::settings::Model;

/// The side of a cell, in pixels of the image.
pub const CELL_SIDE: usize = 16;

struct Layer(Conv2d, BatchNorm);

pub struct Generator {
    encoder: Vec<Layer>,
    decoder: Vec<Layer>,
    last: Conv2d,
}

impl Generator {
    pub fn new(model: &Model, vb: VarBuilder) -> Self {
        let [narrow, middle, wide] = [1, 2, 4].map(|times| times * model.generator_width);
        let conv = |inputs, outputs, kernel| {
            conv2d(inputs, outputs, kernel).reflection_padding(kernel / 2)
        };
        let layer = |vb: VarBuilder, widths: &[usize], kernel, stride| {
            let conv = conv(widths[0], widths[1], kernel).stride(stride);
            Layer(conv.build(vb.pp("conv")), batch_norm(widths[1], vb.pp("norm")))
        };
        // The reference saves these two layers and never runs them.
        conv(wide, wide, 1).bias(false).build(vb.pp("fusion.W.0"));
        batch_norm(wide, vb.pp("fusion.W.1"));

        let down = [model.channels, narrow, middle, wide, wide, wide];
        let up = [wide, wide, wide, middle, narrow];
        let encoder = (0..5).map(|i| {
            let (kernel, stride) = if i == 0 { (5, 1) } else { (3, 2) };
            layer(vb.pp("encoder.model").pp(i), &down[i..], kernel, stride)
        });
        let decoder = (0..4).map(|i| layer(vb.pp("decoder.model").pp(2 * i + 1), &up[i..], 3, 1));
        Self {
            encoder: encoder.collect(),
            decoder: decoder.collect(),
            last: conv(narrow, model.channels, 5).build(vb.pp("decoder.model.8.conv")),
        }
    }

    /// Encodes every image of every episode, normalized together.
    pub fn encode(&self, images: &Tensor) -> Tensor {
        images.apply(&self.encoder).named("encoded")
    }

    pub fn decode(&self, fused: &Tensor) -> Tensor {
        fused.apply(&|x: &Tensor| {
            let x = self.decoder.iter().fold(x.clone(), |x, layer| x.upsample2x().apply(layer));
            x.apply(&self.last).tanh()
        })
    }
}

impl Module for Layer {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.apply(&self.0).apply(&self.1).leaky_relu(SLOPE)
    }
}
