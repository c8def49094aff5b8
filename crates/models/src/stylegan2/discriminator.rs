//! The discriminator, which halves the size in each block, and projects onto the label if there is one.

use std::f64::consts::FRAC_1_SQRT_2;

use gantrain_graph::nn::{BiasAct, Conv2d, Conv2dConfig, Module, VarBuilder, conv2d, linear};
use gantrain_graph::{Init, Tensor};

use super::layers::{BLUR, Mapping, activation, equalized};
use super::settings::{Architecture, Model};

pub struct Discriminator<'s> {
    model: &'s Model,
    from_rgb: Layer,
    blocks: Vec<Block>,
    head: [Layer; 2],
    out: Conv2d,
    mapping: Option<Mapping>,
}

struct Block {
    convs: [Layer; 2],
    skip: Option<Conv2d>,
}

struct Layer {
    conv: Conv2d,
    bias: Tensor,
    activation: BiasAct,
}

impl Layer {
    fn new(conv: Conv2dConfig, activation: BiasAct, vb: VarBuilder) -> Self {
        let bias = vb.get(&[conv.outputs()], "bias", Init::Constant(0.0));
        Self { conv: equalized(conv.bias(false), 0.0, vb), bias, activation }
    }
}

impl Module for Layer {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.activation.forward(&x.apply(&self.conv), Some(&self.bias))
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let y = x.apply(&self.convs[0]).upfirdn2d(&BLUR, 1, 1, [2, 2]).apply(&self.convs[1]);
        match &self.skip {
            Some(skip) => x.upfirdn2d(&BLUR, 1, 2, [1, 1]).apply(skip) + y,
            None => y,
        }
    }
}

impl<'s> Discriminator<'s> {
    /// The first `frozen` layers, above 4×4, do not train.
    pub fn new(model: &'s Model, frozen: usize, vb: VarBuilder) -> Self {
        let mut layers = 0..;
        let mut next = |side: usize, name: &str| {
            vb.pp(format!("b{side}.{name}"))
                .frozen(layers.next().is_some_and(|layer| layer < frozen))
        };
        let plain = activation(model.clamp(), 1.0);
        let top = model.resolution;
        let from_rgb =
            Layer::new(conv2d(model.channels, model.width(top), 1), plain, next(top, "fromrgb"));
        let is_residual = model.discriminator == Architecture::Resnet;
        // Both branches of a residual block are divided by √2 before they are added.
        let last = if is_residual { activation(model.clamp(), FRAC_1_SQRT_2) } else { plain };
        let block = |side: usize| {
            let [inputs, outputs] = [side, side / 2].map(|side| model.width(side));
            let convs = [
                Layer::new(conv2d(inputs, inputs, 3).padding(1), plain, next(side, "conv0")),
                Layer::new(conv2d(inputs, outputs, 3).stride(2), last, next(side, "conv1")),
            ];
            let skip = conv2d(inputs, outputs, 1).bias(false).equalized_lr(FRAC_1_SQRT_2);
            Block { convs, skip: is_residual.then(|| skip.build(next(side, "skip"))) }
        };
        let (width, classes) = (model.width(4), model.classes);
        Self {
            model,
            from_rgb,
            blocks: model.sides().rev().filter(|&side| side > 4).map(block).collect(),
            head: [
                Layer::new(conv2d(width + 1, width, 3).padding(1), plain, vb.pp("b4.conv")),
                Layer::new(linear(16 * width, width), activation(None, 1.0), vb.pp("b4.fc")),
            ],
            out: equalized(
                linear(width, if classes > 0 { width } else { 1 }),
                0.0,
                vb.pp("b4.out"),
            ),
            mapping: (classes > 0).then(|| {
                Mapping::new(
                    0,
                    classes,
                    width,
                    model.discriminator_mapping_layers,
                    &vb.pp("mapping"),
                )
            }),
        }
    }

    pub fn scores(&self, images: &Tensor, labels: Option<&Tensor>) -> Tensor {
        let features = images.apply(&|images: &Tensor| {
            let x = images.apply(&self.from_rgb).apply(&self.blocks).apply(&self.model.stddev());
            x.apply(&self.head[0]).apply(&self.head[1]).apply(&self.out)
        });
        match &self.mapping {
            Some(mapping) => {
                let width = self.model.width(4) as f64;
                (features * mapping.forward(None, labels)).sum() / width.sqrt()
            }
            None => features,
        }
    }
}
