//! Elementwise expressions over a GPU's buffers.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};
use std::rc::Rc;

use super::buffers::Buffer;
use crate::{Activation, Dims, Function, Half, UnaryOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    Abs,
    Sqrt,
    Exp,
    Log,
    Tanh,
    Erf,
    Round(Half),
    Add,
    Sub,
    Mul,
    Div,
    /// The third operand where the first is greater than the second, and the fourth elsewhere.
    IfGreater,
}

/// Element `i` of the result is element `i / times % len` of the operand.
#[derive(Clone, Copy, PartialEq)]
pub struct Repeat {
    pub times: usize,
    pub len: usize,
}

/// Element `i` of the result is the sum of so many `terms` of a small matrix with rows of length
/// `row`. They lie under one another, from element `i` of a block that starts at column `first`
/// and has so many `columns`.
#[derive(Clone, Copy)]
pub struct Window {
    pub row: usize,
    pub first: usize,
    pub columns: usize,
    pub terms: usize,
}

pub enum Node {
    Constant(f32),
    Load(Rc<Buffer>),
    Window(Window, Rc<Buffer>),
    Repeat(Repeat, Expr),
    /// One feature map for each sample, which its channels share. A sample has `times` elements, and
    /// a map `len`.
    Maps(Repeat, Rc<Buffer>),
    Apply(Op, Vec<Expr>),
}

/// The value of each element of a tensor. Clones share their nodes.
#[derive(Clone)]
pub struct Expr(pub Rc<Node>);

/// What it takes to evaluate an expression. Shared nodes and buffers count once.
#[derive(Default)]
pub struct Cost {
    pub nodes: usize,
    pub buffers: usize,
    pub reads_large: bool,
    pub has_sums: bool,
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self(Rc::new(Node::Constant(value as f32)))
    }
}

