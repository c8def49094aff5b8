//! Arithmetic, activations and reductions.

use std::ops::{Add, Div, Mul, Neg, Sub};

use gantrain_host::random::RngKey;

use crate::Tensor;
use crate::ir::{Axis, Dims, Function, Op, UnaryOp};

impl Tensor {
    /// `max(x, 0)`.
    pub fn relu(&self) -> Self {
        self.leaky_relu(0.0)
    }

    /// `x` where it is positive, and `slope · x` elsewhere. The slope must not be negative.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Self {
        assert!(slope >= 0.0, "the slope of `leaky_relu` is {slope}, and must not be negative");
        self.map(Op::LeakyRelu(slope))
    }

    /// The hyperbolic tangent.
    pub fn tanh(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Tanh))
    }

    /// `1 / (1 + exp(−x))`.
    pub fn sigmoid(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Sigmoid))
    }

    /// `x · sigmoid(x)`.
    pub fn silu(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Silu))
    }

    /// The exact GELU.
    pub fn gelu(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Function(Function::Gelu)))
    }

    /// `ln(1 + exp(x))`.
    pub fn softplus(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Function(Function::Softplus)))
    }

    /// The absolute value.
    pub fn abs(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Abs))
    }

    /// −1, 0 or 1. It has no gradient.
    pub fn sign(&self) -> Self {
        self.detach().map(Op::Unary(UnaryOp::Function(Function::Sign)))
    }

    /// `x²`.
    pub fn square(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Square))
    }

    /// The square root. Its gradient at 0 is taken to be 0, as that of `torch.norm` is.
    pub fn sqrt(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Function(Function::Sqrt)))
    }

    /// `eˣ`.
    pub fn exp(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Function(Function::Exp)))
    }

    /// The natural logarithm.
    pub fn log(&self) -> Self {
        self.map(Op::Unary(UnaryOp::Function(Function::Log)))
    }

    /// Limits each value to a range.
    pub fn clamp(&self, min: f64, max: f64) -> Self {
        self.map(Op::Unary(UnaryOp::Function(Function::Clamp(min, max))))
    }

    /// Zeroes each value with this probability, and scales up the rest. It applies in sampling too.
    /// Give each call its own key.
    #[track_caller]
    pub fn dropout(&self, probability: f64, key: RngKey) -> Self {
        assert!((0.0..1.0).contains(&probability), "`dropout` needs a probability below 1");
        assert!(!self.0.is_shared, "`dropout` applies to a batch, and not to a weight");
        if probability == 0.0 { self.clone() } else { self.map(Op::Dropout { probability, key }) }
    }

    /// `(1 − weight) · self + weight · end`.
    #[track_caller]
    pub fn lerp(&self, end: &Self, weight: f64) -> Self {
        let [start, end] = broadcast(self, end);
        start.combine(Op::WeightedSum(1.0 - weight, weight), &[&end], start.0.dims)
    }

    /// Each sample's mean, as `[1, 1, 1]`.
    pub fn mean(&self) -> Self {
        if self.0.elements() == 1 { self.clone() } else { self.as_one_channel().spatial_mean() }
    }

    /// Each sample's sum, as `[1, 1, 1]`.
    pub fn sum(&self) -> Self {
        self.mean() * self.0.elements() as f64
    }

    /// Each sample's sum of squares, as `[1, 1, 1]`.
    pub fn squared_norm(&self) -> Self {
        self.as_one_channel().map_to(Op::SquaredNorm, [1; 4])
    }

    /// The mean of each channel, as `[channels, 1, 1]`: global average pooling.
    pub fn spatial_mean(&self) -> Self {
        let [rows, channels, ..] = self.0.dims;
        self.map_to(Op::SpatialMean, [rows, channels, 1, 1])
    }

    /// The mean over the whole batch, however that is split. It broadcasts against any batch.
    #[track_caller]
    pub fn batch_mean(&self) -> Self {
        assert!(!self.0.is_shared, "`batch_mean` got {self:?}, which has no batch axis");
        let [_, channels, height, width] = self.0.dims;
        Self::record(Op::BatchMean, vec![self.clone()], [1, channels, height, width], true)
    }

    /// The matrix product of each channel with the same channel of `other`.
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Self {
        let [rows, channels, height, depth] = self.0.dims;
        let [.., width] = other.0.dims;
        let matches = other.0.dims == [rows, channels, depth, width];
        assert!(
            matches && self.0.is_shared == other.0.is_shared,
            "`matmul` cannot multiply {self:?} by {other:?}"
        );
        // The kernel reads a transposed factor in place.
        let transposed = [self, other].map(|factor| matches!(factor.0.op, Op::Transpose));
        let left = if transposed[0] { &self.bypass()[0] } else { self };
        let right = if transposed[1] { &other.bypass()[0] } else { other };
        left.combine(Op::Matmul { transposed }, &[right], [rows, channels, height, width])
    }

    /// The softmax along dimension 2 or 3.
    #[track_caller]
    pub fn softmax(&self, dim: usize) -> Self {
        assert!(matches!(dim, 2 | 3), "`softmax` runs along dimension 2 or 3; reshape first");
        self.map(Op::Softmax(if dim == 2 { Axis::Rows } else { Axis::Columns }))
    }

    /// Gives 1 at the largest value of each row, and 0 elsewhere. It has no gradient.
    #[doc(hidden)]
    pub fn one_hot_argmax(&self) -> Self {
        self.map(Op::OneHotArgmax)
    }

    /// `self · scale + shift` in one pass, where both have one number for each channel.
    #[track_caller]
    pub fn scale_shift(&self, scale: &Self, shift: &Self) -> Self {
        for part in [scale, shift] {
            assert!(self.is_per_channel(part), "`scale_shift` cannot apply {part:?} to {self:?}");
        }
        self.combine(Op::ScaleShift { has_scale: true }, &[scale, shift], self.0.dims)
    }

    fn as_one_channel(&self) -> Self {
        let width = self.0.dims[3];
        self.reshape_all([1, 1, self.0.elements() / width, width])
    }

    /// Whether `other` has one number for each of this tensor's channels.
    pub(crate) fn is_per_channel(&self, other: &Self) -> bool {
        let [rows, channels, ..] = self.0.dims;
        match other.0.is_shared {
            true => other.0.dims == [1, channels, 1, 1],
            false => !self.0.is_shared && other.0.dims == [rows, channels, 1, 1],
        }
    }

    /// Multiplies by `other`, or adds it, without expanding it first, if its shape allows that.
    fn try_scale_shift(&self, other: &Self, has_scale: bool) -> Option<Self> {
        let apply = |x: &Self| x.combine(Op::ScaleShift { has_scale }, &[other], x.0.dims);
        if self.is_per_channel(other) {
            return Some(apply(self));
        }
        let is_scalar = other.0.elements() == 1 && (other.0.is_shared || !self.0.is_shared);
        is_scalar.then(|| apply(&self.as_one_channel()).reshape_all(self.0.dims))
    }

    fn has_shape_of(&self, other: &Self) -> bool {
        (self.0.dims, self.0.is_shared) == (other.0.dims, other.0.is_shared)
    }

    #[track_caller]
    fn binary(&self, other: &Self, op: Op) -> Self {
        if !self.has_shape_of(other) {
            let has_scale = matches!(op, Op::Mul);
            let direct = self.try_scale_shift(other, has_scale);
            if let Some(result) = direct.or_else(|| other.try_scale_shift(self, has_scale)) {
                return result;
            }
        }
        let [a, b] = broadcast(self, other);
        a.combine(op, &[&b], a.0.dims)
    }

    pub(crate) fn broadcast_to(&self, dims: Dims, is_shared: bool) -> Self {
        if (self.0.dims, self.0.is_shared) == (dims, is_shared) {
            return self.clone();
        }
        Self::record(Op::Broadcast, vec![self.clone()], dims, is_shared)
    }
}

