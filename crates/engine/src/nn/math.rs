//! Small pieces of arithmetic.

use std::ops::Range;

use gantrain_device::burn_tensor::Tensor;
use gantrain_device::{Affine, Axis, Dims, Result};

use crate::{DualTensor, Tape};

pub fn add(tape: &mut Tape, a: DualTensor, b: DualTensor) -> Result<DualTensor> {
    a.zip_linear(b, |a, b| tape.add(a, b))
}

/// `share · a + (1 − share) · b`, with a share for each place in the whole batch.
pub fn mix(
    tape: &mut Tape,
    a: DualTensor,
    b: DualTensor,
    share: impl Fn(usize) -> f64,
) -> Result<DualTensor> {
    let difference = a.zip_linear(b.clone(), |a, b| tape.weighted_sum((a, 1.0), (b, -1.0)))?;
    let part = scale_samples(tape, difference, share)?;
    add(tape, part, b)
}

/// Multiplies by a number for each place in the whole batch.
pub fn scale_samples(
    tape: &mut Tape,
    x: DualTensor,
    factor: impl Fn(usize) -> f64,
) -> Result<DualTensor> {
    let [samples, channels, ..] = x.dims();
    let factors = tape.draw([samples, channels, 1, 1], |sample, _| factor(sample))?;
    x.map_linear(|x| tape.affine(x, Affine::scale(factors.clone())))
}

pub fn channels(tape: &mut Tape, x: DualTensor, range: Range<usize>) -> Result<DualTensor> {
    x.map_linear(|x| tape.narrow(x, Axis::Channels, range.clone()))
}

/// The mean of each channel of each sample.
pub fn global_mean(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    x.map_linear(|x| tape.plane_means(x))
}

pub fn concat_channels(
    tape: &mut Tape,
    first: DualTensor,
    second: DualTensor,
) -> Result<DualTensor> {
    first.zip_linear(second, |first, second| tape.cat(Axis::Channels, first, second))
}

pub fn reshape(tape: &mut Tape, x: DualTensor, dims: Dims) -> Result<DualTensor> {
    x.map_linear(|x| Ok(tape.reshape(x, dims)))
}

/// For formulas: the square root and its first derivative. burn's own gradient calls `pow`, which on an NVIDIA
/// card needs the CUDA toolkit at run time.
pub fn sqrt(x: Tensor<4>) -> Tensor<4> {
    let constant = x.clone().detach().set_require_grad(false);
    let root = constant.clone().sqrt();
    (x - constant) / (root.clone() * 2.0) + root
}

/// Likewise, in place of `recip`.
pub fn reciprocal(x: Tensor<4>) -> Tensor<4> {
    x.ones_like() / x
}
