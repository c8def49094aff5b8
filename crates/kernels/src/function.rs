//! Elementwise functions that only meet small tensors, so they share one kernel that works in f64.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

#[derive(Clone, Copy, Debug)]
pub enum Function {
    Gelu,
    Softplus,
    /// Its derivative at 0 is taken as 0.
    Sqrt,
    /// The reciprocal of the root of the input plus this epsilon.
    Rsqrt(f64),
    Exp,
    Log,
    Reciprocal,
    Clamp(f64, f64),
    Sign,
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * (libm::erf(x * FRAC_1_SQRT_2) + 1.0)
}

impl Function {
    pub(crate) fn value(self, x: f64) -> f64 {
        match self {
            Self::Gelu => x * normal_cdf(x),
            Self::Softplus => (-x.abs()).exp().ln_1p() + x.max(0.0),
            Self::Sqrt => x.sqrt(),
            Self::Rsqrt(epsilon) => (x + epsilon).sqrt().recip(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Reciprocal => x.recip(),
            Self::Clamp(min, _) if x < min => min,
            Self::Clamp(_, max) if x > max => max,
            Self::Clamp(..) => x,
            Self::Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
        }
    }

    pub(crate) fn slope(self, x: f64) -> f64 {
        match self {
            Self::Gelu => normal_cdf(x) + x * (-0.5 * x * x).exp() / TAU.sqrt(),
            Self::Softplus => (1.0 + (-x).exp()).recip(),
            Self::Sqrt if x == 0.0 => 0.0,
            Self::Sqrt => 0.5 / x.sqrt(),
            Self::Rsqrt(_) => -0.5 * self.value(x).powi(3),
            Self::Exp => x.exp(),
            Self::Log => x.recip(),
            Self::Reciprocal => -(x * x).recip(),
            Self::Clamp(min, max) => f64::from(!(x < min || x > max)),
            Self::Sign => 0.0,
        }
    }
}
