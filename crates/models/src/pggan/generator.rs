//! From latents to images, doubling the size in each block.

use std::f64::consts::SQRT_2;

use gantrain_device::Result;
use gantrain_engine::nn::{self, Conv};
use gantrain_engine::{DualTensor, Param, Tape};

use super::settings::{Settings, Variant};

pub const GEN: &str = "gen.";

pub struct Generator<'s> {
    settings: &'s Settings,
    /// Two layers for each resolution, from 4×4 up.
    blocks: Vec<[Conv; 2]>,
    to_rgb: Conv,
    /// The previous resolution's output layer, and the weight of the new one.
    fade: Option<(Conv, f64)>,
}

impl<'s> Generator<'s> {
    pub fn new(settings: &'s Settings, resolution: usize, fade: Option<f64>) -> Self {
        let width = |side| settings.generator_width(side);
        let name = |side: usize, layer| format!("{GEN}{side}x{side}.{layer}");
        let conv = |side, layer, inputs| {
            Conv::same(&name(side, layer), [inputs, width(side)], 3, settings.scaling(SQRT_2))
        };
        let to_rgb = |side| {
            Conv::same(
                &name(side, "ToRGB"),
                [width(side), settings.model.channels],
                1,
                settings.scaling(1.0),
            )
        };

        let (first, widths) = (name(4, "Dense"), [settings.model.latent_size, width(4)]);
        let first = match settings.variant {
            Variant::Wgangp => {
                Conv::dense_to_image(&first, widths, 4, settings.scaling(SQRT_2 / 4.0))
            }
            Variant::Lsgan => Conv::scaled(&first, widths, 4, 3, settings.scaling(1.0)),
        };
        let mut blocks = vec![[first, conv(4, "Conv", width(4))]];
        for side in (3..=resolution.ilog2()).map(|power| 1 << power) {
            blocks.push([conv(side, "Conv0", width(side / 2)), conv(side, "Conv1", width(side))]);
        }
        Self {
            settings,
            blocks,
            to_rgb: to_rgb(resolution),
            fade: fade.map(|alpha| (to_rgb(resolution / 2), alpha)),
        }
    }

    pub fn params(&self) -> impl Iterator<Item = Param> {
        let old = self.fade.as_ref().map(|(layer, _)| layer);
        self.blocks.iter().flatten().chain([&self.to_rgb]).chain(old).flat_map(Conv::params)
    }

    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, latents: DualTensor) -> Result<DualTensor> {
        let mut x = if self.settings.model.normalize_latents {
            nn::pixel_norm(tape, latents)?
        } else {
            latents
        };
        let last = self.blocks.len() - 1;
        for index in 0..last {
            [x] = tape.region([x], move |tape, [x]| Ok([self.block(tape, index, x)?]))?;
        }
        let old = match &self.fade {
            Some((to_rgb, alpha)) => Some((self.image(tape, to_rgb, x.clone())?, *alpha)),
            None => None,
        };
        let [new] = tape.region([x], move |tape, [x]| {
            let x = self.block(tape, last, x)?;
            Ok([self.image(tape, &self.to_rgb, x)?])
        })?;
        let Some((old, alpha)) = old else { return Ok(new) };
        let old = nn::upsample(tape, old)?;
        nn::fade(tape, old, new, alpha)
    }

    fn block<'a>(&'a self, tape: &mut Tape<'a>, index: usize, x: DualTensor) -> Result<DualTensor> {
        let [first, second] = &self.blocks[index];
        let [x] = tape.region([x], move |tape, [x]| {
            let x = if index > 0 { nn::upsample(tape, x)? } else { x };
            Ok([self.layer(tape, first, x)?])
        })?;
        let [x] = tape.region([x], move |tape, [x]| Ok([self.layer(tape, second, x)?]))?;
        Ok(x)
    }

    fn layer(&self, tape: &mut Tape, conv: &Conv, x: DualTensor) -> Result<DualTensor> {
        let x = conv.forward(tape, x)?;
        let x = nn::leaky_relu(tape, x, self.settings.model.leaky_slope)?;
        if self.settings.model.pixel_norm { nn::pixel_norm(tape, x) } else { Ok(x) }
    }

    fn image(&self, tape: &mut Tape, to_rgb: &Conv, x: DualTensor) -> Result<DualTensor> {
        let x = to_rgb.forward(tape, x)?;
        if self.settings.model.tanh_output { nn::tanh(tape, x) } else { Ok(x) }
    }
}
