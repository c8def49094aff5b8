//! The residual blocks that every network is a sequence of.

use std::f64::consts::FRAC_1_SQRT_2;

use gantrain_graph::nn::{Conv2d, Module, VarBuilder, adain, conv2d};
use gantrain_graph::{Init, Tensor};

const SLOPE: f64 = 0.2;

/// A scale and a shift for each of a block's two convolutions.
pub type Styles = [[Tensor; 2]; 2];

#[derive(Clone, Copy, PartialEq)]
pub enum Resizing {
    Halves,
    Keeps,
    Doubles,
}

pub struct Block {
    convs: [Conv2d; 2],
    shortcut: Conv2d,
    resizing: Resizing,
    norms: Option<Styles>,
    /// The input channels of each convolution.
    pub widths: [usize; 2],
}

/// A block for each pair of neighbouring widths, numbered from `first`.
pub fn blocks(
    widths: &[usize],
    resizing: Resizing,
    has_norms: bool,
    vb: &VarBuilder,
    first: usize,
) -> Vec<Block> {
    let block = |(index, pair): (usize, &[usize])| {
        let vb = vb.pp(index);
        let middle = if resizing == Resizing::Halves { pair[0] } else { pair[1] };
        let conv = |name, inputs, outputs| conv2d(inputs, outputs, 3).padding(1).build(vb.pp(name));
        let norm = |name, width| {
            [("weight", 1.0), ("bias", 0.0)]
                .map(|(part, value)| vb.pp(name).get(&[1, width, 1], part, Init::Constant(value)))
                .map(|own| own.reshape([width, 1, 1]))
        };
        Block {
            convs: [conv("conv1", pair[0], middle), conv("conv2", middle, pair[1])],
            shortcut: conv2d(pair[0], pair[1], 1).bias(false).build(vb.pp("sc")),
            resizing,
            norms: has_norms.then(|| [norm("in1", pair[0]), norm("in2", middle)]),
            widths: [pair[0], middle],
        }
    };
    (first..).zip(widths.windows(2)).map(block).collect()
}

impl Block {
    pub fn forward_with(&self, input: &Tensor, styles: Option<&Styles>) -> Tensor {
        let activate = |x: &Tensor, place: usize| match styles {
            Some(styles) => adain(x, &styles[place][0], &styles[place][1]).leaky_relu(SLOPE),
            None => x.leaky_relu(SLOPE),
        };
        let grow = |x: Tensor| if self.resizing == Resizing::Doubles { x.upsample2x() } else { x };
        let shrink = |x: Tensor| if self.resizing == Resizing::Halves { x.avg_pool2x() } else { x };

        let x = shrink(grow(activate(input, 0)).apply(&self.convs[0]));
        let x = activate(&x, 1).apply(&self.convs[1]);
        // The reference pools after this 1×1 convolution, which comes to the same.
        let shortcut = grow(shrink(input.clone()).apply(&self.shortcut));
        (x + shortcut) * FRAC_1_SQRT_2
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, self.norms.as_ref())
    }
}

/// A trunk that shrinks an image to ever smaller maps, in the encoder, the extractor and the
/// discriminator.
pub struct Encoder(Conv2d, Vec<Block>);

impl Encoder {
    pub fn new(channels: usize, widths: &[usize], has_norms: bool, vb: VarBuilder) -> Self {
        let first = conv2d(channels, widths[0], 1).build(vb.pp(0));
        Self(first, blocks(widths, Resizing::Halves, has_norms, &vb, 1))
    }
}

impl Module for Encoder {
    fn forward(&self, images: &Tensor) -> Tensor {
        images.apply(&self.0).apply(&self.1)
    }
}
