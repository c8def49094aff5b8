//! Residual blocks under spectral norm, with a score and class logits for each image.

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::nn::{self, Conv, SpectralNorms, Spectrum};
use gantrain_engine::{DualTensor, Param, Tape};

use super::SLOPE;
use super::settings::Model;

pub const DIS: &str = "dis.";
const WIDEST: usize = 1024;

struct Block {
    convs: [Conv; 2],
    /// Only between different widths.
    shortcut: Option<Conv>,
    pools: bool,
}

pub struct Discriminator {
    first: Conv,
    blocks: Vec<Block>,
    pub score: Conv,
    pub classes: Conv,
    pub norms: SpectralNorms,
}

impl Discriminator {
    pub fn new(model: &Model) -> Self {
        let conv = |name: &str, widths, kernel: usize| {
            Conv::new(
                &format!("{DIS}{name}.conv"),
                widths,
                kernel,
                ConvConfig::reflecting(1, kernel / 2),
                model.init.into(),
            )
        };
        let (mut norms, last) = (SpectralNorms::default(), model.discriminator_blocks);
        let width = |block: usize| (model.discriminator_width << block).min(WIDEST);
        let first = norms.adopt(conv("cnn_f.0", [model.channels, width(0)], 5));
        let block = |index: usize| {
            let (name, inputs, outputs) =
                (format!("cnn_f.{}", 1 + 3 * index), width(index), width(index + 1));
            Block {
                convs: [(0, inputs), (1, outputs)].map(|(place, inputs)| {
                    norms.adopt(conv(&format!("{name}.conv_{place}"), [inputs, outputs], 3))
                }),
                shortcut: (inputs != outputs).then(|| {
                    conv(&format!("{name}.conv_s"), [inputs, outputs], 1).with_bias(false)
                }),
                pools: index < last,
            }
        };
        let blocks = (0..=last).map(block).collect();
        Self {
            first,
            blocks,
            score: conv("cnn_adv.1", [width(last + 1), 1], 1),
            classes: conv("cnn_c.1", [width(last + 1), model.classes], 1),
            norms,
        }
    }

    pub fn params(&self) -> impl Iterator<Item = Param> {
        let blocks = self.blocks.iter().flat_map(|block| block.convs.iter().chain(&block.shortcut));
        blocks
            .chain([&self.first, &self.score, &self.classes])
            .flat_map(Conv::params)
            .chain(self.norms.params())
    }

    /// What both heads take.
    pub fn features<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        spectrum: &'a Spectrum,
        images: DualTensor,
    ) -> Result<DualTensor> {
        let mut x = spectrum.forward(&self.first, tape, images)?;
        for block in &self.blocks {
            [x] = tape.region([x], move |tape, [x]| Ok([block.forward(tape, spectrum, x)?]))?;
        }
        nn::global_mean(tape, x)
    }
}

impl Block {
    fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        spectrum: &'a Spectrum,
        input: DualTensor,
    ) -> Result<DualTensor> {
        let mut x = input.clone();
        for conv in &self.convs {
            [x] = tape.region([x], move |tape, [x]| {
                let x = nn::leaky_relu(tape, x, SLOPE)?;
                Ok([spectrum.forward(conv, tape, x)?])
            })?;
        }
        let shortcut = match &self.shortcut {
            Some(conv) => conv.forward(tape, input)?,
            None => input,
        };
        let sum = nn::add(tape, x, shortcut)?;
        if self.pools { nn::smooth_downsample(tape, sum) } else { Ok(sum) }
    }
}
