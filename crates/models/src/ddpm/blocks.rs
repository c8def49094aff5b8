//! The U-Net's norm and its residual block.

use gantrain_device::{Affine, ConvConfig, Result};
use gantrain_engine::nn::{self, Conv, Initializer};
use gantrain_engine::{DualTensor, Init, Param, Tape, Variable};
use gantrain_host::random::RngKey;

pub const UNET: &str = "unet.";
/// The square of the least length that a pixel is divided by.
const LEAST_SQUARE: f64 = 1e-24;

/// Makes layers as PyTorch starts them, and lists their parameters.
#[derive(Default)]
pub struct Builder {
    pub params: Vec<Param>,
}

impl Builder {
    pub fn add(&mut self, conv: Conv) -> Conv {
        let conv = conv.with_drawn_bias();
        self.params.extend(conv.params());
        conv
    }

    pub fn conv(&mut self, name: &str, widths: [usize; 2], kernel: usize) -> Conv {
        self.add(same_size(name, widths, kernel))
    }

    pub fn linear(&mut self, name: &str, widths: [usize; 2]) -> Conv {
        self.add(Conv::linear(&format!("{UNET}{name}"), widths, Initializer::Default))
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Norm {
        let gain = Param::new(format!("{UNET}{name}.g"), [1, width, 1, 1], Init::Constant(1.0));
        self.params.push(gain.clone());
        Norm { gain }
    }
}

pub fn same_size(name: &str, widths: [usize; 2], kernel: usize) -> Conv {
    Conv::new(
        &format!("{UNET}{name}"),
        widths,
        kernel,
        ConvConfig::zeros(1, kernel / 2),
        Initializer::Default,
    )
}

/// Gives each pixel unit mean square over its channels, and then a learnt gain.
pub struct Norm {
    gain: Param,
}

impl Norm {
    /// A modulation `[s, b]` makes that `y·(1 + s) + b`.
    pub fn forward(
        &self,
        tape: &mut Tape,
        x: DualTensor,
        modulation: Option<[Variable; 2]>,
    ) -> Result<DualTensor> {
        let gain = tape.param(&self.gain)?;
        let parts =
            match modulation {
                None => Affine::scale(gain),
                Some([scale, shift]) => Affine {
                    shift: Some(shift),
                    ..Affine::scale(tape.affine(
                        scale,
                        Affine { shift: Some(gain.clone()), ..Affine::scale(gain) },
                    )?)
                },
            };
        let epsilon = LEAST_SQUARE / x.dims()[1] as f64;
        let x = tape.pixel_norm(x.outside_penalty(), epsilon)?;
        tape.affine(x, parts).map(DualTensor::from)
    }
}

pub struct Residual {
    time: Conv,
    layers: [(Conv, Norm); 2],
    /// Only between different widths.
    shortcut: Option<Conv>,
    /// Of its draws of dropout.
    name: String,
}

/// A share of the elements, and the draws of one logical forward.
pub type Dropout = (f64, RngKey);

impl Residual {
    pub fn new(
        builder: &mut Builder,
        name: &str,
        widths @ [inputs, outputs]: [usize; 2],
        time_width: usize,
    ) -> Self {
        Self {
            time: builder.linear(&format!("{name}.mlp.1"), [time_width, 2 * outputs]),
            layers: [(1, inputs), (2, outputs)].map(|(block, inputs)| {
                (
                    builder.conv(&format!("{name}.block{block}.proj"), [inputs, outputs], 3),
                    builder.norm(&format!("{name}.block{block}.norm"), outputs),
                )
            }),
            shortcut: (inputs != outputs)
                .then(|| builder.conv(&format!("{name}.res_conv"), widths, 1)),
            name: name.to_owned(),
        }
    }

    /// `time` has been through its SiLU.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        input: DualTensor,
        time: DualTensor,
        (share, key): Dropout,
    ) -> Result<DualTensor> {
        let [(first, first_norm), (second, second_norm)] = &self.layers;
        let [x] = tape.region([input.clone(), time], move |tape, [x, time]| {
            let (x, modulation) = (first.forward(tape, x)?, self.time.forward(tape, time)?);
            let width = x.dims()[1];
            let (scale, shift) = (
                nn::channels(tape, modulation.clone(), 0..width)?,
                nn::channels(tape, modulation, width..2 * width)?,
            );
            // A norm and its activation would keep half of the block's memory, for a twentieth of its time.
            let [x] = tape.recomputed([x, scale, shift], move |tape, [x, scale, shift]| {
                let x = first_norm.forward(tape, x, Some([scale.primal, shift.primal]))?;
                Ok([nn::silu(tape, x)?])
            })?;
            Ok([nn::dropout(tape, x, share, key.named(&self.name))?])
        })?;
        let [x] = tape.region([x], move |tape, [x]| {
            let x = second.forward(tape, x)?;
            tape.recomputed([x], move |tape, [x]| {
                let x = second_norm.forward(tape, x, None)?;
                Ok([nn::silu(tape, x)?])
            })
        })?;
        let shortcut = match &self.shortcut {
            Some(conv) => conv.forward(tape, input)?,
            None => input,
        };
        nn::add(tape, x, shortcut)
    }
}
