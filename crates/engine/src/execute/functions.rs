//! The derivatives of elementwise functions, which tangents need, in burn's operations.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use gantrain_device::UnaryOp;
use gantrain_device::burn_tensor::{Tensor, activation};
use gantrain_graph::ir::Function;

pub fn constant(x: Tensor<4>) -> Tensor<4> {
    x.detach().set_require_grad(false)
}

/// The square root, with a first derivative that is 0 at 0. burn's own gradient calls `pow`, which
/// on an NVIDIA GPU needs the CUDA toolkit at run time.
pub fn sqrt(x: Tensor<4>) -> Tensor<4> {
    let fixed = constant(x.clone());
    let root = fixed.clone().sqrt();
    let is_zero = root.clone().equal_elem(0.0);
    let divisor = (root.clone() * 2.0).mask_fill(is_zero.clone(), 1.0);
    ((x - fixed) / divisor).mask_fill(is_zero, 0.0) + root
}

/// The reciprocal. It replaces burn's `recip`, for the same reason as [`sqrt`].
pub fn reciprocal(x: Tensor<4>) -> Tensor<4> {
    x.ones_like() / x
}

fn sigmoid(x: Tensor<4>) -> Tensor<4> {
    activation::sigmoid(x)
}

fn slope(function: Function, x: Tensor<4>) -> Tensor<4> {
    match function {
        Function::Gelu => {
            let density = (x.clone().square() * -0.5).exp() / TAU.sqrt();
            ((x.clone() * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 + x * density
        }
        Function::Softplus => sigmoid(x),
        Function::Exp => x.exp(),
        Function::Rsqrt(epsilon) => reciprocal(sqrt(x.clone() + epsilon) * (x + epsilon)) * -0.5,
        Function::Log => reciprocal(x),
        Function::Reciprocal => -reciprocal(x.square()),
        Function::Sqrt => {
            let is_zero = x.clone().equal_elem(0.0);
            reciprocal(sqrt(x.mask_fill(is_zero.clone(), 1.0)) * 2.0).mask_fill(is_zero, 0.0)
        }
        Function::Sign => constant(x).zeros_like(),
        Function::Clamp(min, max) => {
            let x = constant(x);
            x.ones_like()
                .mask_fill(x.clone().lower_elem(min), 0.0)
                .mask_fill(x.greater_elem(max), 0.0)
        }
    }
}

/// Whether [`unary_slope`] takes the operation's output, and not its input.
pub fn slope_is_of_output(op: UnaryOp) -> bool {
    matches!(op, UnaryOp::Tanh | UnaryOp::Sigmoid)
}

pub fn unary_slope(op: UnaryOp, at: Tensor<4>) -> Tensor<4> {
    match op {
        UnaryOp::Abs => constant(at).sign(),
        UnaryOp::Function(function) => slope(function, at),
        UnaryOp::Square => at * 2.0,
        UnaryOp::Tanh => 1.0 - at.square(),
        UnaryOp::Sigmoid => at.clone() * (1.0 - at),
        UnaryOp::Silu => {
            let share = sigmoid(at.clone());
            share.clone() * (at * (1.0 - share) + 1.0)
        }
    }
}
