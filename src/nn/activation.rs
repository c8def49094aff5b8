use burn::tensor::{Tensor, activation};

use crate::device::{Curve, Result};
use crate::engine::{Tape, Value, Var};
use crate::random::Key;

pub fn leaky_relu(tape: &mut Tape, x: Value, slope: f64) -> Result<Value> {
    let primal = tape.leaky_relu(x.primal, slope)?;
    let tangent = x.tangent.map(|tangent| tape.gate(tangent, &primal, slope)).transpose()?;
    Ok(Value { primal, tangent })
}

/// Zeroes a `share` of the elements and scales up the rest. `key` belongs to one layer in one logical forward.
pub fn dropout(tape: &mut Tape, x: Value, share: f64, key: Key) -> Result<Value> {
    if share == 0.0 {
        return Ok(x);
    }
    let kept = tape
        .draw(x.dims(), |sample, index| f64::from(key.at(sample).at(index).uniform() >= share))?;
    x.map_linear(|x| {
        let x = tape.gate(x, &kept, 0.0)?;
        tape.scale(x, (1.0 - share).recip())
    })
}

pub fn silu(tape: &mut Tape, x: Value) -> Result<Value> {
    tape.curve(x.outside_penalty(), Curve::Silu).map(Value::from)
}

/// The exact one, for small arrays.
pub fn gelu(tape: &mut Tape, x: Value) -> Result<Value> {
    let dims = x.dims();
    tape.formula([x.outside_penalty()], dims, |[x]| activation::gelu(x)).map(Value::from)
}

pub fn tanh(tape: &mut Tape, x: Value) -> Result<Value> {
    let y = tape.curve(x.primal, Curve::Tanh)?;
    with_tangent(tape, y, x.tangent, |y| 1.0 - y.square())
}

pub fn sigmoid(tape: &mut Tape, x: Value) -> Result<Value> {
    let y = tape.formula([x.primal.clone()], x.dims(), |[x]| activation::sigmoid(x))?;
    with_tangent(tape, y, x.tangent, |y| y.clone() * (1.0 - y))
}

fn with_tangent(
    tape: &mut Tape,
    primal: Var,
    tangent: Option<Var>,
    slope_at_output: fn(Tensor<4>) -> Tensor<4>,
) -> Result<Value> {
    let carry = |tangent| {
        tape.formula([primal.clone(), tangent], primal.dims(), move |[y, tangent]| {
            slope_at_output(y) * tangent
        })
    };
    let tangent = tangent.map(carry).transpose()?;
    Ok(Value { primal, tangent })
}
