//! The networks that the generator's update trains.

use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, VarBuilder, conv2d};

use super::blocks::{Block, Encoder, Resizing, blocks};
use super::settings::Settings;
use super::translator::{Mapper, Translator};

pub struct Generator {
    pub encoder: Encoder,
    decoder: (Vec<Block>, Conv2d),
    extractor: (Encoder, Conv2d),
    pub mappers: Vec<Mapper>,
    pub translators: Vec<Translator>,
    style_size: usize,
}

impl Generator {
    pub fn new(Settings { model, data, .. }: &Settings, vb: VarBuilder) -> Self {
        let last = model.decoder.len() - 1;
        let to_image =
            conv2d(model.decoder[last], model.channels, 1).build(vb.pp("decoder").pp(last));
        let extractor = vb.pp("extractors.model");
        let last = model.extractor.len() - 1;
        let to_styles = conv2d(model.extractor[last], data.tags.len() * model.style_size, 1);
        let tags = || data.tags.iter().enumerate();
        Self {
            encoder: Encoder::new(model.channels, &model.encoder, true, vb.pp("encoder")),
            decoder: (
                blocks(&model.decoder, Resizing::Doubles, true, &vb.pp("decoder"), 0),
                to_image,
            ),
            extractor: (
                Encoder::new(model.channels, &model.extractor, false, extractor.clone()),
                to_styles.build(extractor.pp(last + 2)),
            ),
            mappers: Vec::from_iter(tags().map(|(index, tag)| {
                Mapper::new(model, tag.attributes.len(), vb.pp("mappers").pp(index))
            })),
            translators: Vec::from_iter(
                tags().map(|(index, _)| Translator::new(model, vb.pp("translators").pp(index))),
            ),
            style_size: model.style_size,
        }
    }

    pub fn decode(&self, encoded: &Tensor) -> Tensor {
        encoded.apply(&self.decoder.0).apply(&self.decoder.1)
    }

    /// The style that the images have, in one tag.
    pub fn extract(&self, images: &Tensor, tag: usize) -> Tensor {
        let styles = images.apply(&self.extractor.0).spatial_mean().apply(&self.extractor.1);
        styles.narrow(1, tag * self.style_size..(tag + 1) * self.style_size)
    }

    /// The decoded images, with one tag in another style.
    pub fn restyle(&self, encoded: &Tensor, tag: usize, style: &Tensor) -> Tensor {
        self.decode(&self.translators[tag].translate(encoded, style))
    }
}
