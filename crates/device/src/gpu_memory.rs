//! What tensors and operations take on a GPU. It depends only on shapes, so that a plan can be
//! made for a card that is not there.

use gantrain_host::size::MIB;
use gantrain_kernels::ConvShape;

use crate::backend::{Backend, ConvPass, Kernels, OpCost};
use crate::tensor::ByteCounter;
use crate::{Dims, Limit, Precision};

/// Headroom for launch arguments, small tensors that wait to be computed, and gaps between
/// allocations.
const SLACK: u64 = 16 * MIB;
const SLACK_SHARE: u64 = 16;
/// An estimate of what no plan sees: the driver's context, and cuDNN's kernels.
pub const GPU_CONTEXT: u64 = 1024 * MIB;
pub const ALIGNMENT: u64 = 512;
/// A tensor of at most so many elements may wait to be computed. What it keeps alive meanwhile is
/// within the budget's slack.
pub const SMALL: usize = 1 << 15;
/// What cuDNN may take beyond reordered copies of the operands and the result: at most so much, and
/// this share of a budget.
const CUDNN_EXTRA: u64 = 32 * MIB;
const CUDNN_SHARE: u64 = 16;

pub fn footprint(dims: Dims) -> u64 {
    (Precision::F32.bytes(dims) as u64).div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT)
}

pub fn with_slack(tensors: u64) -> u64 {
    tensors.saturating_add(tensors / SLACK_SHARE + SLACK)
}

/// The bytes of further tensors that, with their slack, take `room`.
#[cfg(feature = "gpu")]
pub fn tensors_in(room: u64) -> u64 {
    room - room.div_ceil(SLACK_SHARE + 1)
}

/// The largest workspace that a cuDNN plan may have. What its best plan takes varies with the card
/// and the version, and can fall as the batch grows.
pub fn cudnn_workspace(shape: ConvShape, budget: Option<u64>) -> u64 {
    let extra = budget.map_or(CUDNN_EXTRA, |budget| CUDNN_EXTRA.min(budget / CUDNN_SHARE));
    let tensors = [shape.input, shape.weight, shape.output()].map(footprint);
    tensors.into_iter().fold(extra, u64::saturating_add)
}

/// The most that an operation allocates besides its result. `of_conv` gives that for a convolution
/// that pads with zeros.
pub fn workspace(cost: OpCost, of_conv: &dyn Fn(ConvPass, ConvShape) -> u64) -> u64 {
    match cost {
        OpCost::Conv(pass, shape) => {
            let (plain, padded) = match shape.without_reflection() {
                Some((_, plain)) => (plain, footprint(plain.input)),
                None => (shape, 0),
            };
            // A weight gradient is computed beside the total that it is added to.
            let term = u64::from(pass == ConvPass::WeightGradient) * footprint(shape.weight);
            of_conv(pass, plain).saturating_add(padded + term)
        }
        OpCost::Copy(dims) => footprint(dims),
        OpCost::Resample(..) | OpCost::Filter(..) | OpCost::Warp { .. } | OpCost::Nothing => 0,
    }
}

/// An NVIDIA card with cuDNN, on which only dry runs are made.
pub struct AbsentGpu {
    pub limit: Limit,
    pub counter: ByteCounter,
}

impl Backend for AbsentGpu {
    fn kernels(&self) -> &dyn Kernels {
        unreachable!("a dry run computes nothing")
    }

    fn name(&self) -> String {
        "cuda:0".to_owned()
    }

    fn describe(&self) -> String {
        "planning for an NVIDIA card with cuDNN".to_owned()
    }

    fn limit(&self) -> Limit {
        self.limit
    }

    fn footprint(&self, dims: Dims) -> u64 {
        footprint(dims)
    }

    fn workspace(&self, cost: OpCost) -> u64 {
        workspace(cost, &|_, shape| cudnn_workspace(shape, Some(self.limit.bytes)))
    }

    fn occupied_with(&self, more: u64) -> u64 {
        with_slack(more)
    }

    fn admits(&self, occupied: u64) -> bool {
        occupied <= self.limit.bytes
    }

    fn counter(&self) -> Option<&ByteCounter> {
        Some(&self.counter)
    }
}
