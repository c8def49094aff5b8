//! From images to scores, halving the size in each block.

use std::f64::consts::SQRT_2;

use gantrain_device::Result;
use gantrain_engine::nn::{self, Conv};
use gantrain_engine::{ChunkedTensor, DualTensor, Param, Pass, Tape};

use super::settings::{Settings, Variant};

pub const DIS: &str = "dis.";

pub struct Discriminator<'s> {
    settings: &'s Settings,
    from_rgb: Conv,
    /// The previous resolution's input layer, and the weight of the new one.
    fade: Option<(Conv, f64)>,
    /// Two layers for each resolution, down to 8×8.
    blocks: Vec<[Conv; 2]>,
    head: [Conv; 3],
}

impl<'s> Discriminator<'s> {
    pub fn new(settings: &'s Settings, resolution: usize, fade: Option<f64>) -> Self {
        let (width, scaling) =
            (|side| settings.discriminator_width(side), settings.scaling(SQRT_2));
        let name = |side: usize, layer| format!("{DIS}{side}x{side}.{layer}");
        let conv = |side, layer, widths| Conv::same(&name(side, layer), widths, 3, scaling);
        let from_rgb = |side| {
            Conv::same(&name(side, "FromRGB"), [settings.model.channels, width(side)], 1, scaling)
        };
        let block = |side| {
            [
                conv(side, "Conv0", [width(side); 2]),
                conv(side, "Conv1", [width(side), width(side / 2)]),
            ]
        };

        let hidden = match settings.variant {
            Variant::Wgangp => width(2),
            Variant::Lsgan => width(4),
        };
        Self {
            settings,
            from_rgb: from_rgb(resolution),
            fade: fade.map(|alpha| (from_rgb(resolution / 2), alpha)),
            blocks: (3..=resolution.ilog2()).rev().map(|power| block(1 << power)).collect(),
            head: [
                conv(4, "Conv", [width(4) + 1, width(4)]),
                Conv::dense(&name(4, "Dense0"), [width(4), hidden], 4, scaling),
                Conv::dense(&name(4, "Dense1"), [hidden, 1], 1, settings.scaling(1.0)),
            ],
        }
    }

    pub fn params(&self) -> impl Iterator<Item = Param> {
        let old = self.fade.as_ref().map(|(layer, _)| layer);
        self.blocks
            .iter()
            .flatten()
            .chain(&self.head)
            .chain([&self.from_rgb])
            .chain(old)
            .flat_map(Conv::params)
    }

    /// One score for each image. Only the standard deviation sees more than one sample.
    pub fn scores<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        images: ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        let [features] =
            pass.per_sample([images], |tape, [images]| Ok([self.features(tape, images)?]))?;
        let stddev = self.settings.stddev().forward(pass, features.clone())?;
        let [scores] = pass.per_sample([features, stddev], |tape, [features, stddev]| {
            Ok([self.score(tape, features, stddev)?])
        })?;
        Ok(scores)
    }

    fn features<'a>(&'a self, tape: &mut Tape<'a>, images: DualTensor) -> Result<DualTensor> {
        let [mut x] = tape.region([images.clone()], |tape, [images]| {
            let [x] = tape.region([images], |tape, [images]| {
                Ok([self.layer(tape, &self.from_rgb, images)?])
            })?;
            match self.blocks.first() {
                Some(block) => Ok([self.block(tape, block, x)?]),
                None => Ok([x]),
            }
        })?;
        if let Some((from_rgb, alpha)) = &self.fade {
            let old = nn::downsample(tape, images)?;
            let old = self.layer(tape, from_rgb, old)?;
            x = nn::fade(tape, old, x, *alpha)?;
        }
        for block in self.blocks.iter().skip(1) {
            [x] = tape.region([x], move |tape, [x]| Ok([self.block(tape, block, x)?]))?;
        }
        Ok(x) // [B, C, 4, 4]
    }

    fn block<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        [first, second]: &'a [Conv; 2],
        x: DualTensor,
    ) -> Result<DualTensor> {
        let [x] = tape.region([x], move |tape, [x]| Ok([self.layer(tape, first, x)?]))?;
        let [x] = tape.region([x], move |tape, [x]| {
            if self.settings.model.fused_scale {
                let x = second.forward(tape, x)?;
                let x = nn::downsample(tape, x)?;
                Ok([nn::leaky_relu(tape, x, self.settings.model.leaky_slope)?])
            } else {
                let x = self.layer(tape, second, x)?;
                Ok([nn::downsample(tape, x)?])
            }
        })?;
        Ok(x)
    }

    fn score(
        &self,
        tape: &mut Tape,
        features: DualTensor,
        stddev: DualTensor,
    ) -> Result<DualTensor> {
        let [conv, hidden, last] = &self.head;
        let x = nn::concat_channels(tape, features, stddev)?;
        let x = self.layer(tape, conv, x)?;
        let x = self.layer(tape, hidden, x)?;
        let x = last.forward(tape, x)?;
        if self.settings.model.sigmoid_scores { nn::sigmoid(tape, x) } else { Ok(x) }
    }

    fn layer(&self, tape: &mut Tape, conv: &Conv, x: DualTensor) -> Result<DualTensor> {
        let x = conv.forward(tape, x)?;
        nn::leaky_relu(tape, x, self.settings.model.leaky_slope)
    }
}
