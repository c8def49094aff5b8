//! The generator: a mapping network, and a synthesis network whose layers its output modulates.

use gantrain_graph::nn::{BiasAct, Conv2d, ModulatedConv2d, Module, VarBuilder, linear};
use gantrain_graph::{Init, Tensor};

use super::layers::{BLUR, Mapping, activation, equalized};
use super::settings::Model;

pub struct Generator<'s> {
    model: &'s Model,
    pub mapping: Mapping,
    /// The running mean of w, towards which truncation pulls.
    pub w_avg: Tensor,
    start: Tensor,
    blocks: Vec<Block>,
}

/// All but the first block begin with a layer that doubles the size.
struct Block {
    layers: Vec<(Layer, Noise)>,
    to_rgb: Layer,
}

struct Layer {
    affine: Conv2d,
    conv: ModulatedConv2d,
    bias: Tensor,
}

struct Noise {
    strength: Tensor,
    /// The map that sampling uses.
    constant: Tensor,
}

impl Layer {
    /// `options` completes the convolution.
    fn new(
        model: &Model,
        [inputs, outputs, kernel]: [usize; 3],
        options: impl FnOnce(ModulatedConv2d) -> ModulatedConv2d,
        vb: &VarBuilder,
    ) -> Self {
        Self {
            affine: equalized(linear(model.w_dim, inputs), 1.0, vb.pp("affine")),
            conv: options(ModulatedConv2d::new(inputs, outputs, kernel, vb)),
            bias: vb.get(&[outputs], "bias", Init::Constant(0.0)),
        }
    }

    fn convolve(&self, x: &Tensor, ws: &Tensor, slot: usize) -> Tensor {
        self.conv.forward(x, &self.affine.forward(&ws.narrow(1, slot..slot + 1)))
    }
}

impl<'s> Generator<'s> {
    pub fn new(model: &'s Model, vb: VarBuilder) -> Self {
        let block = |side: usize| {
            let (vb, width) = (vb.pp(format!("synthesis.b{side}")), model.width(side));
            let layer = |name, inputs, options: fn(_) -> _| {
                let vb = vb.pp(name);
                let noise = Noise {
                    strength: vb.get(&[], "noise_strength", Init::Constant(0.0)),
                    constant: vb.buffer(&[side, side], "noise_const", Init::Normal(0.0, 1.0)),
                };
                (Layer::new(model, [inputs, width, 3], options, &vb), noise)
            };
            let first = (side > 4).then(|| {
                layer("conv0", model.width(side / 2), |conv: ModulatedConv2d| conv.upsample(&BLUR))
            });
            Block {
                layers: first.into_iter().chain([layer("conv1", width, |conv| conv)]).collect(),
                to_rgb: Layer::new(
                    model,
                    [width, model.channels, 1],
                    |conv| conv.demodulate(false),
                    &vb.pp("torgb"),
                ),
            }
        };
        let mapping = vb.pp("mapping");
        Self {
            model,
            mapping: Mapping::new(
                model.z_dim,
                model.classes,
                model.w_dim,
                model.mapping_layers,
                &mapping,
            ),
            w_avg: mapping.buffer(&[model.w_dim], "w_avg", Init::Constant(0.0)),
            start: vb.get(&[model.width(4), 4, 4], "synthesis.b4.const", Init::Normal(0.0, 1.0)),
            blocks: model.sides().map(block).collect(),
        }
    }

    /// The shapes of the layers' noise, in order.
    pub fn noise_shapes(&self) -> impl Iterator<Item = [usize; 3]> {
        self.blocks.iter().flat_map(|block| &block.layers).map(|(_, noise)| noise.constant.shape())
    }

    /// A copy of w for each style, as `[styles, w_dim, 1]`. `other` is a second w, with its share in each.
    pub fn styles(&self, w: &Tensor, other: Option<(Tensor, Tensor)>) -> Tensor {
        let (styles, w_dim) = (self.model.styles(), self.model.w_dim);
        let repeated = |w: &Tensor| w.reshape([1, w_dim, 1]).expand([styles, w_dim, 1]);
        match other {
            Some((other, share)) => repeated(w) * (1.0 - &share) + repeated(&other) * share,
            None => repeated(w),
        }
    }

    /// Without `noise`, each layer takes its constant map.
    pub fn synthesize(&self, ws: &Tensor, noise: Option<&[Tensor]>) -> Tensor {
        let clamp = self.model.clamp();
        ws.apply(&|ws: &Tensor| {
            let (mut x, mut image, mut slot) = (self.start.clone(), None::<Tensor>, 0);
            for Block { layers, to_rgb } in &self.blocks {
                x = x.apply(&|x: &Tensor| {
                    (slot..).zip(layers).fold(x.clone(), |x, (slot, (layer, own))| {
                        let map = noise.map_or(&own.constant, |maps| &maps[slot]);
                        let y = layer.convolve(&x, ws, slot);
                        activation(clamp, 1.0).with_noise(&y, Some(&layer.bias), map, &own.strength)
                    })
                });
                // The image's layer shares its style with the next block's first.
                slot += layers.len();
                let detail = to_rgb.convolve(&x, ws, slot);
                let detail =
                    BiasAct::new(1.0, 1.0).clamp(clamp).forward(&detail, Some(&to_rgb.bias));
                let coarse =
                    image.map(|image| image.upfirdn2d(&BLUR.map(|tap| 2.0 * tap), 2, 1, [2, 1]));
                image = Some(coarse.into_iter().fold(detail, |detail, coarse| detail + coarse));
            }
            image.expect("there is a 4×4 block")
        })
    }
}
