//! An encoder to a grid of cells, and a decoder from the fused grid.

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::nn::{self, Chain, Conv, Norm, NormKind, SamplingStatistics};
use gantrain_engine::{ChunkedTensor, Init, Param, Pass};

use super::SLOPE;
use super::settings::Model;

pub const GEN: &str = "gen.";
/// In pixels of the image.
pub const CELL_SIDE: usize = 16;

struct Layer {
    conv: Conv,
    norm: Norm,
}

pub struct Generator {
    encoder: [Layer; 5],
    decoder: [Layer; 4],
    last: Conv,
    /// The reference saves this layer and never runs it.
    unused: Layer,
}

impl Generator {
    pub fn new(model: &Model) -> Self {
        let conv = |name: &str, widths, kernel: usize, stride| {
            Conv::new(
                &format!("{GEN}{name}"),
                widths,
                kernel,
                ConvConfig::reflecting(stride, kernel / 2),
                model.init.into(),
            )
        };
        let norm = |name: &str, width| {
            Norm::new(
                NormKind::Batch,
                &format!("{GEN}{name}"),
                width,
                Init::Constant(1.0),
                SamplingStatistics::Running,
            )
        };
        let layer = |name: String, widths: [usize; 2], kernel, stride| Layer {
            conv: conv(&format!("{name}.conv"), widths, kernel, stride),
            norm: norm(&format!("{name}.norm"), widths[1]),
        };
        let [narrow, middle, wide] = [1, 2, 4].map(|times| times * model.generator_width);
        let (down, up) = (
            [model.channels, narrow, middle, wide, wide, wide],
            [wide, wide, wide, middle, narrow],
        );
        Self {
            encoder: std::array::from_fn(|index| {
                let (kernel, stride) = if index == 0 { (5, 1) } else { (3, 2) };
                layer(
                    format!("encoder.model.{index}"),
                    [down[index], down[index + 1]],
                    kernel,
                    stride,
                )
            }),
            decoder: std::array::from_fn(|index| {
                layer(format!("decoder.model.{}", 2 * index + 1), [up[index], up[index + 1]], 3, 1)
            }),
            last: conv("decoder.model.8.conv", [narrow, model.channels], 5, 1),
            unused: Layer {
                conv: conv("fusion.W.0", [wide; 2], 1, 1).with_bias(false),
                norm: norm("fusion.W.1", wide),
            },
        }
    }

    pub fn params(&self) -> impl Iterator<Item = Param> {
        let layers = self.encoder.iter().chain(&self.decoder).chain([&self.unused]);
        layers
            .flat_map(|layer| layer.conv.params().chain(layer.norm.params()))
            .chain(self.last.params())
    }

    /// Every image of every episode, normalised together.
    pub fn encode<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        images: ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        self.encoder.iter().try_fold(images.into(), |x, layer| layer.forward(pass, x))?.run(pass)
    }

    pub fn decode<'a>(
        &'a self,
        pass: &mut Pass<'a>,
        fused: ChunkedTensor,
    ) -> Result<ChunkedTensor> {
        let x = self
            .decoder
            .iter()
            .try_fold(Chain::from(fused), |x, layer| layer.forward(pass, x.then(nn::upsample)))?;
        x.conv(&self.last).then(nn::tanh).run(pass)
    }
}

impl Layer {
    fn forward<'a>(&'a self, pass: &mut Pass<'a>, x: Chain<'a>) -> Result<Chain<'a>> {
        Ok(x.conv(&self.conv).norm(pass, &self.norm)?.leaky_relu(SLOPE))
    }
}
