//! What a [`Tensor`] records. The engine reads this; recipes never do.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashSet;
use gantrain_host::random::RngKey;
use gantrain_host::{DeviceError, HostMemory, PixelValues};
pub use gantrain_kernels::{
    Activation, Axis, ConvConfig, Dims, Fir, Function, Resampling, UnaryOp,
};

use crate::{Param, Tensor};

/// Gives an element from a sample's place in the whole batch and an index within that sample.
pub type ElementFn = Box<dyn Fn(usize, usize) -> f64>;

/// Images, which may be on disk. A GPU is sent 8-bit ones as they are.
pub trait Pixels {
    /// A sample's values at these indices, in CHW order.
    fn read(
        &self,
        sample: usize,
        range: Range<usize>,
        host: &dyn HostMemory,
    ) -> Result<PixelValues<'_>, DeviceError>;
}

pub enum Input {
    Elements(ElementFn),
    /// Standard normal values.
    Normal(RngKey),
    Pixels(Box<dyn Pixels>),
    Lookup(Box<Lookup>),
}

/// Each sample gets one row of a table. An exported model takes the rows' numbers under `name`.
pub struct Lookup {
    pub name: &'static str,
    pub rows: usize,
    /// Takes a sample's place in the whole batch.
    pub row: Box<dyn Fn(usize) -> usize>,
    /// Takes a row, and an index within it.
    pub element: ElementFn,
}

/// What [`Op::AdaIn`] adds to the deviation.
pub const ADAIN_EPSILON: f64 = 1e-5;
/// Keeps the gradient of a flat channel finite.
pub const ADAIN_LEAST_VARIANCE: f64 = 1e-24;

/// Gives the next state from the iteration's number and the state before it.
pub type LoopBody = Box<dyn Fn(usize, &Tensor) -> Tensor>;

/// A typed operation. Its inputs are named in brackets where their order is not obvious.
pub enum Op {
    Input(Input),
    Param(Param),
    /// The state that an [`Op::Iterate`] hands to its body.
    Placeholder,
    /// A weight divided by its largest singular value. Only a convolution may take it.
    SpectralNorm(Box<SpectralNorm>),
    /// Computes `scale · (x ∗ weight) + bias` from `[x, weight, bias?]`.
    Conv {
        config: ConvConfig,
        scale: f64,
        is_transposed: bool,
    },
    LeakyRelu(f64),
    /// Activates `x · scale + noise · strength + bias`, from `[x, noise?, strength?, scale?, bias?]`.
    BiasAct {
        activation: Activation,
        has_noise: bool,
        has_scale: bool,
    },
    Unary(UnaryOp),
    Scale(f64),
    Shift(f64),
    WeightedSum(f64, f64),
    Mul,
    /// Takes `[x, scale?, shift?]`. The scale and shift have one number for each channel.
    ScaleShift {
        has_scale: bool,
    },
    Dropout {
        probability: f64,
        key: RngKey,
    },
    Cat(Axis),
    Narrow(Axis, Range<usize>),
    Reshape,
    Broadcast,
    /// Swaps rows and columns.
    Transpose,
    Upsample2x,
    AvgPool2x,
    Resample(Resampling),
    Filter(Box<Fir>),
    /// Takes `[x, matrices]`, and samples `x` through them at twice its rate.
    Warp,
    Matmul {
        transposed: [bool; 2],
    },
    Softmax(Axis),
    /// Gives 1 at the largest element of each row, and 0 elsewhere.
    OneHotArgmax,
    SpatialMean,
    /// Takes `[x, mean]`. The mean gets no gradient, since its true one is zero.
    SpatialVariance,
    /// Takes `[x, mean, variance, weight?, bias?]`.
    Normalize {
        epsilon: f64,
    },
    /// Takes `[x, mean, variance, scale, shift]`.
    AdaIn,
    PixelNorm {
        epsilon: f64,
    },
    /// Each feature map's sum of squares.
    SquaredNorm,
    /// Takes `[logits, targets]`.
    CrossEntropy,
    BatchMean,
    MinibatchStddev {
        group_size: Option<usize>,
        per_pixel: bool,
    },
    Detach,
    /// Takes `[outputs, x]`, and gives the gradient of the outputs' sum with respect to `x`.
    Grad,
    /// When the update commits, `buffer` keeps a share `decay` of itself and takes the rest from the
    /// input. A variance over so many values of each sample gets Bessel's correction first.
    RunningMean {
        buffer: Box<Param>,
        decay: f64,
        variance_over: Option<usize>,
    },
    /// Holds what the pool does with each sample.
    ImagePool(Vec<Exchange>),
    Iterate {
        count: usize,
        body: LoopBody,
    },
}

