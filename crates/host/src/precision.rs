//! The number formats that a run can compute in.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Activations and the operands of convolutions are bf16. The rest is f32.
    Bf16,
    /// The same with fp16, whose narrow range needs loss scaling.
    Fp16,
    F32,
    F64,
}

/// A 16-bit float format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Half {
    Bf16,
    Fp16,
}

impl Precision {
    pub fn bytes(self, dims: [usize; 4]) -> usize {
        let element = if self == Self::F64 { 8 } else { 4 };
        dims.iter().fold(element, |bytes: usize, &dim| bytes.saturating_mul(dim))
    }

    /// The format of activations, under mixed precision.
    pub fn half(self) -> Option<Half> {
        match self {
            Self::Bf16 => Some(Half::Bf16),
            Self::Fp16 => Some(Half::Fp16),
            Self::F32 | Self::F64 => None,
        }
    }

    /// The most that rounding an activation changes it by, as a share of it.
    pub fn last_digit(self) -> f64 {
        match self.half() {
            Some(Half::Bf16) => 2f64.powi(-8),
            Some(Half::Fp16) => 2f64.powi(-11),
            None => f32::EPSILON.into(),
        }
    }
}

/// The value in [−1, 1] that the networks see for an 8-bit shade.
#[inline]
pub fn pixel_value(shade: u8) -> f64 {
    f64::from(shade) / 127.5 - 1.0
}
