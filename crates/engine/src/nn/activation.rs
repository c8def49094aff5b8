use gantrain_device::burn_tensor::{Tensor, activation};
use gantrain_device::{Result, UnaryOp};
use gantrain_host::random::RngKey;

use crate::{DualTensor, Tape, Variable};

pub fn leaky_relu(tape: &mut Tape, x: DualTensor, slope: f64) -> Result<DualTensor> {
    let primal = tape.leaky_relu(x.primal, slope)?;
    let tangent =
        x.tangent.map(|tangent| tape.leaky_relu_backward(tangent, &primal, slope)).transpose()?;
    Ok(DualTensor { primal, tangent })
}

/// Zeroes a `share` of the elements and scales up the rest. `key` belongs to one layer in one logical forward.
pub fn dropout(tape: &mut Tape, x: DualTensor, share: f64, key: RngKey) -> Result<DualTensor> {
    if share == 0.0 {
        return Ok(x);
    }
    let kept = tape
        .draw(x.dims(), |sample, index| f64::from(key.at(sample).at(index).uniform() >= share))?;
    x.map_linear(|x| {
        let x = tape.leaky_relu_backward(x, &kept, 0.0)?;
        tape.scale(x, (1.0 - share).recip())
    })
}

pub fn silu(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    tape.unary(x.outside_penalty(), UnaryOp::Silu).map(DualTensor::from)
}

/// The exact one, for small arrays.
pub fn gelu(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    let dims = x.dims();
    tape.custom_op([x.outside_penalty()], dims, |[x]| activation::gelu(x)).map(DualTensor::from)
}

pub fn tanh(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    let y = tape.unary(x.primal, UnaryOp::Tanh)?;
    with_tangent(tape, y, x.tangent, |y| 1.0 - y.square())
}

pub fn sigmoid(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    let y = tape.custom_op([x.primal.clone()], x.dims(), |[x]| activation::sigmoid(x))?;
    with_tangent(tape, y, x.tangent, |y| y.clone() * (1.0 - y))
}

fn with_tangent(
    tape: &mut Tape,
    primal: Variable,
    tangent: Option<Variable>,
    slope_at_output: fn(Tensor<4>) -> Tensor<4>,
) -> Result<DualTensor> {
    let carry = |tangent| {
        tape.custom_op([primal.clone(), tangent], primal.dims(), move |[y, tangent]| {
            slope_at_output(y) * tangent
        })
    };
    let tangent = tangent.map(carry).transpose()?;
    Ok(DualTensor { primal, tangent })
}