pub struct SpectralNorm {
    pub weight: Param,
    pub u: Param,
    pub v: Param,
    pub is_transposed: bool,
}

/// What an image pool does with one sample. The strings name buffers.
pub enum Exchange {
    Pass,
    Store(String),
    Swap(String),
}

impl Op {
    /// Whether one sample's result depends on the others.
    pub fn couples_samples(&self) -> bool {
        matches!(self, Self::BatchMean | Self::MinibatchStddev { .. })
    }

    pub fn passes_gradient(&self) -> bool {
        !matches!(self, Self::Detach | Self::OneHotArgmax | Self::ImagePool(_))
    }
}

pub struct Node {
    /// Ids rise in the order that tensors are made, which is also a valid order to compute them in.
    pub id: u64,
    pub op: Op,
    pub inputs: Vec<Tensor>,
    /// The first dimension is the number of rows that each sample has, unless the tensor is shared.
    pub dims: Dims,
    /// The tensor has no batch axis: it is a weight, or a statistic of the whole batch.
    pub is_shared: bool,
    /// The tensor is an input, or made of weights alone, so recomputing it costs less than keeping it.
    pub is_leaf: bool,
    /// The tensor is computed from a convolution or some other heavy operation.
    pub is_costly: bool,
    /// The innermost module call that the tensor was made in.
    pub scope: Option<Rc<Scope>>,
    pub name: Cell<Option<&'static str>>,
    /// A fused operation reads this tensor's inputs in its place.
    pub(crate) is_bypassed: Cell<bool>,
}

/// One call of a module.
pub struct Scope {
    pub id: u64,
    pub parent: Option<Rc<Scope>>,
    pub(crate) convs: Cell<usize>,
    pub(crate) holds_block: Cell<bool>,
    /// The call is the innermost part of a network that has several convolutions.
    pub(crate) is_block: Cell<bool>,
}

impl Node {
    fn scopes(&self) -> impl Iterator<Item = &Scope> {
        std::iter::successors(self.scope.as_deref(), |scope| scope.parent.as_deref())
    }

    /// The outermost module call that the node was made in.
    pub fn network(&self) -> Option<u64> {
        self.scopes().last().map(|scope| scope.id)
    }

    pub fn block(&self) -> Option<u64> {
        self.scopes().find(|scope| scope.is_block.get()).map(|scope| scope.id)
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().fold(1, |product, &dim| product.saturating_mul(dim))
    }
}

pub fn node(tensor: &Tensor) -> &Node {
    &tensor.0
}

pub fn input([channels, height, width]: [usize; 3], source: Input) -> Tensor {
    Tensor::record(Op::Input(source), Vec::new(), [1, channels, height, width], false)
}

/// The mean squared distance of each feature map from `mean`.
pub fn spatial_variance(x: &Tensor, mean: &Tensor) -> Tensor {
    let [rows, channels, ..] = x.0.dims;
    x.combine(Op::SpatialVariance, &[mean], [rows, channels, 1, 1])
}

pub fn placeholder(like: &Tensor) -> Tensor {
    Tensor::record(Op::Placeholder, Vec::new(), like.0.dims, false)
}

/// `roots` and all that they are computed from, in order. The search ends at a node that `stops`.
pub fn ancestors<'t>(
    roots: impl IntoIterator<Item = &'t Tensor>,
    stops: &dyn Fn(&Node) -> bool,
) -> Vec<&'t Tensor> {
    let mut waiting = Vec::from_iter(roots);
    let mut seen = HashSet::default();
    let mut found = Vec::new();
    while let Some(next) = waiting.pop() {
        if seen.insert(next.0.id) {
            found.push(next);
            if !stops(&next.0) {
                waiting.extend(&next.0.inputs);
            }
        }
    }
    found.sort_unstable_by_key(|tensor| tensor.0.id);
    found
}

/// The operations through which a gradient flows from `output` back to `x`.
pub fn gradient_path<'t>(output: &'t Tensor, x: &Tensor) -> Vec<&'t Tensor> {
    let mut reached = HashSet::from_iter([x.0.id]);
    let mut path = ancestors([output], &|node| node.id <= x.0.id || !node.op.passes_gradient());
    path.retain(|Tensor(node)| {
        node.op.passes_gradient()
            && node.inputs.iter().any(|input| reached.contains(&input.0.id))
            && reached.insert(node.id)
    });
    path
}
