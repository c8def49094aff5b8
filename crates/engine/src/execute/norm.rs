//! The parts of normalization and modulation layers, with their tangents.

use gantrain_device::{Activation, Affine, BiasAct, Function, Result, UnaryOp};
use gantrain_graph::ir::{ADAIN_EPSILON, ADAIN_LEAST_VARIANCE};

use super::functions::sqrt;
use crate::tape::{DualTensor, Tape, Variable};

pub fn variance(tape: &mut Tape, x: DualTensor, mean: &DualTensor) -> Result<DualTensor> {
    let centered = || (x.primal.clone(), &mean.primal);
    let primal = tape.spatial_covariances(centered(), centered())?;
    let carry = |tangent| {
        let covariances = tape.spatial_covariances(centered(), tangent)?;
        tape.scale(covariances, 2.0)
    };
    let tangent = x.tangent.clone().zip(mean.tangent.as_ref()).map(carry).transpose()?;
    Ok(DualTensor { primal, tangent })
}

/// With s = γ/√(variance + ε), y = (x − mean)·s + β, and so ẏ = (ẋ − meaṅ)·s + (x − mean)·ṡ.
pub fn normalize(
    tape: &mut Tape,
    x: DualTensor,
    [mean, variance]: [DualTensor; 2],
    learned: Option<[Variable; 2]>,
    epsilon: f64,
) -> Result<DualTensor> {
    let dims = variance.dims();
    let centered = |center: &Variable, scale: &Variable| Affine {
        center: Some(center.clone()),
        ..Affine::scale(scale.clone())
    };
    let mut scale =
        tape.unary(variance.primal.clone(), UnaryOp::Function(Function::Rsqrt(epsilon)))?;
    let mut shift = None;
    if let Some([weight, bias]) = learned {
        scale = tape.affine(scale, Affine::scale(weight))?;
        shift = Some(bias);
    }

    let mut tangent = None;
    if let (Some(moved), Some(mean_moved), Some(variance_moved)) =
        (x.tangent, &mean.tangent, variance.tangent)
    {
        let scale_moved = tape.custom_op(
            [scale.clone(), variance.primal, variance_moved],
            dims,
            move |[scale, variance, moved]| scale * moved * -0.5 / (variance + epsilon),
        )?;
        let direct = tape.affine(moved, centered(mean_moved, &scale))?;
        let through_scale = tape.affine(x.primal.clone(), centered(&mean.primal, &scale_moved))?;
        tangent = Some(tape.add(direct, through_scale)?);
    }
    let primal = tape.affine(x.primal, Affine { shift, ..centered(&mean.primal, &scale) })?;
    Ok(DualTensor { primal, tangent })
}

pub fn adain(
    tape: &mut Tape,
    x: Variable,
    [mean, variance, scale, shift]: [Variable; 4],
    pixels: usize,
) -> Result<Variable> {
    let count = pixels as f64;
    let unbiased = count / (count - 1.0).max(1.0);
    let shifted = |tape: &mut Tape, x, offset| {
        let offset = tape.full([1; 4], offset)?;
        tape.affine(x, Affine::shift(offset))
    };
    let variance = tape.scale(variance, unbiased)?;
    let variance = shifted(tape, variance, ADAIN_LEAST_VARIANCE)?;
    let deviation = tape.unary(variance, UnaryOp::Function(Function::Sqrt))?;
    let divisor = shifted(tape, deviation, ADAIN_EPSILON)?;
    let inverse = tape.unary(divisor, UnaryOp::Function(Function::Reciprocal))?;
    let scale = tape.affine(inverse, Affine::scale(scale))?;
    tape.affine(x, Affine { center: Some(mean), scale: Some(scale), shift: Some(shift) })
}

/// With r = √(mean(x²) + ε), y = x/r, and so ẏ = (ẋ − x·mean(x·ẋ)/r²)/r.
pub fn pixel_norm(tape: &mut Tape, x: DualTensor, epsilon: f64) -> Result<DualTensor> {
    let dims = x.dims();
    let carry = |tangent| {
        tape.custom_op([x.primal.clone(), tangent], dims, move |[x, tangent]| {
            let squared = x.clone().square().mean_dim(1) + epsilon;
            let along = (x.clone() * tangent.clone()).mean_dim(1) / squared.clone();
            (tangent - x * along) / sqrt(squared)
        })
    };
    let tangent = x.tangent.map(carry).transpose()?;
    Ok(DualTensor { primal: tape.pixel_norm(x.primal, epsilon)?, tangent })
}

pub fn scale_shift(
    tape: &mut Tape,
    mut x: DualTensor,
    mut scale: Option<DualTensor>,
    mut shift: Option<DualTensor>,
) -> Result<DualTensor> {
    let tangent = take_tangent(tape, &mut x, &mut scale, &mut shift)?;
    let [scale, shift] = [scale, shift].map(|part| Some(part?.primal));
    Ok(DualTensor {
        primal: tape.affine(x.primal, Affine { center: None, scale, shift })?,
        tangent,
    })
}

pub fn bias_act(
    tape: &mut Tape,
    mut x: DualTensor,
    mut parts: BiasAct<DualTensor>,
    activation: Activation,
) -> Result<DualTensor> {
    let tangent = take_tangent(tape, &mut x, &mut parts.scale, &mut parts.bias)?;
    let primal = tape.bias_act(x.primal, parts.map(|part| part.primal.clone()), activation)?;
    let carry = |tangent| tape.activation_slope(tangent, &primal, activation);
    Ok(DualTensor { tangent: tangent.map(carry).transpose()?, primal })
}

/// y = x·s + b, and so ẏ = ẋ·s + x·ṡ + ḃ.
fn take_tangent(
    tape: &mut Tape,
    x: &mut DualTensor,
    scale: &mut Option<DualTensor>,
    shift: &mut Option<DualTensor>,
) -> Result<Option<Variable>> {
    let direct = match (x.tangent.take(), &scale) {
        (Some(moved), Some(scale)) => {
            Some(tape.affine(moved, Affine::scale(scale.primal.clone()))?)
        }
        (moved, _) => moved,
    };
    let [scale_moved, shift_moved] = [scale, shift].map(|part| part.as_mut()?.tangent.take());
    let through_scale =
        scale_moved.map(|moved| tape.affine(x.primal.clone(), Affine::scale(moved))).transpose()?;
    let tangent = tape.add_present(direct, through_scale)?;
    let Some(moved) = shift_moved else { return Ok(tangent) };
    let so_far = tangent.map_or_else(|| tape.full(x.primal.dims(), 0.0), Ok)?;
    tape.affine(so_far, Affine::shift(moved)).map(Some)
}
