//! What each tag has to itself: a mapper from noise to styles, and a translator that applies one.

use gantrain_device::burn_tensor::activation::sigmoid;
use gantrain_device::{Affine, Result};
use gantrain_engine::nn::{self, Conv};
use gantrain_engine::{DualTensor, Tape, Variable};

use super::blocks::{Block, Builder, Resizing};
use super::settings::Model;

pub const MAPPERS: &str = "gen.mappers.";

pub struct Mapper {
    first: Conv,
    shared: Vec<Conv>,
    /// For each attribute.
    own: Vec<(Vec<Conv>, Conv)>,
}

impl Mapper {
    pub fn new(builder: &mut Builder, model: &Model, tag: usize, attributes: usize) -> Self {
        let row = |builder: &mut Builder, prefix: &str, first: usize, widths: &[usize]| {
            Vec::from_iter((first..).zip(widths.windows(2)).map(|(index, pair)| {
                builder.linear(&format!("{prefix}.{index}.linear"), [pair[0], pair[1]])
            }))
        };
        let (prefix, last) = (format!("{MAPPERS}{tag}.pre_model"), model.mapper_own.len() - 1);
        Self {
            first: builder
                .linear(&format!("{prefix}.0"), [model.noise_size, model.mapper_shared[0]]),
            shared: row(builder, &prefix, 1, &model.mapper_shared),
            own: Vec::from_iter((0..attributes).map(|attribute| {
                let prefix = format!("{MAPPERS}{tag}.post_models.{attribute}");
                (
                    row(builder, &prefix, 0, &model.mapper_own),
                    builder.linear(
                        &format!("{prefix}.{last}"),
                        [model.mapper_own[last], model.style_size],
                    ),
                )
            })),
        }
    }

    pub fn forward(
        &self,
        tape: &mut Tape,
        noise: DualTensor,
        attribute: usize,
    ) -> Result<DualTensor> {
        let ((own, last), mut x) = (&self.own[attribute], self.first.forward(tape, noise)?);
        for layer in self.shared.iter().chain(own) {
            x = nn::leaky_relu(tape, x, 0.0)?;
            x = layer.forward(tape, x)?;
        }
        last.forward(tape, x)
    }
}

pub struct Translator {
    first: Conv,
    blocks: Vec<Block>,
    styles: Conv,
    features: Conv,
    masks: Conv,
}

impl Translator {
    pub fn new(builder: &mut Builder, model: &Model, tag: usize) -> Self {
        let (prefix, widths, encoded) =
            (format!("gen.translators.{tag}"), &model.translator, model.decoder[0]);
        let blocks =
            builder.blocks((&format!("{prefix}.model"), 1), widths, Resizing::Keeps, false);
        let numbers = 2 * blocks.iter().flat_map(|block| block.widths).sum::<usize>();
        let [features, masks] = ["features", "masks"].map(|head| {
            builder.pointwise(&format!("{prefix}.{head}.0"), [widths[widths.len() - 1], encoded])
        });
        Self {
            first: builder.pointwise(&format!("{prefix}.model.0"), [encoded, widths[0]]),
            blocks,
            styles: builder
                .linear(&format!("{prefix}.style_to_params"), [model.style_size, numbers]),
            features,
            masks,
        }
    }

    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        encoded: DualTensor,
        style: DualTensor,
    ) -> Result<DualTensor> {
        let (numbers, mut x, mut used) =
            (self.styles.forward(tape, style)?, self.first.forward(tape, encoded.clone())?, 0);
        for block in &self.blocks {
            let [first, second] = block.widths;
            [x] = tape.region([x, numbers.clone()], move |tape, [x, numbers]| {
                let styles = [
                    scale_and_shift(tape, &numbers, used, first)?,
                    scale_and_shift(tape, &numbers, used + 2 * first, second)?,
                ];
                Ok([block.forward(tape, x, Some(styles))?])
            })?;
            used += 2 * (first + second);
        }
        let inputs = [
            self.features.forward(tape, x.clone())?.primal,
            self.masks.forward(tape, x)?.primal,
            encoded.primal.clone(),
        ];
        Ok(tape
            .custom_op(inputs, encoded.dims(), |[features, masks, encoded]| {
                (features - encoded.clone()) * sigmoid(masks) + encoded
            })?
            .into())
    }
}

/// The shifts come first, and the scales are counted from 1.
fn scale_and_shift(
    tape: &mut Tape,
    numbers: &DualTensor,
    start: usize,
    width: usize,
) -> Result<[Variable; 2]> {
    let (shift, scale) = (
        nn::channels(tape, numbers.clone(), start..start + width)?,
        nn::channels(tape, numbers.clone(), start + width..start + 2 * width)?,
    );
    Ok([tape.affine(scale.primal, Affine::shift(tape.draw([1; 4], |_, _| 1.0)?))?, shift.primal])
}
