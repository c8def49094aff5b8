//! The tensor type: making one, applying modules, and gradients.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use gantrain_host::random::RngKey;

use crate::ir::{self, Dims, Input, Lookup, Node, Op};
use crate::nn::Module;
use crate::trace;

/// A batch of `[channels, height, width]` values. A vector is `[length, 1, 1]`.
///
/// A tensor only records how it is computed, so it is cheap to make and to clone, and has no values
/// to read. Its shape leaves out the batch, which gantrain splits as memory requires. Dimensions
/// are numbered as in PyTorch: 1 is the channels, 2 the rows and 3 the columns.
///
/// Operations panic at once on shapes that do not match.
#[derive(Clone)]
pub struct Tensor(pub(crate) Rc<Node>);

impl Tensor {
    /// Holds `element(sample, index)`, where `index` runs over channels, rows and columns. It may be
    /// called any number of times, and must always give the same value.
    pub fn from_fn(shape: [usize; 3], element: impl Fn(usize, usize) -> f64 + 'static) -> Self {
        ir::input(shape, Input::Elements(Box::new(element)))
    }

    /// Standard normal values. The same key gives the same values.
    pub fn randn(shape: [usize; 3], key: RngKey) -> Self {
        ir::input(shape, Input::Normal(key))
    }

    /// Uniform values in [0, 1).
    pub fn rand(shape: [usize; 3], key: RngKey) -> Self {
        Self::from_fn(shape, move |sample, index| key.at(sample).at(index).uniform())
    }

    /// A vector for each sample that is 1 at its label.
    #[track_caller]
    pub fn one_hot(labels: Vec<usize>, classes: usize) -> Self {
        if let Some(label) = labels.iter().find(|&&label| label >= classes) {
            panic!("`one_hot` got the label {label}, and there are {classes} classes");
        }
        let label = move |sample: usize| match labels.get(sample) {
            Some(&label) => label,
            None => panic!("`one_hot` got {} labels, and the batch is larger", labels.len()),
        };
        Self::lookup("label", [classes; 2], label, |label, class| f64::from(label == class))
    }

    /// A vector for each sample, which is its `row` of a table of so many rows and columns.
    #[doc(hidden)]
    pub fn lookup(
        name: &'static str,
        [rows, columns]: [usize; 2],
        row: impl Fn(usize) -> usize + 'static,
        element: impl Fn(usize, usize) -> f64 + 'static,
    ) -> Self {
        let lookup = Lookup { name, rows, row: Box::new(row), element: Box::new(element) };
        ir::input([columns, 1, 1], Input::Lookup(lookup.into()))
    }

    /// The channels, height and width.
    pub fn shape(&self) -> [usize; 3] {
        let [_, shape @ ..] = self.0.dims;
        shape
    }

    /// Calls a module. Prefer this to [`Module::forward`]: it shows gantrain where networks and their
    /// blocks begin and end, which are the places for activation checkpointing and mixed precision.
    pub fn apply(&self, module: &dyn Module) -> Self {
        trace::in_module(&|| module.forward(self))
    }

    /// The same values, through which no gradient flows.
    pub fn detach(&self) -> Self {
        self.map(Op::Detach)
    }

    /// The gradient of the sum of this tensor with respect to `x`, as
    /// `torch.autograd.grad(self.sum(), x, create_graph=True)` gives it.
    ///
    /// A loss that is made of it is a gradient penalty. If `x` comes from weights, it trains those too.
    #[track_caller]
    pub fn grad(&self, x: &Self) -> Self {
        assert!(!x.0.is_shared, "`grad` is taken with respect to a batch, and not to a weight");
        assert!(!self.0.is_shared, "`grad` is taken of a value for each sample");
        assert!(
            !x.0.is_bypassed.get(),
            "`grad`: `x` is fused with what uses it. Detach it first, and run the network on that"
        );
        let path = ir::gradient_path(self, x);
        assert!(!path.is_empty(), "`grad`: this tensor is not computed from `x`");
        let unsupported = path.iter().find_map(|tensor| match tensor.0.op {
            Op::AdaIn => Some("adain"),
            Op::SquaredNorm => Some("squared_norm"),
            Op::CrossEntropy => Some("cross_entropy"),
            Op::Grad => Some("grad"),
            Op::Iterate { .. } => Some("iterate"),
            _ => None,
        });
        if let Some(name) = unsupported {
            panic!("`{name}` has no second derivative, which `grad` needs");
        }
        Self::record(Op::Grad, vec![self.clone(), x.clone()], x.0.dims, false)
    }

    /// Applies `body` to this tensor `count` times, as a diffusion sampler does. The loop is not
    /// unrolled, so it may be long. It is for sampling only.
    #[track_caller]
    pub fn iterate(&self, count: usize, body: impl Fn(usize, &Self) -> Self + 'static) -> Self {
        assert!(!trace::is_training(), "`iterate` has no gradient; write a `for` loop in a step");
        self.map(Op::Iterate { count, body: Box::new(body) })
    }

    /// Gives the tensor a name. If a later update of the step uses it, checkpoints store it under that.
    pub fn named(self, name: &'static str) -> Self {
        self.0.name.set(Some(name));
        trace::note(|step| step.named.push(self.clone()));
        self
    }

    pub(crate) fn record(op: Op, inputs: Vec<Self>, dims: Dims, is_shared: bool) -> Self {
        let is_leaf = match op {
            Op::Input(_) => true,
            _ => is_shared && inputs.iter().all(|input| input.0.is_shared && input.0.is_leaf),
        };
        let is_heavy = op.couples_samples()
            || matches!(op, Op::Conv { .. } | Op::Matmul { .. } | Op::Iterate { .. });
        Self(Rc::new(Node {
            id: trace::next_id(),
            is_costly: is_heavy || inputs.iter().any(|input| input.0.is_costly),
            op,
            inputs,
            dims,
            is_shared,
            is_leaf,
            scope: trace::scope(),
            name: Cell::new(None),
            is_bypassed: Cell::new(false),
        }))
    }

    /// The inputs, for a fused operation to read in place of this tensor.
    pub(crate) fn bypass(&self) -> &[Self] {
        self.0.is_bypassed.set(true);
        &self.0.inputs
    }

    /// An operation on this tensor alone that keeps its shape.
    pub(crate) fn map(&self, op: Op) -> Self {
        self.map_to(op, self.0.dims)
    }

    pub(crate) fn map_to(&self, op: Op, dims: Dims) -> Self {
        self.combine(op, &[], dims)
    }

    /// The result has a batch axis if this tensor has.
    pub(crate) fn combine(&self, op: Op, others: &[&Self], dims: Dims) -> Self {
        let inputs = [self].into_iter().chain(others.iter().copied()).cloned().collect();
        Self::record(op, inputs, dims, self.0.is_shared)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [rows, channels, height, width] = self.0.dims;
        match (self.0.is_shared, rows) {
            (true, _) => write!(f, "[{rows}, {channels}, {height}, {width}]"),
            (false, 1) => write!(f, "[batch, {channels}, {height}, {width}]"),
            (false, _) => write!(f, "[batch × {rows}, {channels}, {height}, {width}]"),
        }
    }
}
