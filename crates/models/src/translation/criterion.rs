//! How far a discriminator's scores are from saying "real", or "fake".

use gantrain_device::Result;
use gantrain_engine::{DualTensor, Tape, Variable, nn};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GanMode {
    Vanilla,
    Lsgan,
    Wgangp,
}

impl GanMode {
    pub fn loss(self, tape: &mut Tape, scores: &DualTensor, as_real: bool) -> Result<Variable> {
        let (sign, target) = if as_real { (-1.0, 1.0) } else { (1.0, 0.0) };
        match self {
            Self::Vanilla => nn::term(tape, scores, move |scores| {
                // Softplus, shifted by a constant so that neither exponential overflows.
                let x = scores * sign;
                let shift = x.clone().detach().set_require_grad(false).clamp_min(0.0);
                ((x - shift.clone()).exp() + (-shift.clone()).exp()).log() + shift
            }),
            Self::Lsgan => nn::term(tape, scores, move |scores| (scores - target).square()),
            Self::Wgangp => nn::term(tape, scores, move |scores| scores * sign),
        }
    }
}
