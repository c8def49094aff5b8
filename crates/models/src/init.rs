//! The values of `model.init` that LoFGAN and HiSD share.

use std::f64::consts::SQRT_2;

use gantrain_graph::Init;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InitName {
    Kaiming,
    Gaussian,
    Xavier,
    Orthogonal,
    Default,
}

impl From<InitName> for Init {
    fn from(name: InitName) -> Self {
        match name {
            InitName::Kaiming => Self::Kaiming,
            InitName::Gaussian => Self::Normal(0.0, 0.02),
            InitName::Xavier => Self::Xavier(SQRT_2),
            InitName::Orthogonal => Self::Orthogonal(SQRT_2),
            InitName::Default => Self::Default,
        }
    }
}
