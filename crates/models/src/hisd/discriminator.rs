//! One trunk, and for each tag a head with two scores for each attribute: one for translated
//! images, and one for cycled ones.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, VarBuilder, conv2d};

use super::blocks::Encoder;
use super::settings::Settings;

pub struct Discriminator {
    trunk: Encoder,
    heads: Vec<Conv2d>,
}

impl Discriminator {
    pub fn new(Settings { model, data, .. }: &Settings, vb: VarBuilder) -> Self {
        let features = model.discriminator[model.discriminator.len() - 1];
        let heads = data.tags.iter().enumerate().map(|(index, tag)| {
            conv2d(features + model.style_size + tag.conditions, 2 * tag.attributes.len(), 1)
                .build(vb.pp("fcs").pp(index).pp(0))
        });
        let trunk = Encoder::new(model.channels, &model.discriminator, false, vb.pp("conv"));
        Self { trunk, heads: heads.collect() }
    }

    /// Both scores, as two channels. `context` is a style, and then any conditions.
    pub fn scores(
        &self,
        images: &Tensor,
        context: &[&Tensor],
        tag: usize,
        attribute: usize,
    ) -> Tensor {
        let features = images.apply(&self.trunk).spatial_mean();
        let all = Tensor::cat(&[&[&features], context].concat(), 1).apply(&self.heads[tag]);
        let by_attribute = all.reshape([2, all.shape()[0] / 2, 1]);
        by_attribute.narrow(2, attribute..attribute + 1)
    }
}
