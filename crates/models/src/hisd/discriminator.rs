//! One trunk, and for each tag a head with two scores for each attribute.

use gantrain_device::{Axis, Result};
use gantrain_engine::nn::{self, Conv};
use gantrain_engine::{DualTensor, Tape};

use super::blocks::{Builder, Descent};
use super::settings::Settings;

pub const DIS: &str = "dis.";

/// Which images a score judges.
#[derive(Clone, Copy)]
pub enum Branch {
    Translated,
    Cycled,
}

pub struct Discriminator {
    pub trunk: Descent,
    pub heads: Vec<Head>,
}

pub struct Head {
    conv: Conv,
    attributes: usize,
    /// Of the style and the conditions together.
    context_size: usize,
}

impl Discriminator {
    pub fn new(builder: &mut Builder, Settings { model, data, .. }: &Settings) -> Self {
        let heads = data.tags.iter().enumerate().map(|(index, tag)| {
            let (attributes, context_size) =
                (tag.attributes.len(), model.style_size + tag.conditions);
            let conv = builder.pointwise(
                &format!("dis.fcs.{index}.0"),
                [model.discriminator[model.discriminator.len() - 1] + context_size, 2 * attributes],
            );
            Head { conv, attributes, context_size }
        });
        Self {
            heads: heads.collect(),
            trunk: Descent::new(builder, "dis.conv", model.channels, &model.discriminator, false),
        }
    }
}

impl Head {
    /// Without a context, the score is right up to a term that does not depend on the image.
    pub fn score(
        &self,
        tape: &mut Tape,
        summary: DualTensor,
        context: Option<DualTensor>,
        branch: Branch,
        attribute: usize,
    ) -> Result<DualTensor> {
        let inputs = match context {
            Some(context) => nn::concat_channels(tape, summary, context)?,
            None => {
                let zeros = tape.draw([summary.dims()[0], self.context_size, 1, 1], |_, _| 0.0)?;
                summary.map_linear(|summary| tape.cat(Axis::Channels, summary, zeros.clone()))?
            }
        };
        let (scores, place) =
            (self.conv.forward(tape, inputs)?, branch as usize * self.attributes + attribute);
        nn::channels(tape, scores, place..place + 1)
    }
}
