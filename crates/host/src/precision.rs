//! The number formats that a run can compute in.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Activations and the operands of convolutions are bf16. The rest is f32.
    Bf16,
    F32,
    F64,
}

impl Precision {
    pub fn bytes(self, dims: [usize; 4]) -> usize {
        let element = match self {
            Self::Bf16 | Self::F32 => 4,
            Self::F64 => 8,
        };
        dims.iter().fold(element, |bytes: usize, &dim| bytes.saturating_mul(dim))
    }
}