#[track_caller]
fn broadcast(a: &Tensor, b: &Tensor) -> [Tensor; 2] {
    let dims: Dims = std::array::from_fn(|dim| a.0.dims[dim].max(b.0.dims[dim]));
    let is_shared = a.0.is_shared && b.0.is_shared;
    for own in [&a.0, &b.0] {
        // The first dimension of a weight cannot stand in for the batch.
        let rows = if own.is_shared && !is_shared { 1 } else { dims[0] };
        let rows_fit = own.dims[0] == rows || (own.is_shared && own.dims[0] == 1);
        let fits = (1..4).all(|dim| [1, dims[dim]].contains(&own.dims[dim]));
        assert!(rows_fit && fits, "{a:?} and {b:?} cannot be broadcast together");
    }
    [a, b].map(|tensor| tensor.broadcast_to(dims, is_shared))
}

/// Implements an operator for tensors and references to them, from its form on references.
macro_rules! operator {
    ($Trait:ident, $method:ident, $tensors:expr, $with_number:expr, $number_with:expr) => {
        operator!(@impl $Trait, $method, Tensor, Tensor, |a, b| $tensors(&a, &b));
        operator!(@impl $Trait, $method, Tensor, &Tensor, |a, b| $tensors(&a, b));
        operator!(@impl $Trait, $method, &Tensor, Tensor, |a, b| $tensors(a, &b));
        operator!(@impl $Trait, $method, &Tensor, &Tensor, |a, b| $tensors(a, b));
        operator!(@impl $Trait, $method, Tensor, f64, |a, b| $with_number(&a, b));
        operator!(@impl $Trait, $method, &Tensor, f64, |a, b| $with_number(a, b));
        operator!(@impl $Trait, $method, f64, Tensor, |a, b| $number_with(&b, a));
        operator!(@impl $Trait, $method, f64, &Tensor, |a, b| $number_with(b, a));
    };
    (@impl $Trait:ident, $method:ident, $Left:ty, $Right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl $Trait<$Right> for $Left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, $b: $Right) -> Tensor {
                let $a = self;
                $body
            }
        }
    };
}

