//! What a CPU or a GPU has to provide. [`Device`](super::Device) adds the budget checks.

use std::ops::Range;
use std::rc::Rc;

use burn::tensor::Tensor;
use gantrain_host::HostBudget;
use gantrain_host::random::RngKey;
use gantrain_kernels::{
    Activation, AdamRule, Affine, Axis, BiasAct, BiasActGradient, ConvShape, Fir, Resampling,
    UnaryOp,
};

use super::tensor::ByteCounter;
use super::{Dims, Finding, Half, Limit, Ranks, RawTensor, Result};

/// A tensor minus an optional scalar for each plane. A plane is an H×W feature map: one channel of
/// one sample. The scalars are shaped `[samples, channels, 1, 1]`, `[1, channels, 1, 1]` if all
/// samples share them, or `[1; 4]`.
pub type Centered<'a> = (&'a RawTensor, Option<&'a RawTensor>);

/// An operand of a batched matmul: each feature map is one matrix.
#[derive(Clone, Copy)]
pub struct MatmulArg<T> {
    pub planes: T,
    pub transposed: bool,
}

impl<T> MatmulArg<T> {
    pub fn plain(planes: T) -> Self {
        Self { planes, transposed: false }
    }

    pub fn transposed(planes: T) -> Self {
        Self { planes, transposed: true }
    }
}

