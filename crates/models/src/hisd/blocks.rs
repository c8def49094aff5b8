//! The residual blocks that every network is a row of.

use std::f64::consts::FRAC_1_SQRT_2;

use gantrain_device::{ConvConfig, Result};
use gantrain_engine::nn::{self, Conv, Initializer};
use gantrain_engine::{DualTensor, Init, Param, Tape, Variable};

const SLOPE: f64 = 0.2;
const FIRST_BIAS: Init = Init::Constant(0.01);

/// Makes layers as the reference starts them, and lists their parameters.
pub struct Builder {
    pub init: Initializer,
    pub params: Vec<Param>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Resizing {
    Halves,
    Keeps,
    Doubles,
}

pub struct Block {
    convs: [Conv; 2],
    shortcut: Conv,
    resizing: Resizing,
    /// A scale and a shift before each convolution.
    norms: Option<[[Param; 2]; 2]>,
    /// What each convolution takes.
    pub widths: [usize; 2],
}

impl Builder {
    pub fn pointwise(&mut self, name: &str, widths: [usize; 2]) -> Conv {
        self.add(Conv::new(name, widths, 1, ConvConfig::zeros(1, 0), self.init))
    }

    pub fn linear(&mut self, name: &str, widths: [usize; 2]) -> Conv {
        self.add(Conv::linear(name, widths, self.init))
    }

    /// A block for each pair of neighbouring widths, numbered from `first`.
    pub fn blocks(
        &mut self,
        (prefix, first): (&str, usize),
        widths: &[usize],
        resizing: Resizing,
        has_norms: bool,
    ) -> Vec<Block> {
        (first..)
            .zip(widths.windows(2))
            .map(|(index, pair)| {
                self.block(&format!("{prefix}.{index}"), [pair[0], pair[1]], resizing, has_norms)
            })
            .collect()
    }

    fn block(
        &mut self,
        name: &str,
        [inputs, outputs]: [usize; 2],
        resizing: Resizing,
        has_norms: bool,
    ) -> Block {
        let middle = if resizing == Resizing::Halves { inputs } else { outputs };
        let norm = |(place, width): (usize, usize)| {
            [("weight", 1.0), ("bias", 0.0)].map(|(part, value)| Param {
                shape: vec![1, width, 1],
                ..Param::per_channel(
                    format!("{name}.in{place}.{part}"),
                    width,
                    Init::Constant(value),
                )
            })
        };
        let norms = has_norms.then(|| [(1, inputs), (2, middle)].map(norm));
        self.params.extend(norms.iter().flatten().flatten().cloned());
        Block {
            convs: [(1, [inputs, middle]), (2, [middle, outputs])].map(|(place, widths)| {
                self.add(Conv::new(
                    &format!("{name}.conv{place}"),
                    widths,
                    3,
                    ConvConfig::zeros(1, 1),
                    self.init,
                ))
            }),
            shortcut: self.add(
                Conv::new(
                    &format!("{name}.sc"),
                    [inputs, outputs],
                    1,
                    ConvConfig::zeros(1, 0),
                    self.init,
                )
                .with_bias(false),
            ),
            resizing,
            norms,
            widths: [inputs, middle],
        }
    }

    fn add(&mut self, conv: Conv) -> Conv {
        let conv = conv.with_bias_init(FIRST_BIAS);
        self.params.extend(conv.params());
        conv
    }
}

impl Block {
    /// `styles` has a scale and a shift for each convolution, in place of the block's own.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        input: DualTensor,
        styles: Option<[[Variable; 2]; 2]>,
    ) -> Result<DualTensor> {
        let mut x = input.clone();
        for place in 0..2 {
            [x] = match styles.as_ref().map(|styles| styles[place].clone()) {
                None => {
                    tape.region([x], move |tape, [x]| Ok([self.layer(tape, place, x, None)?]))?
                }
                Some([scale, shift]) => {
                    tape.region([x, scale.into(), shift.into()], move |tape, [x, scale, shift]| {
                        Ok([self.layer(tape, place, x, Some([scale.primal, shift.primal]))?])
                    })?
                }
            };
        }
        // The reference pools after this 1×1 convolution, which comes to the same.
        let shortcut =
            if self.resizing == Resizing::Halves { nn::downsample(tape, input)? } else { input };
        let shortcut = self.shortcut.forward(tape, shortcut)?;
        let shortcut = if self.resizing == Resizing::Doubles {
            nn::upsample(tape, shortcut)?
        } else {
            shortcut
        };
        x.zip_linear(shortcut, |main, shortcut| {
            tape.weighted_sum((main, FRAC_1_SQRT_2), (shortcut, FRAC_1_SQRT_2))
        })
    }

    fn layer(
        &self,
        tape: &mut Tape,
        place: usize,
        mut x: DualTensor,
        style: Option<[Variable; 2]>,
    ) -> Result<DualTensor> {
        let own = self
            .norms
            .as_ref()
            .map(|norms| Ok([tape.param(&norms[place][0])?, tape.param(&norms[place][1])?]))
            .transpose()?;
        if let Some([scale, shift]) = style.or(own) {
            x = nn::restyle(tape, x, scale, shift)?;
        }
        x = nn::leaky_relu(tape, x, SLOPE)?;
        if (place, self.resizing) == (0, Resizing::Doubles) {
            x = nn::upsample(tape, x)?;
        }
        x = self.convs[place].forward(tape, x)?;
        if (place, self.resizing) == (0, Resizing::Halves) {
            nn::downsample(tape, x)
        } else {
            Ok(x)
        }
    }
}

pub fn in_a_row<'a>(tape: &mut Tape<'a>, blocks: &'a [Block], x: DualTensor) -> Result<DualTensor> {
    blocks.iter().try_fold(x, |x, block| {
        tape.region([x], move |tape, [x]| Ok([block.forward(tape, x, None)?])).map(|[x]| x)
    })
}

/// From an image to ever smaller maps: the encoder, and the trunks of the extractor and the discriminator.
pub struct Descent {
    first: Conv,
    blocks: Vec<Block>,
}

impl Descent {
    pub fn new(
        builder: &mut Builder,
        prefix: &str,
        channels: usize,
        widths: &[usize],
        has_norms: bool,
    ) -> Self {
        Self {
            first: builder.pointwise(&format!("{prefix}.0"), [channels, widths[0]]),
            blocks: builder.blocks((prefix, 1), widths, Resizing::Halves, has_norms),
        }
    }

    pub fn forward<'a>(&'a self, tape: &mut Tape<'a>, images: DualTensor) -> Result<DualTensor> {
        let x = self.first.forward(tape, images)?;
        in_a_row(tape, &self.blocks, x)
    }

    /// One vector for each image.
    pub fn summary<'a>(&'a self, tape: &mut Tape<'a>, images: DualTensor) -> Result<DualTensor> {
        let maps = self.forward(tape, images)?;
        nn::global_mean(tape, maps)
    }
}
