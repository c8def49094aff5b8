//! Computes one operation on one chunk.
//!
//! Inside a gradient penalty a value carries a tangent beside its activation. A value without one
//! does not depend on the penalty's points, so its tangent is zero.

use std::ops::Range;

use gantrain_device::burn_tensor::{Int, Tensor};
use gantrain_device::{Affine, Axis, BiasAct, Dims, Draw, Fir, MatmulArg, Resampling, Result};
use gantrain_graph::ir::{Node, Op, node};

use super::functions::{self, constant};
use super::{Context, norm, sampling, spectral};
use crate::schedule::reach;
use crate::tape::{DualTensor, Tape, Variable};

/// With a `tile`, the inputs are some rows of the picture, and these are the rows that they give.
pub fn apply<'a>(
    tape: &mut Tape<'a>,
    context: &'a Context<'a>,
    own: &Node,
    tile: Option<&Range<usize>>,
    inputs: Vec<DualTensor>,
) -> Result<DualTensor> {
    tape.set_precision_for(own);
    let rows = tile.cloned().unwrap_or(0..own.dims[2]);
    let dims = [tape.rows_of(own).len(), own.dims[1], rows.len(), own.dims[3]];
    let mut inputs = inputs.into_iter();
    let Some(x) = inputs.next() else {
        return Ok(match &own.op {
            Op::Input(source) => tape.input_from(own, rows, source)?,
            Op::Param(param) => {
                tape.watch_use(param);
                tape.param(param)?
            }
            Op::SpectralNorm(norm) => spectral::weight(tape, context, own.id, norm)?,
            _ => panic!("a loop's state is used outside the loop"),
        }
        .into());
    };
    let mut next = || inputs.next().expect("the operation has this input");

    match own.op {
        Op::Conv { config, scale, is_transposed } => {
            let weight = next().primal;
            let scale = scale * spectral::factor(context, node(&own.inputs[1]));
            // The primal comes first, and takes these two, which a tangent does not have.
            tape.next_conv =
                context.reused.borrow().as_ref().and_then(|all| all.for_conv(tape, own));
            let mut bias = inputs.next().map(|bias| bias.primal);
            x.map_linear(|x| match is_transposed {
                true => tape.conv_transposed(x, weight.clone(), bias.take(), config, scale, dims),
                false => tape.conv(x, weight.clone(), bias.take(), config, scale),
            })
        }
        Op::LeakyRelu(slope) => {
            let primal = tape.leaky_relu(x.primal, slope)?;
            let carry = |tangent| tape.leaky_relu_backward(tangent, &primal, slope);
            Ok(DualTensor { tangent: x.tangent.map(carry).transpose()?, primal })
        }
        Op::BiasAct { activation, has_noise, has_scale } => {
            let [noise, strength, scale] =
                [has_noise, has_noise, has_scale].map(|has| has.then(&mut next));
            norm::bias_act(
                tape,
                x,
                BiasAct { scale, noise, strength, bias: inputs.next() },
                activation,
            )
        }
        Op::Unary(op) => {
            let is_of_output = functions::slope_is_of_output(op);
            let input = (x.tangent.is_some() && !is_of_output).then(|| x.primal.clone());
            let primal = tape.unary(x.primal, op)?;
            let at = input.unwrap_or_else(|| primal.clone());
            with_slope(tape, primal, at, x.tangent, move |at| functions::unary_slope(op, at))
        }
        Op::Scale(factor) => x.map_linear(|x| tape.scale(x, factor)),
        Op::Shift(offset) => {
            let offset = tape.full([1; 4], offset)?;
            Ok(DualTensor { primal: tape.affine(x.primal, Affine::shift(offset))?, ..x })
        }
        Op::WeightedSum(first, second) => weighted_sum(tape, (x, first), (next(), second)),
        Op::Mul => bilinear(tape, x, next(), &Tape::mul),
        Op::ScaleShift { has_scale } => {
            let scale = has_scale.then(&mut next);
            norm::scale_shift(tape, x, scale, inputs.next())
        }
        Op::Matmul { transposed: [left, right] } => bilinear(tape, x, next(), &|tape, a, b| {
            let a = MatmulArg { planes: a, transposed: left };
            tape.matmul(a, MatmulArg { planes: b, transposed: right }, 1.0)
        }),
        Op::Dropout { probability, key } => {
            let mask = tape.draw(own, rows, Draw::AtLeast(key, probability))?;
            x.map_linear(|x| {
                let x = tape.leaky_relu_backward(x, &mask, 0.0)?;
                tape.scale(x, (1.0 - probability).recip())
            })
        }
        Op::Cat(axis) => cat(tape, axis, x, next()),
        Op::Narrow(axis, ref range) => x.map_linear(|x| tape.narrow(x, axis, range.clone())),
        Op::Reshape => x.map_linear(|x| Ok(tape.reshape(x, dims))),
        Op::Broadcast => x.map_linear(|x| tape.expand(x, dims)),
        Op::Transpose => x.map_linear(|x| tape.transpose(x)),
        Op::Upsample2x => x.map_linear(|x| tape.upsample(x)),
        Op::AvgPool2x => x.map_linear(|x| tape.average_pool(x)),
        Op::Resample(whole) => {
            x.map_linear(|x| tape.resample(x, Resampling { size: [dims[2], dims[3]], ..whole }))
        }
        Op::Filter(ref whole) => {
            let first = tile.map_or(0, |rows| reach(own, rows.clone()).reads.start);
            let shift = (first * whole.up) as isize - (rows.start * whole.down) as isize;
            let padding = [whole.padding[0] + shift, whole.padding[1]];
            let fir = Fir { padding, size: [dims[2], dims[3]], ..**whole };
            x.map_linear(|x| tape.filter(x, &fir))
        }
        Op::Warp => {
            let matrices = next().primal;
            x.map_linear(|x| tape.warp(x, &matrices))
        }
        Op::Softmax(axis) => {
            let primal = tape.softmax(x.primal, axis)?;
            let carry = |tangent| {
                tape.custom_op([primal.clone(), tangent], dims, move |[y, tangent]| {
                    y.clone() * (tangent.clone() - (y * tangent).sum_dim(axis as usize))
                })
            };
            Ok(DualTensor { tangent: x.tangent.map(carry).transpose()?, primal })
        }
        Op::OneHotArgmax => one_hot_argmax(tape, x.detached().primal, dims),
        Op::SpatialMean => x.map_linear(|x| tape.spatial_means(x)),
        Op::SpatialVariance => norm::variance(tape, x, &next()),
        Op::Normalize { epsilon } => {
            let statistics = [next(), next()];
            let learned = inputs.next().zip(inputs.next()).map(|(a, b)| [a.primal, b.primal]);
            norm::normalize(tape, x, statistics, learned, epsilon)
        }
        Op::AdaIn => {
            let parts = [next(), next(), next(), next()].map(DualTensor::outside_penalty);
            norm::adain(tape, x.outside_penalty(), parts, own.dims[2] * own.dims[3])
                .map(DualTensor::from)
        }
        Op::PixelNorm { epsilon } => norm::pixel_norm(tape, x, epsilon),
        Op::SquaredNorm => {
            let x = x.outside_penalty();
            let count = x.dims()[2] * x.dims()[3];
            let zero = tape.full([1; 4], 0.0)?;
            let means = tape.spatial_covariances((x.clone(), &zero), (x, &zero))?;
            tape.scale(means, count as f64).map(DualTensor::from)
        }
        Op::CrossEntropy => {
            let inputs = [x, next()].map(DualTensor::outside_penalty);
            let losses = tape.custom_op(inputs, dims, |[logits, targets]| {
                let shifted = logits.clone() - constant(logits).max_dim(1);
                shifted.clone().exp().sum_dim(1).log() - (shifted * targets).sum_dim(1)
            });
            losses.map(DualTensor::from)
        }
        Op::Detach => Ok(x.detached()),
        Op::Iterate { count, ref body } => sampling::iterate(tape, context, own, x, count, body),
        Op::Grad => panic!("`grad` may only lead to a loss, and not to another `grad` or an image"),
        Op::ImagePool(_) => panic!("an image pool is for training only"),
        Op::Input(_)
        | Op::Param(_)
        | Op::Placeholder
        | Op::SpectralNorm(_)
        | Op::BatchMean
        | Op::MinibatchStddev { .. }
        | Op::RunningMean { .. } => unreachable!("this is no operation on a chunk's inputs"),
    }
}