impl MatmulArg<&RawTensor> {
    pub fn dims(&self) -> Dims {
        let [samples, channels, rows, columns] = self.planes.dims();
        if self.transposed {
            [samples, channels, columns, rows]
        } else {
            [samples, channels, rows, columns]
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConvPass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// An operation, as far as its workspace depends on it.
#[derive(Clone, Copy)]
pub enum OpCost<'c> {
    Nothing,
    Conv(ConvPass, ConvShape),
    /// A resampling of an input of these dimensions, or its adjoint.
    Resample(Resampling, Dims),
    Filter(&'c Fir, Dims),
    Warp {
        input: Dims,
        is_adjoint: bool,
    },
    /// An operation that the CPU does in place, and a GPU in a copy of these dimensions.
    Copy(Dims),
}

/// Random values, each of which has the key `key.at(sample).at(index)`.
#[derive(Clone, Copy)]
pub enum Draw {
    Normal(RngKey),
    /// 1 where a uniform draw is at least this, and 0 elsewhere.
    AtLeast(RngKey, f64),
}

impl Draw {
    pub fn element(self, sample: usize, index: usize) -> f64 {
        match self {
            Self::Normal(key) => key.at(sample).at(index).normal(),
            Self::AtLeast(key, least) => f64::from(key.at(sample).at(index).uniform() >= least),
        }
    }
}

/// What an Adam step changes.
pub struct AdamTensors {
    pub weight: RawTensor,
    pub first: Option<RawTensor>,
    pub second: RawTensor,
}

impl AdamTensors {
    pub(crate) fn map(self, mut change: impl FnMut(RawTensor) -> RawTensor) -> Self {
        let Self { weight, first, second } = self;
        Self { weight: change(weight), first: first.map(&mut change), second: change(second) }
    }
}

/// A backend's arithmetic. Each method is documented on its namesake in `Device`. One that takes a
/// tensor by value may overwrite it, if it can [claim](RawTensor::claim) it.
pub trait Kernels {
    fn upload(&self, host: RawTensor) -> RawTensor;
    fn to_burn(&self, x: &RawTensor) -> Tensor<4>;
    fn wrap(&self, tensor: Tensor<4>) -> RawTensor;

    /// `None` leaves the drawing to the host.
    fn draw(&self, _dims: Dims, _first_sample: usize, _draw: Draw) -> Option<RawTensor> {
        None
    }
    /// Puts the samples' bytes end to end, in a tensor of `dims` that only `pixels` can read.
    fn upload_bytes(&self, _dims: Dims, _samples: &[&[u8]]) -> RawTensor {
        unreachable!("the CPU reads pixels where they are")
    }
    fn pixels(&self, dims: Dims, samples: &[&[u8]], uploaded: Option<&RawTensor>) -> RawTensor;
    fn full(&self, dims: Dims, value: f64) -> RawTensor;
    fn conv(
        &self,
        shape: ConvShape,
        x: &RawTensor,
        weight: &RawTensor,
        bias: Option<&RawTensor>,
        scale: f64,
    ) -> RawTensor;
    fn conv_input_gradient(
        &self,
        shape: ConvShape,
        weight: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor;
    fn add_conv_weight_gradient(
        &self,
        shape: ConvShape,
        total: RawTensor,
        x: &RawTensor,
        upstream: &RawTensor,
        scale: f64,
    ) -> RawTensor;
    fn channel_sums(&self, x: &RawTensor) -> RawTensor;
    fn sum(&self, x: &RawTensor) -> RawTensor;
    fn sum_of_squares(&self, parts: &[&RawTensor]) -> RawTensor;
    fn spatial_sums(&self, a: Centered, b: Option<Centered>, factor: f64) -> RawTensor;
    fn affine(&self, x: RawTensor, affine: Affine<&RawTensor>) -> RawTensor;
    fn add_scaled_maps(&self, total: RawTensor, x: Centered, scale: &RawTensor) -> RawTensor;
    /// Without `signs`, `x` supplies its own, which is the forward pass.
    fn leaky_relu_backward(&self, x: RawTensor, signs: Option<&RawTensor>, slope: f64)
    -> RawTensor;
    fn unary(&self, x: RawTensor, unary: UnaryOp) -> RawTensor;
    fn unary_backward(&self, upstream: RawTensor, x: &RawTensor, unary: UnaryOp) -> RawTensor;
    fn add(&self, total: RawTensor, x: &RawTensor, factor: f64) -> RawTensor;
    fn mul(&self, x: RawTensor, other: &RawTensor) -> RawTensor;
    fn resample(&self, x: &RawTensor, resampling: Resampling) -> RawTensor;
    fn resample_gradient(
        &self,
        input: Dims,
        upstream: &RawTensor,
        resampling: Resampling,
    ) -> RawTensor;
    fn filter(&self, x: &RawTensor, fir: &Fir) -> RawTensor;
    /// With `is_adjoint`, `x` is the output's gradient.
    fn warp(&self, x: &RawTensor, matrices: &RawTensor, input: Dims, is_adjoint: bool)
    -> RawTensor;
    fn bias_act(
        &self,
        x: RawTensor,
        parts: BiasAct<&RawTensor>,
        activation: Activation,
    ) -> RawTensor;
    fn bias_act_gradient(
        &self,
        upstream: RawTensor,
        saved: BiasActGradient<&RawTensor>,
        activation: Activation,
    ) -> (RawTensor, [Option<RawTensor>; 3]);
    fn transpose(&self, x: &RawTensor) -> RawTensor;
    fn matmul(
        &self,
        left: MatmulArg<&RawTensor>,
        right: MatmulArg<&RawTensor>,
        scale: f64,
    ) -> RawTensor;
    fn softmax(&self, x: RawTensor, axis: Axis) -> RawTensor;
    fn softmax_gradient(&self, upstream: RawTensor, y: &RawTensor, axis: Axis) -> RawTensor;
    fn round(&self, x: RawTensor, half: Half) -> RawTensor;
    /// Converts to 16 bits, as a tensor of `dims` that only `unpack` can read.
    fn pack(&self, x: &RawTensor, dims: Dims, half: Half) -> RawTensor;
    fn unpack(&self, packed: &RawTensor, dims: Dims, half: Half) -> RawTensor;
    fn weighted_sum(&self, a: (&RawTensor, f64), b: (&RawTensor, f64)) -> RawTensor;
    fn scale(&self, x: RawTensor, factor: f64) -> RawTensor;
    fn upsample2x(&self, x: &RawTensor, factor: f64) -> RawTensor;
    fn sum_pool2x(&self, x: &RawTensor, factor: f64) -> RawTensor;
    /// With `upstream`, computes the input's gradient instead.
    fn pixel_norm(&self, x: &RawTensor, upstream: Option<&RawTensor>, epsilon: f64) -> RawTensor;
    fn cat(&self, axis: Axis, parts: &[(&RawTensor, Range<usize>)], dims: Dims) -> RawTensor;
    fn adam_step(&self, tensors: AdamTensors, gradient: &RawTensor, rule: AdamRule) -> AdamTensors;

    /// Multiplying makes a dense tensor of burn's view.
    fn expand(&self, x: &RawTensor, dims: Dims) -> RawTensor {
        self.wrap(self.to_burn(x).expand(dims) * 1.0)
    }
}

/// A sum of `len` floats over all ranks, or with a `root` their broadcast from that one.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct CardCall {
    pub root: Option<usize>,
    pub source: u64,
    pub target: u64,
    pub len: usize,
}

/// Collectives that go from card to card, beside the computation.
pub trait CardCollectives {
    /// Where the tensors are. They are verified, as by [`Backend::verify`].
    fn addresses(&self, tensors: &[&RawTensor]) -> Result<Vec<u64>>;
    /// The calls follow all work so far. Their tensors must be kept, and not be used, until
    /// [`Self::has_finished`].
    fn enqueue(&self, calls: Vec<CardCall>) -> std::result::Result<(), String>;
    fn has_finished(&self) -> std::result::Result<bool, String>;
}

/// A backend's memory accounting and error handling. The defaults suit a device that computes
/// synchronously and cannot fail.
pub trait Backend {
    fn kernels(&self) -> &dyn Kernels;

    /// The device's name, as `--device` takes it.
    fn name(&self) -> String;
    fn describe(&self) -> String;

    /// Whether a GPU's memory is the host's own, so that one budget covers both.
    fn is_unified(&self) -> bool {
        false
    }
    /// Gives such a GPU that budget.
    fn share(&self, _budget: &Rc<HostBudget>) {}
    /// What such a GPU holds of the host's memory.
    fn held_on_host(&self) -> u64 {
        0
    }
    fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }

    fn has_bf16(&self) -> bool {
        true
    }

    fn uses_tf32(&self) -> bool {
        false
    }

    /// Links this card with those of the other ranks, which all have the same kind of device.
    fn connect(&self, _ranks: &Ranks, _note: &mut dyn FnMut(String)) -> anyhow::Result<()> {
        Ok(())
    }

    fn nccl(&self) -> Option<&dyn CardCollectives> {
        None
    }

    /// Chooses the kernel for a convolution that is about to run, which may change its workspace.
    fn choose_kernel(&self, _pass: ConvPass, _shape: ConvShape) -> Result<()> {
        Ok(())
    }

    /// The most bytes that an operation allocates besides its result.
    fn workspace(&self, cost: OpCost) -> u64;

    fn limit(&self) -> Limit;
    /// The memory that a tensor of these dimensions occupies.
    fn footprint(&self, dims: Dims) -> u64;
    /// What would be occupied with `more` bytes allocated.
    fn occupied_with(&self, more: u64) -> u64;
    fn admits(&self, occupied: u64) -> bool;

    /// Where tensors are counted, unless the allocator does that.
    fn counter(&self) -> Option<&ByteCounter> {
        None
    }

    /// Runs kernels, and reports a failure that is already known.
    fn guard(&self, launch: &mut dyn FnMut()) -> Result<()> {
        launch();
        Ok(())
    }

    /// Succeeds only if these tensors and everything computed since the last
    /// [`Self::discard_failures`] are valid.
    fn verify(&self, _tensors: &[&RawTensor]) -> Result<()> {
        Ok(())
    }

    /// Copies to the host, with the same guarantee as [`Self::verify`].
    fn download(&self, tensors: &[&RawTensor]) -> Result<Vec<RawTensor>> {
        Ok(tensors.iter().copied().cloned().collect())
    }

    /// Forgets failures. Every tensor that has not been verified must have been dropped.
    fn discard_failures(&self) {}

    /// Brings the limit up to date.
    fn reconcile(&self) {}
}
