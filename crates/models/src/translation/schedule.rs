//! The learning rate, which changes between epochs.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

/// PyTorch's plateau rule ignores a change of the rate that is smaller than this.
const LEAST_CHANGE: f64 = 1e-8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    Linear,
    Step,
    Cosine,
    Plateau,
}

#[derive(Serialize, Deserialize)]
pub struct Schedule {
    pub policy: Policy,
    pub epochs: usize,
    pub decay_epochs: usize,
    pub step_epochs: usize,
}

impl Schedule {
    /// The learning rate after `finished` epochs.
    pub fn rate(&self, first: f64, finished: u64) -> f64 {
        let done = finished as f64;
        match self.policy {
            Policy::Linear => {
                first
                    * (1.0
                        - (done + 1.0 - self.epochs as f64).max(0.0)
                            / (self.decay_epochs + 1) as f64)
                        .max(0.0)
            }
            Policy::Step => first * 0.1f64.powf((finished / self.step_epochs as u64) as f64),
            Policy::Cosine => first * (1.0 + (PI * done / self.epochs as f64).cos()) / 2.0,
            // The reference watches a constant, so its patience runs out every sixth epoch.
            Policy::Plateau => {
                let rates = std::iter::successors(Some(first), |rate| {
                    (0.8 * rate > LEAST_CHANGE).then_some(0.2 * rate)
                });
                rates.take(1 + finished.saturating_sub(1) as usize / 6).last().unwrap_or(first)
            }
        }
    }
}

#[test]
fn rates_follow_the_reference() {
    for (policy, epoch, expected) in [
        (Policy::Linear, 100, 1.0),
        (Policy::Linear, 101, 100.0 / 101.0),
        (Policy::Linear, 200, 1.0 / 101.0),
        (Policy::Step, 50, 1.0),
        (Policy::Step, 101, 0.01),
        (Policy::Cosine, 51, 0.5),
        (Policy::Cosine, 151, 0.5),
        (Policy::Plateau, 7, 1.0),
        (Policy::Plateau, 8, 0.2),
        (Policy::Plateau, 14, 0.04),
    ] {
        let schedule = Schedule { policy, epochs: 100, decay_epochs: 100, step_epochs: 50 };
        assert!(
            (schedule.rate(1.0, epoch - 1) - expected).abs() < 1e-12,
            "{policy:?} in epoch {epoch}"
        );
    }
}