pub fn weighted_sum(
    tape: &mut Tape,
    (x, first): (DualTensor, f64),
    (y, second): (DualTensor, f64),
) -> Result<DualTensor> {
    let primal = tape.weighted_sum((x.primal, first), (y.primal, second))?;
    let tangent = match (x.tangent, y.tangent) {
        (Some(a), Some(b)) => Some(tape.weighted_sum((a, first), (b, second))?),
        (Some(a), None) => Some(tape.scale(a, first)?),
        (None, b) => b.map(|b| tape.scale(b, second)).transpose()?,
    };
    Ok(DualTensor { primal, tangent })
}

/// The tangent of an elementwise function is the input's, times the derivative.
fn with_slope<'a>(
    tape: &mut Tape<'a>,
    primal: Variable,
    at: Variable,
    tangent: Option<Variable>,
    slope: impl Fn(Tensor<4>) -> Tensor<4> + 'a,
) -> Result<DualTensor> {
    let dims = primal.dims();
    let carry =
        |tangent| tape.custom_op([at, tangent], dims, move |[at, tangent]| slope(at) * tangent);
    Ok(DualTensor { primal, tangent: tangent.map(carry).transpose()? })
}

type Product<'p, 'a> = &'p dyn Fn(&mut Tape<'a>, Variable, Variable) -> Result<Variable>;

