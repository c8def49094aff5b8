//! The U-Net's norm and its residual block.

use gantrain_graph::nn::{Conv2d, Conv2dConfig, Module, VarBuilder, conv2d, linear, pixel_norm};
use gantrain_graph::{Init, Tensor};
use gantrain_host::random::RngKey;

/// The square of the least length that a pixel is divided by.
const LEAST_SQUARE: f64 = 1e-24;

/// The dropout probability, and the key of one forward.
pub type Dropout = (f64, RngKey);

pub fn same_size(inputs: usize, outputs: usize, kernel: usize) -> Conv2dConfig {
    conv2d(inputs, outputs, kernel).padding(kernel / 2)
}

/// Gives each pixel unit mean square over its channels, and then a learned gain.
pub struct RmsNorm(Tensor);

impl RmsNorm {
    pub fn new(width: usize, vb: VarBuilder) -> Self {
        Self(vb.get(&[1, width, 1, 1], "g", Init::Constant(1.0)))
    }

    fn unit(x: &Tensor) -> Tensor {
        pixel_norm(x, LEAST_SQUARE / x.shape()[0] as f64)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        Self::unit(x) * &self.0
    }
}

pub struct Residual {
    time: Conv2d,
    layers: [(Conv2d, RmsNorm); 2],
    /// The shortcut's convolution, which exists only between different widths.
    shortcut: Option<Conv2d>,
    /// The name that keys the block's dropout.
    name: String,
}

impl Residual {
    pub fn new(
        name: &str,
        [inputs, outputs]: [usize; 2],
        time_width: usize,
        vb: &VarBuilder,
    ) -> Self {
        let vb = vb.pp(name);
        let layer = |vb: VarBuilder, inputs| {
            (
                same_size(inputs, outputs, 3).build(vb.pp("proj")),
                RmsNorm::new(outputs, vb.pp("norm")),
            )
        };
        Self {
            time: linear(time_width, 2 * outputs).build(vb.pp("mlp.1")),
            layers: [layer(vb.pp("block1"), inputs), layer(vb.pp("block2"), outputs)],
            shortcut: (inputs != outputs)
                .then(|| conv2d(inputs, outputs, 1).build(vb.pp("res_conv"))),
            name: name.to_owned(),
        }
    }

    /// `time` has been through its SiLU.
    pub fn forward(&self, input: &Tensor, time: &Tensor, (probability, key): Dropout) -> Tensor {
        let [(first, RmsNorm(gain)), (second, second_norm)] = &self.layers;
        let x = input.apply(first);
        let modulation = time.apply(&self.time);
        let width = x.shape()[0];
        let [scale, shift] = [0, width].map(|start| modulation.narrow(1, start..start + width));
        let x = RmsNorm::unit(&x).scale_shift(&((scale + 1.0) * gain), &shift).silu();
        let x = x.dropout(probability, key.named(&self.name));
        x.apply(second).apply(second_norm).silu() + input.apply(&self.shortcut)
    }
}
