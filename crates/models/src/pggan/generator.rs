//! The generator, which doubles the size in each block from latents to images.

use std::f64::consts::SQRT_2;

use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d, linear, pixel_norm};
use gantrain_graph::{Init, Tensor};

use super::settings::{Model, Settings, Variant};

const EPSILON: f64 = 1e-8;

pub struct Generator<'s> {
    model: &'s Model,
    /// The blocks, from 4×4 up.
    blocks: Vec<Block<'s>>,
    /// The previous resolution's output layer, and the weight of the new one.
    fade: Option<(ToRgb<'s>, f64)>,
}

struct Block<'s> {
    model: &'s Model,
    entry: Entry,
    convs: [Conv2d; 2],
    /// The output layer, which only the last block has.
    to_rgb: Option<ToRgb<'s>>,
}

/// How a block's first layer reaches its size.
enum Entry {
    Upsample,
    /// A padded convolution makes 4×4 pixels of the latent.
    Pad,
    /// A dense layer makes the 4×4 pixels, with this bias for each channel.
    Reshape(Tensor),
}

struct ToRgb<'s>(&'s Model, Conv2d);

impl<'s> Generator<'s> {
    pub fn new(
        settings: &'s Settings,
        resolution: usize,
        fade: Option<f64>,
        vb: VarBuilder,
    ) -> Self {
        let model = &settings.model;
        let width = |side| settings.generator_width(side);
        let at = |side: usize, name| vb.pp(format!("{side}x{side}.{name}"));
        let conv = |side, name, inputs| {
            settings.layer(conv2d(inputs, width(side), 3).padding(1), SQRT_2, at(side, name))
        };
        let to_rgb = |side| {
            ToRgb(
                model,
                settings.layer(conv2d(width(side), model.channels, 1), 1.0, at(side, "ToRGB")),
            )
        };
        let block = |side: usize| {
            let (entry, first) = match (side, settings.variant) {
                (4, Variant::Wgangp) => {
                    let bias = at(4, "Dense").get(&[width(4)], "bias", Init::Constant(0.0));
                    let dense = linear(model.latent_size, 16 * width(4)).bias(false);
                    (Entry::Reshape(bias), settings.layer(dense, SQRT_2 / 4.0, at(4, "Dense")))
                }
                (4, Variant::Lsgan) => {
                    let padded = conv2d(model.latent_size, width(4), 4).padding(3);
                    (Entry::Pad, settings.layer(padded, 1.0, at(4, "Dense")))
                }
                _ => (Entry::Upsample, conv(side, "Conv0", width(side / 2))),
            };
            let second = conv(side, if side == 4 { "Conv" } else { "Conv1" }, width(side));
            let to_rgb = (side == resolution).then(|| to_rgb(side));
            Block { model, entry, convs: [first, second], to_rgb }
        };
        Self {
            model,
            blocks: (2..=resolution.ilog2()).map(|power| block(1 << power)).collect(),
            fade: fade.map(|alpha| (to_rgb(resolution / 2), alpha)),
        }
    }
}

impl Module for Generator<'_> {
    fn forward(&self, z: &Tensor) -> Tensor {
        let z = if self.model.normalize_latents { pixel_norm(z, EPSILON) } else { z.clone() };
        let (last, earlier) = self.blocks.split_last().expect("there is a 4×4 block");
        let x = earlier.iter().fold(z, |x, block| x.apply(block));
        match &self.fade {
            Some((to_rgb, alpha)) => x.apply(to_rgb).upsample2x().lerp(&x.apply(last), *alpha),
            None => x.apply(last),
        }
    }
}

impl Module for Block<'_> {
    fn forward(&self, x: &Tensor) -> Tensor {
        let activate = |x: Tensor| {
            let x = x.leaky_relu(self.model.leaky_slope);
            if self.model.pixel_norm { pixel_norm(&x, EPSILON) } else { x }
        };
        let x = match &self.entry {
            Entry::Upsample => x.upsample2x().apply(&self.convs[0]),
            Entry::Pad => x.apply(&self.convs[0]),
            Entry::Reshape(bias) => x.apply(&self.convs[0]).reshape([bias.shape()[0], 4, 4]) + bias,
        };
        activate(activate(x).apply(&self.convs[1])).apply(&self.to_rgb)
    }
}

impl Module for ToRgb<'_> {
    fn forward(&self, x: &Tensor) -> Tensor {
        let Self(model, conv) = self;
        if model.tanh_output { x.apply(conv).tanh() } else { x.apply(conv) }
    }
}
