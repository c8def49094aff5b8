//! The U-Net's norms and its residual block.

use gantrain_graph::nn::{
    Conv2d, Conv2dConfig, Module, VarBuilder, conv2d, instance_norm, linear, pixel_norm,
};
use gantrain_graph::{Init, Tensor};
use gantrain_host::random::RngKey;

use super::settings::{Model, Variant};

/// The square of the least length that a pixel is divided by.
const LEAST_SQUARE: f64 = 1e-24;

/// The dropout probability, and the key of one forward.
pub type Dropout = (f64, RngKey);

pub fn same_size(inputs: usize, outputs: usize, kernel: usize) -> Conv2dConfig {
    conv2d(inputs, outputs, kernel).padding(kernel / 2)
}

pub enum Norm {
    /// Gives each pixel unit mean square over its channels, and then a learned gain.
    Rms(Tensor),
    /// The same after taking away the pixel's mean.
    Layer(Tensor),
    Group {
        groups: usize,
        gain: Tensor,
        bias: Tensor,
    },
}

impl Norm {
    pub fn of_pixels(model: &Model, width: usize, vb: VarBuilder) -> Self {
        let gain = vb.get(&[1, width, 1, 1], "g", Init::Constant(1.0));
        if model.variant == Variant::RmsNorm { Self::Rms(gain) } else { Self::Layer(gain) }
    }

    fn in_block(model: &Model, width: usize, vb: VarBuilder) -> Self {
        match model.variant {
            Variant::RmsNorm => Self::of_pixels(model, width, vb),
            Variant::GroupNorm => Self::Group {
                groups: model.groups,
                gain: vb.get(&[width], "weight", Init::Constant(1.0)),
                bias: vb.get(&[width], "bias", Init::Constant(0.0)),
            },
        }
    }

    fn unit(&self, x: &Tensor) -> Tensor {
        let shape @ [channels, height, width] = x.shape();
        let pixels = height * width;
        match *self {
            Self::Rms(_) => pixel_norm(x, LEAST_SQUARE / channels as f64),
            Self::Layer(_) => {
                let by_pixel = x.reshape([1, channels, pixels]).transpose();
                let unit = instance_norm(&by_pixel.reshape([pixels, 1, channels]));
                unit.reshape([1, pixels, channels]).transpose().reshape(shape)
            }
            Self::Group { groups, .. } => {
                instance_norm(&x.reshape([groups, channels / groups, pixels])).reshape(shape)
            }
        }
    }

    /// `forward(x) · factor + shift`, in one pass over `x`.
    fn modulated(&self, x: &Tensor, factor: &Tensor, shift: &Tensor) -> Tensor {
        let unit = self.unit(x);
        match self {
            Self::Rms(gain) | Self::Layer(gain) => unit.scale_shift(&(factor * gain), shift),
            Self::Group { gain, bias, .. } => {
                unit.scale_shift(&(factor * gain), &(factor * bias + shift))
            }
        }
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Rms(gain) | Self::Layer(gain) => self.unit(x) * gain,
            Self::Group { gain, bias, .. } => self.unit(x).scale_shift(gain, bias),
        }
    }
}

pub struct Residual {
    time: Conv2d,
    layers: [(Conv2d, Norm); 2],
    /// The shortcut's convolution, which exists only between different widths.
    shortcut: Option<Conv2d>,
    /// The name that keys the block's dropout.
    name: String,
}

impl Residual {
    pub fn new(
        model: &Model,
        name: &str,
        [inputs, outputs]: [usize; 2],
        time_width: usize,
        vb: &VarBuilder,
    ) -> Self {
        let vb = vb.pp(name);
        let layer = |vb: VarBuilder, inputs| {
            (
                same_size(inputs, outputs, 3)
                    .standardized(model.variant == Variant::GroupNorm)
                    .build(vb.pp("proj")),
                Norm::in_block(model, outputs, vb.pp("norm")),
            )
        };
        Self {
            time: linear(time_width, 2 * outputs).build(vb.pp("mlp.1")),
            layers: [layer(vb.pp("block1"), inputs), layer(vb.pp("block2"), outputs)],
            shortcut: (inputs != outputs)
                .then(|| conv2d(inputs, outputs, 1).build(vb.pp("res_conv"))),
            name: name.to_owned(),
        }
    }

    /// `time` has been through its SiLU.
    pub fn forward(&self, input: &Tensor, time: &Tensor, (probability, key): Dropout) -> Tensor {
        let [(first, first_norm), (second, second_norm)] = &self.layers;
        let x = input.apply(first);
        let modulation = time.apply(&self.time);
        let width = x.shape()[0];
        let [scale, shift] = [0, width].map(|start| modulation.narrow(1, start..start + width));
        let x = first_norm.modulated(&x, &(scale + 1.0), &shift).silu();
        let x = x.dropout(probability, key.named(&self.name));
        x.apply(second).apply(second_norm).silu() + input.apply(&self.shortcut)
    }
}
