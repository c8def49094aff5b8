//! PyTorch's ways to draw a layer's first weights.

use std::f64::consts::SQRT_2;

use gantrain_device::Dims;
use serde::{Deserialize, Serialize};

use crate::Init;

#[derive(Clone, Copy, Debug)]
pub enum Initializer {
    Normal {
        std: f64,
    },
    Xavier {
        gain: f64,
    },
    Kaiming,
    Orthogonal {
        gain: f64,
    },
    /// Uniform within ±1/√fan_in.
    Default,
}

impl Initializer {
    /// The fans are read off the stored layout, also for a transposed convolution.
    pub fn for_weight(self, [rows, columns, height, width]: Dims) -> Init {
        let [fan_in, fan_out] = [columns, rows].map(|channels| (channels * height * width) as f64);
        let normal = |std| Init::Normal { mean: 0.0, std };
        match self {
            Self::Normal { std } => normal(std),
            Self::Xavier { gain } => normal(gain * (2.0 / (fan_in + fan_out)).sqrt()),
            Self::Kaiming => normal((2.0 / fan_in).sqrt()),
            Self::Orthogonal { gain } => Init::Orthogonal { gain },
            Self::Default => Init::Uniform { bound: fan_in.sqrt().recip() },
        }
    }
}

/// The choices of LoFGAN's and HiSD's configs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InitName {
    Kaiming,
    Gaussian,
    Xavier,
    Orthogonal,
    Default,
}

impl From<InitName> for Initializer {
    fn from(name: InitName) -> Self {
        match name {
            InitName::Kaiming => Self::Kaiming,
            InitName::Gaussian => Self::Normal { std: 0.02 },
            InitName::Xavier => Self::Xavier { gain: SQRT_2 },
            InitName::Orthogonal => Self::Orthogonal { gain: SQRT_2 },
            InitName::Default => Self::Default,
        }
    }
}
