//! Describes a weight or buffer. Its value lives in the engine's state.

use std::rc::Rc;

use crate::ir::Dims;

#[derive(Clone, Debug)]
pub struct Param {
    pub name: Rc<str>,
    /// The shape in checkpoints, which follows PyTorch's layouts.
    pub shape: Vec<usize>,
    /// The dimensions that operations see.
    pub dims: Dims,
    /// The initializer, with any fan-in or fan-out already worked in.
    pub init: Init,
    /// A buffer has no gradient and no optimizer.
    pub is_buffer: bool,
}

/// How a weight starts, as in `torch.nn.init`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Normal, with this mean and standard deviation.
    Normal(f64, f64),
    /// Uniform within plus and minus this bound.
    Uniform(f64),
    /// `xavier_normal_` with this gain.
    Xavier(f64),
    /// `kaiming_normal_` for a ReLU.
    Kaiming,
    /// `orthogonal_` with this gain. A vector gets a random direction.
    Orthogonal(f64),
    /// Uniform within ±1/√fan_in, as PyTorch's layers start unless told otherwise.
    Default,
}

impl Init {
    /// The fans are read off the stored layout, also for a transposed convolution.
    pub(crate) fn for_weight(self, [rows, columns, height, width]: Dims) -> Self {
        let [fan_in, fan_out] = [columns, rows].map(|channels| (channels * height * width) as f64);
        match self {
            Self::Xavier(gain) => Self::Normal(0.0, gain * (2.0 / (fan_in + fan_out)).sqrt()),
            Self::Kaiming => Self::Normal(0.0, (2.0 / fan_in).sqrt()),
            Self::Default => Self::Uniform(fan_in.sqrt().recip()),
            _ => self,
        }
    }
}
