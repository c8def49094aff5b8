//! From outputs to one loss for each sample.

use gantrain_device::burn_tensor::Tensor;
use gantrain_device::{Result, UnaryOp};

use crate::{DualTensor, Tape, Variable};

/// The mean of each sample's elements.
pub fn sample_means(tape: &mut Tape, x: Variable) -> Result<Variable> {
    let [samples, channels, height, width] = x.dims();
    if channels * height * width == 1 {
        return Ok(x);
    }
    let flat = tape.reshape(x, [samples, 1, channels * height, width]);
    tape.plane_means(flat)
}

/// Each sample's mean of an elementwise `loss` of its scores.
pub fn term<'a>(
    tape: &mut Tape<'a>,
    scores: &DualTensor,
    loss: impl Fn(Tensor<4>) -> Tensor<4> + 'a,
) -> Result<Variable> {
    let losses =
        tape.custom_op([scores.primal.clone()], scores.dims(), move |[scores]| loss(scores))?;
    sample_means(tape, losses)
}

/// `weight` times each sample's mean absolute difference.
pub fn mean_absolute_error(
    tape: &mut Tape,
    a: DualTensor,
    b: DualTensor,
    weight: f64,
) -> Result<Variable> {
    let means = mean_error(tape, a, b, UnaryOp::Abs)?;
    tape.scale(means, weight)
}

/// Each sample's mean of a curve of the differences.
pub fn mean_error(
    tape: &mut Tape,
    a: DualTensor,
    b: DualTensor,
    curve: UnaryOp,
) -> Result<Variable> {
    let difference = tape.weighted_sum((a.primal, 1.0), (b.primal, -1.0))?;
    let errors = tape.unary(difference, curve)?;
    sample_means(tape, errors)
}

/// Each sample's squared length, once `offset` is added to every element.
pub fn squared_norms(tape: &mut Tape, x: Variable, offset: f64) -> Result<Variable> {
    let [samples, channels, height, width] = x.dims();
    let (flat, centre) = (
        tape.reshape(x, [samples, 1, channels * height, width]),
        tape.draw([1; 4], |_, _| -offset)?,
    );
    let means = tape.plane_covariances((flat.clone(), &centre), (flat, &centre))?;
    tape.scale(means, (channels * height * width) as f64)
}

/// Of each row of logits, against a row that is 1 at the true class.
pub fn cross_entropy(tape: &mut Tape, logits: Variable, truth: Variable) -> Result<Variable> {
    let dims = [logits.dims()[0], 1, 1, 1];
    tape.custom_op([logits, truth], dims, |[logits, truth]| {
        let shifted = logits.clone() - logits.detach().set_require_grad(false).max_dim(1);
        shifted.clone().exp().sum_dim(1).log() - (shifted * truth).sum_dim(1)
    })
}
