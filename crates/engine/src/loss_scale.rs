//! Dynamic loss scaling for fp16, with the rule and the defaults of PyTorch's `GradScaler`.

use serde::{Deserialize, Serialize};

const FIRST_EXPONENT: u8 = 16;
const LARGEST_EXPONENT: u8 = 24;
/// The scale doubles after so many updates in a row without an overflow.
const GROWTH_INTERVAL: u32 = 2000;

/// One optimizer's scale. It is a power of two, so that scaling and unscaling round nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LossScale {
    pub exponent: u8,
    /// The updates since the scale last changed.
    pub clean_updates: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { exponent: FIRST_EXPONENT, clean_updates: 0 }
    }
}

impl LossScale {
    pub fn factor(self) -> f64 {
        2f64.powi(self.exponent.into())
    }

    /// `None` at a scale of 1, where an overflow is no longer the scale's doing.
    pub fn after_overflow(self) -> Option<Self> {
        Some(Self { exponent: self.exponent.checked_sub(1)?, clean_updates: 0 })
    }

    pub fn after_clean_update(self) -> Self {
        match self.clean_updates.saturating_add(1) {
            clean_updates @ ..GROWTH_INTERVAL => Self { clean_updates, ..self },
            _ => Self { exponent: self.exponent.min(LARGEST_EXPONENT - 1) + 1, clean_updates: 0 },
        }
    }
}

#[test]
fn the_scale_halves_at_an_overflow_and_doubles_after_2000_clean_updates() {
    let after =
        |scale, updates| (0..updates).fold(scale, |own, _| LossScale::after_clean_update(own));
    let halved = after(LossScale::default(), 1999).after_overflow().unwrap();
    assert_eq!([0, 1999, 2000].map(|n| after(halved, n).factor()), [32768.0, 32768.0, 65536.0]);
    assert_eq!(after(halved, 100_000).factor(), 16_777_216.0);
    assert_eq!(std::iter::successors(Some(halved), |own| own.after_overflow()).count(), 16);
}
