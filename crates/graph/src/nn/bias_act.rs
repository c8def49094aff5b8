//! A layer's bias, noise and activation as one operation.

use crate::ir::{Activation, Op};
use crate::{Tensor, trace};

/// StyleGAN2's `bias_act`: adds a bias, applies a leaky ReLU and a gain, and clamps the result.
#[derive(Clone, Copy)]
#[must_use]
pub struct BiasAct(Activation);

impl BiasAct {
    /// A slope of 1 makes it linear.
    #[track_caller]
    pub fn new(slope: f64, gain: f64) -> Self {
        assert!(
            slope >= 0.0 && gain > 0.0,
            "`BiasAct` needs a positive gain, and no negative slope"
        );
        Self(Activation { slope, gain, limit: f64::INFINITY })
    }

    /// Limits the result to ±`limit`. No gradient flows where it is reached.
    #[track_caller]
    pub fn clamp(self, limit: impl Into<Option<f64>>) -> Self {
        let limit = limit.into().unwrap_or(f64::INFINITY);
        assert!(limit > 0.0, "`BiasAct` cannot clamp to ±{limit}");
        Self(Activation { limit, ..self.0 })
    }

    /// Activates `x + bias`. The bias has one number for each channel.
    #[track_caller]
    pub fn forward(self, x: &Tensor, bias: Option<&Tensor>) -> Tensor {
        self.record(x, bias, None)
    }

    /// Activates `x + strength · noise + bias`. The noise is one map that the channels share, and
    /// gets no gradient. Its strength is a weight of one number.
    #[track_caller]
    pub fn with_noise(
        self,
        x: &Tensor,
        bias: Option<&Tensor>,
        noise: &Tensor,
        strength: &Tensor,
    ) -> Tensor {
        let [_, height, width] = x.shape();
        let noise = noise.batched_like(x);
        assert!(
            noise.0.dims == [x.0.dims[0], 1, height, width]
                && strength.0.is_shared
                && strength.0.elements() == 1,
            "`BiasAct` cannot add {noise:?} times {strength:?} to {x:?}"
        );
        self.record(x, bias, Some([&noise, strength]))
    }

    #[track_caller]
    fn record(self, x: &Tensor, bias: Option<&Tensor>, noise: Option<[&Tensor; 2]>) -> Tensor {
        assert!(
            bias.is_none_or(|bias| x.is_per_channel(bias)),
            "`BiasAct` cannot add {bias:?} to {x:?}"
        );
        // A scale for each feature map, such as a demodulation, is fused into the same kernel.
        let is_scaled =
            matches!((&x.0.op, x.0.inputs.len()), (Op::ScaleShift { has_scale: true }, 2));
        let (x, scale) = match is_scaled && trace::is_current(x) {
            true => (&x.bypass()[0], x.0.inputs.get(1)),
            false => (x, None),
        };
        let op = Op::BiasAct {
            activation: self.0,
            has_noise: noise.is_some(),
            has_scale: scale.is_some(),
        };
        x.combine(
            op,
            &Vec::from_iter(noise.into_iter().flatten().chain(scale).chain(bias)),
            x.0.dims,
        )
    }
}
