//! Small pieces of arithmetic.

use std::ops::Range;

use burn::tensor::Tensor;

use crate::device::{Affine, Axis, Dims, Result};
use crate::engine::{Tape, Value};

pub fn add(tape: &mut Tape, a: Value, b: Value) -> Result<Value> {
    a.zip_linear(b, |a, b| tape.add(a, b))
}

/// `share · a + (1 − share) · b`, with a share for each place in the whole batch.
pub fn mix(tape: &mut Tape, a: Value, b: Value, share: impl Fn(usize) -> f64) -> Result<Value> {
    let difference = a.zip_linear(b.clone(), |a, b| tape.blend((a, 1.0), (b, -1.0)))?;
    let part = scale_samples(tape, difference, share)?;
    add(tape, part, b)
}

/// Multiplies by a number for each place in the whole batch.
pub fn scale_samples(tape: &mut Tape, x: Value, factor: impl Fn(usize) -> f64) -> Result<Value> {
    let [samples, channels, ..] = x.dims();
    let factors = tape.draw([samples, channels, 1, 1], |sample, _| factor(sample))?;
    x.map_linear(|x| tape.affine(x, Affine::scale(factors.clone())))
}

pub fn channels(tape: &mut Tape, x: Value, range: Range<usize>) -> Result<Value> {
    x.map_linear(|x| tape.narrow(x, Axis::Channels, range.clone()))
}

/// The mean of each channel of each sample.
pub fn global_mean(tape: &mut Tape, x: Value) -> Result<Value> {
    x.map_linear(|x| tape.plane_means(x))
}

pub fn concat_channels(tape: &mut Tape, first: Value, second: Value) -> Result<Value> {
    first.zip_linear(second, |first, second| tape.join(Axis::Channels, first, second))
}

pub fn reshape(tape: &mut Tape, x: Value, dims: Dims) -> Result<Value> {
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
