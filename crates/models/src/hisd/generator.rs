//! The networks that the generator's update trains.

use gantrain_device::Result;
use gantrain_engine::nn::{self, Conv};
use gantrain_engine::{ChunkedTensor, Pass};

use super::blocks::{Block, Builder, Descent, Resizing, in_a_row};
use super::settings::Settings;
use super::translator::{Mapper, Translator};

pub const GEN: &str = "gen.";

pub struct Generator {
    encoder: Descent,
    decoder: (Vec<Block>, Conv),
    extractor: (Descent, Conv),
    tags: Vec<(Mapper, Translator)>,
    style_size: usize,
}

impl Generator {
    pub fn new(builder: &mut Builder, Settings { model, data, .. }: &Settings) -> Self {
        let (decoder, extractor) = (model.decoder.len() - 1, model.extractor.len() - 1);
        Self {
            encoder: Descent::new(builder, "gen.encoder", model.channels, &model.encoder, true),
            decoder: (
                builder.blocks(("gen.decoder", 0), &model.decoder, Resizing::Doubles, true),
                builder.pointwise(
                    &format!("gen.decoder.{decoder}"),
                    [model.decoder[decoder], model.channels],
                ),
            ),
            extractor: (
                Descent::new(
                    builder,
                    "gen.extractors.model",
                    model.channels,
                    &model.extractor,
                    false,
                ),
                builder.pointwise(
                    &format!("gen.extractors.model.{}", extractor + 2),
                    [model.extractor[extractor], data.tags.len() * model.style_size],
                ),
            ),
            tags: data
                .tags
                .iter()
                .enumerate()
                .map(|(index, tag)| {
                    (
                        Mapper::new(builder, model, index, tag.attributes.len()),
                        Translator::new(builder, model, index),
                    )
                })
                .collect(),
            style_size: model.style_size,
        }
    }

    pub fn encode<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        images: &ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        pass.map(images, |tape, images| self.encoder.forward(tape, images))
    }

    pub fn decode<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        encoded: &ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        pass.map(encoded, |tape, encoded| {
            let x = in_a_row(tape, &self.decoder.0, encoded)?;
            self.decoder.1.forward(tape, x)
        })
    }

    /// The style that the images have, in one tag.
    pub fn extract<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        images: &ChunkedTensor,
        tag: usize,
    ) -> Result<ChunkedTensor> {
        pass.map(images, move |tape, images| {
            let summary = self.extractor.0.summary(tape, images)?;
            let styles = self.extractor.1.forward(tape, summary)?;
            nn::channels(tape, styles, tag * self.style_size..(tag + 1) * self.style_size)
        })
    }

    /// A random style of one attribute.
    pub fn invent<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        noise: &ChunkedTensor,
        tag: usize,
        attribute: usize,
    ) -> Result<ChunkedTensor> {
        pass.map(noise, move |tape, noise| self.tags[tag].0.forward(tape, noise, attribute))
    }

    /// The decoded images, with one tag in another style.
    pub fn restyle<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        encoded: &ChunkedTensor,
        tag: usize,
        style: &ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        let translated = self.translate(pass, encoded, tag, style)?;
        self.decode(pass, &translated)
    }

    pub fn translate<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        encoded: &ChunkedTensor,
        tag: usize,
        style: &ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        pass.per_sample([encoded.clone(), style.clone()], move |tape, [encoded, style]| {
            Ok([self.tags[tag].1.forward(tape, encoded, style)?])
        })
        .map(|[translated]| translated)
    }
}