#[track_caller]
fn sum(a: &Tensor, b: &Tensor) -> Tensor {
    a.binary(b, Op::WeightedSum(1.0, 1.0))
}

#[track_caller]
fn difference(a: &Tensor, b: &Tensor) -> Tensor {
    if a.has_shape_of(b) { a.binary(b, Op::WeightedSum(1.0, -1.0)) } else { sum(a, &-b) }
}

#[track_caller]
fn product(a: &Tensor, b: &Tensor) -> Tensor {
    a.binary(b, Op::Mul)
}

#[track_caller]
fn quotient(a: &Tensor, b: &Tensor) -> Tensor {
    product(a, &divided_into(b, 1.0))
}

fn divided_by(x: &Tensor, divisor: f64) -> Tensor {
    scaled(x, divisor.recip())
}

fn divided_into(x: &Tensor, dividend: f64) -> Tensor {
    scaled(&x.map(Op::Unary(UnaryOp::Function(Function::Reciprocal))), dividend)
}

fn scaled(x: &Tensor, factor: f64) -> Tensor {
    if factor == 1.0 { x.clone() } else { x.map(Op::Scale(factor)) }
}

fn shifted(x: &Tensor, offset: f64) -> Tensor {
    x.map(Op::Shift(offset))
}

fn less(x: &Tensor, offset: f64) -> Tensor {
    shifted(x, -offset)
}

fn taken_from(x: &Tensor, offset: f64) -> Tensor {
    shifted(&-x, offset)
}

operator!(Add, add, sum, shifted, shifted);
operator!(Sub, sub, difference, less, taken_from);
operator!(Mul, mul, product, scaled, scaled);
operator!(Div, div, quotient, divided_by, divided_into);

impl Neg for &Tensor {
    type Output = Tensor;

    fn neg(self) -> Tensor {
        scaled(self, -1.0)
    }
}

impl Neg for Tensor {
    type Output = Tensor;

    fn neg(self) -> Tensor {
        -&self
    }
}
