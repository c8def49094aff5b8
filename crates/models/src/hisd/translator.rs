//! Each tag's own networks: a mapper from noise to styles, and a translator that applies one.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, VarBuilder, conv2d, linear};

use super::blocks::{Block, Resizing, blocks};
use super::settings::Model;

pub struct Mapper {
    first: Conv2d,
    shared: Vec<Conv2d>,
    /// The layers of each attribute.
    own: Vec<(Vec<Conv2d>, Conv2d)>,
}

impl Mapper {
    pub fn new(model: &Model, attributes: usize, vb: VarBuilder) -> Self {
        let row = |widths: &[usize], vb: &VarBuilder, first: usize| {
            let pairs = (first..).zip(widths.windows(2));
            Vec::from_iter(
                pairs.map(|(i, pair)| linear(pair[0], pair[1]).build(vb.pp(i).pp("linear"))),
            )
        };
        let own = |attribute| {
            let vb = vb.pp("post_models").pp(attribute);
            let last = model.mapper_own.len() - 1;
            let to_style = linear(model.mapper_own[last], model.style_size).build(vb.pp(last));
            (row(&model.mapper_own, &vb, 0), to_style)
        };
        Self {
            first: linear(model.noise_size, model.mapper_shared[0]).build(vb.pp("pre_model.0")),
            shared: row(&model.mapper_shared, &vb.pp("pre_model"), 1),
            own: (0..attributes).map(own).collect(),
        }
    }

    /// A random style of one attribute.
    pub fn style(&self, noise: &Tensor, attribute: usize) -> Tensor {
        let (own, last) = &self.own[attribute];
        noise.apply(&|noise: &Tensor| {
            let layers = self.shared.iter().chain(own);
            layers.fold(noise.apply(&self.first), |x, layer| x.relu().apply(layer)).apply(last)
        })
    }
}

pub struct Translator {
    first: Conv2d,
    blocks: Vec<Block>,
    styles: Conv2d,
    features: Conv2d,
    masks: Conv2d,
}

impl Translator {
    pub fn new(model: &Model, vb: VarBuilder) -> Self {
        let widths = &model.translator;
        let blocks = blocks(widths, Resizing::Keeps, false, &vb.pp("model"), 1);
        let numbers = 2 * blocks.iter().flat_map(|block| block.widths).sum::<usize>();
        let head = |name| conv2d(widths[widths.len() - 1], model.decoder[0], 1).build(vb.pp(name));
        Self {
            first: conv2d(model.decoder[0], widths[0], 1).build(vb.pp("model.0")),
            blocks,
            styles: linear(model.style_size, numbers).build(vb.pp("style_to_params")),
            features: head("features.0"),
            masks: head("masks.0"),
        }
    }

    pub fn translate(&self, encoded: &Tensor, style: &Tensor) -> Tensor {
        encoded.apply(&|encoded: &Tensor| {
            let numbers = style.apply(&self.styles);
            let mut used = 0;
            let mut x = encoded.apply(&self.first);
            for block in &self.blocks {
                // The shifts come first, and the scales are counted from 1.
                let styles = block.widths.map(|width| {
                    let [shift, scale] =
                        [used, used + width].map(|at| numbers.narrow(1, at..at + width));
                    used += 2 * width;
                    [scale + 1.0, shift]
                });
                x = x.apply(&|x: &Tensor| block.forward_with(x, Some(&styles)));
            }
            (x.apply(&self.features) - encoded) * x.apply(&self.masks).sigmoid() + encoded
        })
    }
}
