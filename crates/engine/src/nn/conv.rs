//! Convolutions, and dense layers as convolutions that cover their whole input.

use std::ops::Range;

use gantrain_device::{Affine, Axis, ConvConfig, Result};

use super::{Initializer, add, concat_channels, reshape};
use crate::{DualTensor, Init, Param, Tape, Variable};

/// Gives a layer's weights a standard deviation of `gain / √fan_in`.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub gain: f64,
    /// Stores unit draws and scales them on use, which equalises the layers' learning rates.
    pub on_use: bool,
}

pub struct Conv {
    pub(super) weight: Param,
    bias: Option<Param>,
    window: ConvConfig,
    scale: f64,
    form: Form,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    Transposed,
    /// A dense layer that makes an image of this side, with one bias for each channel.
    ToImage(usize),
}

impl Conv {
    /// With a bias that starts at zero.
    pub fn new(
        name: &str,
        [inputs, outputs]: [usize; 2],
        kernel: usize,
        window: ConvConfig,
        init: Initializer,
    ) -> Self {
        let dims = [outputs, inputs, kernel, kernel];
        Self {
            weight: Param::new(format!("{name}.weight"), dims, init.for_weight(dims)),
            bias: Some(bias(name, outputs)),
            window,
            scale: 1.0,
            form: Form::Plain,
        }
    }

    /// Multiplies each side by the stride.
    pub fn transposed(
        name: &str,
        [inputs, outputs]: [usize; 2],
        kernel: usize,
        window: ConvConfig,
        init: Initializer,
    ) -> Self {
        Self {
            bias: Some(bias(name, outputs)),
            form: Form::Transposed,
            ..Self::new(name, [outputs, inputs], kernel, window, init)
        }
    }

    /// Stride 1, with `padding` zeros round the input.
    pub fn scaled(
        name: &str,
        widths: [usize; 2],
        kernel: usize,
        padding: usize,
        scaling: Scaling,
    ) -> Self {
        let std = scaling.gain / ((widths[0] * kernel * kernel) as f64).sqrt();
        let (std, scale) = if scaling.on_use { (1.0, std) } else { (std, 1.0) };
        Self {
            scale,
            ..Self::new(
                name,
                widths,
                kernel,
                ConvConfig::zeros(1, padding),
                Initializer::Normal { std },
            )
        }
    }

    /// Keeps the image's size.
    pub fn same(name: &str, widths: [usize; 2], kernel: usize, scaling: Scaling) -> Self {
        Self::scaled(name, widths, kernel, kernel / 2, scaling)
    }

    /// A dense layer on a flattened image of this `side`.
    pub fn dense(name: &str, [inputs, outputs]: [usize; 2], side: usize, scaling: Scaling) -> Self {
        Self::scaled(name, [inputs, outputs], side, 0, scaling)
            .stored_as(vec![outputs, inputs * side * side])
    }

    /// A dense layer from a vector to an image of this `side`.
    pub fn dense_to_image(
        name: &str,
        [inputs, channels]: [usize; 2],
        side: usize,
        scaling: Scaling,
    ) -> Self {
        let layer = Self::dense(name, [inputs, channels * side * side], 1, scaling);
        Self { bias: Some(bias(name, channels)), form: Form::ToImage(side), ..layer }
    }

    /// A dense layer on a vector.
    pub fn linear(name: &str, widths @ [inputs, outputs]: [usize; 2], init: Initializer) -> Self {
        Self::new(name, widths, 1, ConvConfig::zeros(1, 0), init).stored_as(vec![outputs, inputs])
    }

    /// For a weight that the reference holds in another shape.
    pub fn stored_as(mut self, shape: Vec<usize>) -> Self {
        self.weight.shape = shape;
        self
    }

    pub fn with_bias_init(self, init: Init) -> Self {
        Self { bias: self.bias.map(|bias| Param { init, ..bias }), ..self }
    }

    /// Draws the bias like the weight, as PyTorch does unless it is told otherwise.
    pub fn with_drawn_bias(self) -> Self {
        let init = self.weight.init;
        self.with_bias_init(init)
    }

    pub fn with_bias(self, has_bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| has_bias), ..self }
    }

    pub fn params(&self) -> impl Iterator<Item = Param> + use<> {
        [self.weight.clone()].into_iter().chain(self.bias.clone())
    }

    pub fn forward(&self, tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
        self.forward_times(tape, x, 1.0)
    }

    /// With the weight multiplied by `factor`.
    pub(super) fn forward_times(
        &self,
        tape: &mut Tape,
        x: DualTensor,
        factor: f64,
    ) -> Result<DualTensor> {
        let (weight, bias) = (tape.param(&self.weight)?, self.bias(tape)?);
        let Form::ToImage(side) = self.form else {
            return self.apply(tape, x, weight, bias, factor);
        };
        let y = self.apply(tape, x, weight, None, factor)?;
        let [samples, elements, ..] = y.dims();
        let image = reshape(tape, y, [samples, elements / (side * side), side, side])?;
        Ok(DualTensor {
            primal: tape.affine(image.primal, Affine { centre: None, scale: None, shift: bias })?,
            ..image
        })
    }

    /// The forward of `first`'s channels followed by `second`'s. If that join would be larger than
    /// the weight, the weight is split instead, and two convolutions are summed.
    pub fn forward_joined(
        &self,
        tape: &mut Tape,
        first: DualTensor,
        second: DualTensor,
    ) -> Result<DualTensor> {
        let ([_, split, height, width], channels) =
            (first.dims(), first.dims()[1] + second.dims()[1]);
        if channels * height * width <= self.weight.dims.iter().product() {
            let joined = concat_channels(tape, first, second)?;
            return self.forward(tape, joined);
        }
        let axis = if self.form == Form::Transposed { Axis::Samples } else { Axis::Channels };
        let mut half = |x, inputs, has_bias: bool| {
            let weight = tape.narrow(tape.param(&self.weight)?, axis, inputs)?;
            self.apply(tape, x, weight, self.bias(tape)?.filter(|_| has_bias), 1.0)
        };
        let (first, second) = (half(first, 0..split, true)?, half(second, split..channels, false)?);
        add(tape, first, second)
    }

    /// Only some of the output channels, of a layer without a bias.
    pub fn forward_part(
        &self,
        tape: &mut Tape,
        x: DualTensor,
        outputs: Range<usize>,
    ) -> Result<DualTensor> {
        assert!(self.bias.is_none() && self.form == Form::Plain);
        let weight = tape.narrow(tape.param(&self.weight)?, Axis::Samples, outputs)?;
        self.apply(tape, x, weight, None, 1.0)
    }

    fn bias(&self, tape: &Tape) -> Result<Option<Variable>> {
        self.bias.as_ref().map(|bias| tape.param(bias)).transpose()
    }

    fn apply(
        &self,
        tape: &mut Tape,
        x: DualTensor,
        weight: Variable,
        mut bias: Option<Variable>,
        factor: f64,
    ) -> Result<DualTensor> {
        // The primal comes first and takes the bias, which a tangent does not have.
        x.map_linear(|x| match self.form {
            Form::Transposed => tape.conv_transposed(x, weight.clone(), bias.take(), self.window),
            _ => tape.conv(x, weight.clone(), bias.take(), self.window, self.scale * factor),
        })
    }
}

fn bias(layer: &str, channels: usize) -> Param {
    Param::per_channel(format!("{layer}.bias"), channels, Init::Constant(0.0))
}