/// The product rule.
pub fn bilinear<'a>(
    tape: &mut Tape<'a>,
    a: DualTensor,
    b: DualTensor,
    product: Product<'_, 'a>,
) -> Result<DualTensor> {
    let first = a.tangent.map(|moved| product(tape, moved, b.primal.clone())).transpose()?;
    let second = b.tangent.map(|moved| product(tape, a.primal.clone(), moved)).transpose()?;
    let tangent = tape.add_present(first, second)?;
    Ok(DualTensor { primal: product(tape, a.primal, b.primal)?, tangent })
}

fn cat(tape: &mut Tape, axis: Axis, a: DualTensor, b: DualTensor) -> Result<DualTensor> {
    let dims = [a.dims(), b.dims()];
    let primal = tape.cat(axis, a.primal, b.primal)?;
    if a.tangent.is_none() && b.tangent.is_none() {
        return Ok(primal.into());
    }
    let first = a.tangent.map_or_else(|| tape.full(dims[0], 0.0), Ok)?;
    let second = b.tangent.map_or_else(|| tape.full(dims[1], 0.0), Ok)?;
    Ok(DualTensor { primal, tangent: Some(tape.cat(axis, first, second)?) })
}

fn one_hot_argmax(tape: &mut Tape, x: Variable, dims: Dims) -> Result<DualTensor> {
    let marks = tape.custom_op([x], dims, move |[x]| {
        let best = x.clone().argmax(3);
        let places = Tensor::<1, Int>::arange(0..dims[3] as i64, &best.device());
        let places = places.cast(best.dtype()).reshape([1, 1, 1, dims[3]]);
        x.zeros_like().mask_fill(places.expand(dims).equal(best.expand(dims)), 1.0)
    });
    marks.map(DualTensor::from)
}
