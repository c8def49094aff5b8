//! What both networks are made of.

use std::f64::consts::SQRT_2;

use gantrain_graph::nn::{BiasAct, Conv2d, Conv2dConfig, Module, VarBuilder, linear, pixel_norm};
use gantrain_graph::{Init, Tensor};

/// The low-pass filter of all resampling.
pub const BLUR: [f64; 4] = [0.125, 0.375, 0.375, 0.125];
pub const MAPPING_RATE: f64 = 0.01;
const SLOPE: f64 = 0.2;
const EPSILON: f64 = 1e-8;

/// The leaky ReLU that keeps a unit variance, clamped, and then times `gain`.
pub fn activation(clamp: Option<f64>, gain: f64) -> BiasAct {
    BiasAct::new(SLOPE, SQRT_2 * gain).clamp(clamp.map(|limit| limit * gain))
}

/// A layer with an equalized learning rate, whose bias starts at `bias`.
pub fn equalized(layer: Conv2dConfig, bias: f64, vb: VarBuilder) -> Conv2d {
    layer.equalized_lr(1.0).build(vb.with_init(Init::Default, Init::Constant(bias)))
}

/// Makes a vector of `width` from a latent, a label, or both.
pub struct Mapping {
    embed: Option<Conv2d>,
    layers: Vec<Conv2d>,
}

impl Mapping {
    pub fn new(latent: usize, classes: usize, width: usize, depth: usize, vb: &VarBuilder) -> Self {
        let embed = (classes > 0).then(|| equalized(linear(classes, width), 0.0, vb.pp("embed")));
        let layer = |index: usize| {
            let inputs = if index > 0 { width } else { latent + embed.iter().len() * width };
            equalized(
                linear(inputs, width).lr_multiplier(MAPPING_RATE),
                0.0,
                vb.pp(format!("fc{index}")),
            )
        };
        Self { layers: (0..depth).map(layer).collect(), embed }
    }

    /// It calls its layers without `apply`, so that they stay in f32 under mixed precision.
    pub fn forward(&self, latent: Option<&Tensor>, labels: Option<&Tensor>) -> Tensor {
        let embedded = self.embed.as_ref().zip(labels).map(|(embed, labels)| embed.forward(labels));
        let parts =
            Vec::from_iter(latent.into_iter().chain(&embedded).map(|own| pixel_norm(own, EPSILON)));
        let joined = Tensor::cat(&Vec::from_iter(&parts), 1);
        self.layers
            .iter()
            .fold(joined, |x, layer| activation(None, 1.0).forward(&layer.forward(&x), None))
    }
}
