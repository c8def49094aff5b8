//! StyleGAN2's convolution, whose weights each sample scales by its style.

use super::VarBuilder;
use crate::ir::{ConvConfig, Function, Op, UnaryOp};
use crate::{Init, Tensor, trace};

const EPSILON: f64 = 1e-8;

/// `modulated_conv2d`, without a bias. It scales the activations instead of the weights, which gives
/// the same result and lets samples share one convolution.
#[must_use]
pub struct ModulatedConv2d {
    weight: Tensor,
    demodulates: bool,
    upsampling: Option<Vec<f64>>,
}

impl ModulatedConv2d {
    /// Makes a unit normal `weight` of `[outputs, inputs, kernel, kernel]`. The kernel is odd, and
    /// the output has the input's size.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, kernel: usize, vb: &VarBuilder) -> Self {
        assert!(kernel % 2 == 1, "a modulated convolution needs an odd kernel, and not {kernel}");
        let weight = vb.get(&[outputs, inputs, kernel, kernel], "weight", Init::Normal(0.0, 1.0));
        Self { weight, demodulates: true, upsampling: None }
    }

    /// Sets whether each modulated filter is scaled to length 1. If not, it is divided by √fan_in.
    pub fn demodulate(self, demodulates: bool) -> Self {
        Self { demodulates, ..self }
    }

    /// Doubles the size, by a transposed convolution and then this low-pass filter on both axes.
    pub fn upsample(self, taps: &[f64]) -> Self {
        let gain = 2.0 / taps.iter().sum::<f64>();
        Self { upsampling: Some(taps.iter().map(|tap| tap * gain).collect()), ..self }
    }

    /// `style` has one number for each input channel.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, style: &Tensor) -> Tensor {
        let [outputs, inputs, kernel, _] = self.weight.0.dims;
        let x = x.batched_like(style);
        assert!(
            x.shape()[0] == inputs && x.is_per_channel(style),
            "a modulated convolution of {inputs} channels got {x:?} with the style {style:?}"
        );
        let [rows, _, height, width] = x.0.dims;
        let conv = |x: &Tensor,
                    weight: &Tensor,
                    config,
                    scale,
                    [height, width]: [usize; 2],
                    is_transposed| {
            x.combine(
                Op::Conv { config, scale, is_transposed },
                &[weight],
                [rows, outputs, height, width],
            )
        };
        // Demodulation would cancel any scale. This one keeps the result in fp16's range.
        let share = ((inputs * kernel * kernel) as f64).recip();
        let demodulation = self.demodulates.then(|| {
            let squares = self.weight.map_to(Op::SquaredNorm, [outputs, inputs, 1, 1]);
            let lengths =
                conv(&style.square(), &squares, ConvConfig::zeros(1, 0), share, [1; 2], false);
            lengths.map(Op::Unary(UnaryOp::Function(Function::Rsqrt(EPSILON * share))))
        });
        let x = x.combine(Op::ScaleShift { has_scale: true }, &[style], x.0.dims);
        trace::count_conv();
        let y = match &self.upsampling {
            None => conv(
                &x,
                &self.weight,
                ConvConfig::zeros(1, kernel / 2),
                share.sqrt(),
                [height, width],
                false,
            ),
            Some(taps) => {
                let size = [height, width].map(|side| 2 * side + kernel - 2);
                let wide = conv(
                    &x,
                    &self.swapped_weight(),
                    ConvConfig::zeros(2, 0),
                    share.sqrt(),
                    size,
                    true,
                );
                let padding = taps.len() as isize + 1 - kernel as isize;
                wide.upfirdn2d(taps, 1, 1, [padding - padding.div_euclid(2), padding.div_euclid(2)])
            }
        };
        match demodulation {
            Some(scale) => y.combine(Op::ScaleShift { has_scale: true }, &[&scale], y.0.dims),
            None => y,
        }
    }

    /// The weight as `[inputs, outputs, kernel, kernel]`, as a transposed convolution takes it.
    fn swapped_weight(&self) -> Tensor {
        let [outputs, inputs, kernel, _] = self.weight.0.dims;
        let taps = kernel * kernel;
        let turned = self.weight.reshape_all([1, 1, outputs, inputs * taps]).transpose();
        let turned = turned.reshape_all([1, inputs, taps, outputs]).transpose();
        turned.reshape_all([inputs, outputs, kernel, kernel])
    }
}