impl From<Rc<Buffer>> for Expr {
    fn from(buffer: Rc<Buffer>) -> Self {
        Self(Rc::new(Node::Load(buffer)))
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl<T: Into<Expr>> std::ops::$trait<T> for Expr {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self(Rc::new(Node::Apply(Op::$trait, vec![self, other.into()])))
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

impl Expr {
    pub fn buffer(&self) -> Option<&Rc<Buffer>> {
        match &*self.0 {
            Node::Load(buffer) => Some(buffer),
            _ => None,
        }
    }

    pub fn constant(&self) -> Option<f32> {
        match *self.0 {
            Node::Constant(value) => Some(value),
            _ => None,
        }
    }

    pub fn cost(&self) -> Cost {
        let mut cost = Cost::default();
        self.add_cost(&mut cost, &mut Vec::new());
        cost
    }

    fn add_cost(&self, cost: &mut Cost, seen: &mut Vec<*const Node>) {
        if seen.contains(&Rc::as_ptr(&self.0)) {
            return;
        }
        seen.push(Rc::as_ptr(&self.0));
        cost.nodes += 1;
        match &*self.0 {
            Node::Constant(_) => {}
            Node::Load(buffer) => {
                cost.buffers += 1;
                cost.reads_large |= buffer.is_large();
            }
            Node::Window(window, _) => {
                cost.buffers += 1;
                cost.has_sums |= window.terms > 1;
            }
            // Counted as large, so that it is computed at once: a `Repeat` could not index it.
            Node::Maps(..) => {
                cost.buffers += 1;
                cost.reads_large = true;
            }
            Node::Repeat(_, inner) => inner.add_cost(cost, seen),
            Node::Apply(_, operands) => operands.iter().for_each(|own| own.add_cost(cost, seen)),
        }
    }

    pub fn window(window: Window, buffer: Rc<Buffer>) -> Self {
        assert!(!buffer.is_large());
        Self(Rc::new(Node::Window(window, buffer)))
    }

    pub fn repeated(self, repeat: Repeat) -> Self {
        if self.constant().is_some() { self } else { Self(Rc::new(Node::Repeat(repeat, self))) }
    }

    pub fn maps(maps: Rc<Buffer>, [_, channels, height, width]: Dims) -> Self {
        let len = height * width;
        Self(Rc::new(Node::Maps(Repeat { times: channels * len, len }, maps)))
    }

    pub fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 { self } else { self * factor }
    }

    /// A sum that leaves out a total which is still all zeros.
    pub fn plus(self, term: Self) -> Self {
        if self.constant() == Some(0.0) { term } else { self + term }
    }

    pub fn map(self, op: Op) -> Self {
        Self(Rc::new(Node::Apply(op, vec![self])))
    }

    pub fn square(self) -> Self {
        self.clone() * self
    }

    pub fn if_greater(
        &self,
        than: impl Into<Self>,
        then: impl Into<Self>,
        otherwise: impl Into<Self>,
    ) -> Self {
        let operands = vec![self.clone(), than.into(), then.into(), otherwise.into()];
        Self(Rc::new(Node::Apply(Op::IfGreater, operands)))
    }

    fn reciprocal(self) -> Self {
        Self::from(1.0) / self
    }

    fn complement(self) -> Self {
        Self::from(1.0) - self
    }

    fn sigmoid(self) -> Self {
        ((self * -1.0).map(Op::Exp) + 1.0).reciprocal()
    }

    fn normal_cdf(self) -> Self {
        ((self * FRAC_1_SQRT_2).map(Op::Erf) + 1.0) * 0.5
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        let x = self;
        match op {
            UnaryOp::Abs => x.map(Op::Abs),
            UnaryOp::Sigmoid => x.sigmoid(),
            UnaryOp::Silu => x.clone() * x.sigmoid(),
            UnaryOp::Square => x.square(),
            UnaryOp::Tanh => x.map(Op::Tanh),
            UnaryOp::Function(function) => match function {
                Function::Gelu => x.clone() * x.normal_cdf(),
                Function::Softplus => {
                    let ramp = x.if_greater(0.0, x.clone(), 0.0);
                    ((x.map(Op::Abs) * -1.0).map(Op::Exp) + 1.0).map(Op::Log) + ramp
                }
                Function::Sqrt => x.map(Op::Sqrt),
                Function::Rsqrt(epsilon) => (x + epsilon).map(Op::Sqrt).reciprocal(),
                Function::Exp => x.map(Op::Exp),
                Function::Log => x.map(Op::Log),
                Function::Reciprocal => x.reciprocal(),
                Function::Clamp(min, max) => {
                    x.if_greater(max, max, Self::from(min).if_greater(x.clone(), min, x.clone()))
                }
                Function::Sign => x.slope(UnaryOp::Abs),
            },
        }
    }

    pub fn activate(self, Activation { slope, gain, limit }: Activation) -> Self {
        let y = self.clone() * self.if_greater(0.0, gain, gain * slope);
        if limit.is_finite() {
            y.unary(UnaryOp::Function(Function::Clamp(-limit, limit)))
        } else {
            y
        }
    }

    /// The derivative of [`Self::activate`], in terms of its output.
    pub fn activation_slope(self, Activation { slope, gain, limit }: Activation) -> Self {
        let inside = self.if_greater(0.0, gain, gain * slope);
        if limit.is_finite() {
            Self::from(limit).if_greater(self.map(Op::Abs), inside, 0.0)
        } else {
            inside
        }
    }

    /// The derivative of [`Self::unary`]. A sigmoid's is in terms of its output.
    pub fn slope(self, op: UnaryOp) -> Self {
        let x = self;
        match op {
            UnaryOp::Abs => {
                x.if_greater(0.0, 1.0, Self::from(0.0).if_greater(x.clone(), -1.0, 0.0))
            }
            UnaryOp::Sigmoid => x.clone() * x.complement(),
            UnaryOp::Silu => {
                let share = x.clone().sigmoid();
                share.clone() * (x * share.complement() + 1.0)
            }
            UnaryOp::Square => x * 2.0,
            UnaryOp::Tanh => x.map(Op::Tanh).square().complement(),
            UnaryOp::Function(function) => match function {
                Function::Gelu => {
                    let density = (x.clone().square() * -0.5).map(Op::Exp) / TAU.sqrt();
                    x.clone().normal_cdf() + x * density
                }
                Function::Softplus => x.sigmoid(),
                Function::Sqrt => x.if_greater(0.0, Self::from(0.5) / x.clone().map(Op::Sqrt), 0.0),
                Function::Rsqrt(epsilon) => {
                    let shifted = x + epsilon;
                    Self::from(-0.5) / (shifted.clone().map(Op::Sqrt) * shifted)
                }
                Function::Exp => x.map(Op::Exp),
                Function::Log => x.reciprocal(),
                Function::Reciprocal => Self::from(-1.0) / x.square(),
                Function::Clamp(min, max) => {
                    x.if_greater(max, 0.0, Self::from(min).if_greater(x.clone(), 0.0, 1.0))
                }
                Function::Sign => 0.0.into(),
            },
        }
    }
}
