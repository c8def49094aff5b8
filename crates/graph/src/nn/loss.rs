//! Losses and penalties. Each gives one value for each sample.

use crate::Tensor;
use crate::ir::Op;

/// The usual adversarial losses, of a discriminator's raw scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GanLoss {
    /// Binary cross entropy, which is non-saturating for the generator.
    Vanilla,
    /// LSGAN, with targets of 1 and 0.
    LeastSquares,
    /// The hinge loss, with a margin of 1. The generator maximizes the score.
    Hinge,
    /// The Wasserstein loss, which is the scores themselves.
    Wasserstein,
}

impl GanLoss {
    /// The discriminator's loss on real images.
    pub fn d_real(self, scores: &Tensor) -> Tensor {
        match self {
            Self::Vanilla => (-scores).softplus(),
            Self::LeastSquares => (scores - 1.0).square(),
            Self::Hinge => (1.0 - scores).relu(),
            Self::Wasserstein => -scores,
        }
        .mean()
    }

    /// The discriminator's loss on fakes.
    pub fn d_fake(self, scores: &Tensor) -> Tensor {
        match self {
            Self::Vanilla => scores.softplus(),
            Self::LeastSquares => scores.square(),
            Self::Hinge => (scores + 1.0).relu(),
            Self::Wasserstein => scores.clone(),
        }
        .mean()
    }

    /// The generator's loss.
    pub fn g(self, scores: &Tensor) -> Tensor {
        if self == Self::Hinge { Self::Wasserstein.d_real(scores) } else { self.d_real(scores) }
    }
}

/// R1: the squared norm of the scores' gradient at the real images. Weigh it by γ/2.
#[track_caller]
pub fn r1_penalty(scores: &Tensor, real: &Tensor) -> Tensor {
    scores.grad(real).named("input_grad").squared_norm()
}

/// WGAN-GP: the squared distance of the norm of the scores' gradient from `target`, usually 1.
#[track_caller]
pub fn gradient_penalty(scores: &Tensor, points: &Tensor, target: f64) -> Tensor {
    (r1_penalty(scores, points).sqrt() - target).square()
}

/// The mean absolute difference.
#[track_caller]
pub fn l1_loss(a: &Tensor, b: &Tensor) -> Tensor {
    (a - b).abs().mean()
}

/// The mean squared difference.
#[track_caller]
pub fn mse_loss(a: &Tensor, b: &Tensor) -> Tensor {
    (a - b).square().mean()
}

/// The cross entropy of a vector of logits against probabilities, such as [`Tensor::one_hot`] gives.
#[track_caller]
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    let [rows, classes, ..] = logits.0.dims;
    let matches = [logits, targets].iter().all(|x| x.0.dims == [rows, classes, 1, 1]);
    assert!(matches, "`cross_entropy` takes two like vectors, and got {logits:?} and {targets:?}");
    logits.combine(Op::CrossEntropy, &[targets], [rows, 1, 1, 1]).mean()
}
