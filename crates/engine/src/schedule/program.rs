//! What the engine executes: a group's operations in order, in nested segments.

use std::rc::Rc;

use gantrain_graph::Tensor;

use super::Stretch;

/// The operations that everything coupling samples depends on form the head, which sees the whole
/// batch. The rest is the tail, where each chunk goes forward and backward before the next.
///
/// Values are numbered. The first are those that the caller gives.
pub struct Program {
    pub head: Vec<Item<BatchOp>>,
    pub tail: Segment<TailOp>,
    /// The name of a trained weight for each time that it is read.
    pub weight_uses: Vec<Rc<str>>,
}

pub struct Segment<K> {
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub items: Vec<Item<K>>,
}

pub struct Item<K> {
    pub kind: K,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The inputs that nothing later in the segment needs.
    pub last_uses: Vec<usize>,
}

pub enum BatchOp {
    /// If the batch is split and this needs a gradient, each chunk is checkpointed. Keeping every
    /// chunk's activations would save nothing over not splitting.
    PerChunk {
        segment: Rc<Segment<ChunkOp>>,
        needs_gradient: bool,
        shared_outputs: Vec<bool>,
    },
    Couple(Tensor),
    /// A block with a coupling in it, which the plan may checkpoint as a whole.
    Block(Rc<Segment<BatchOp>>),
}

pub enum TailOp {
    /// Several roots need this segment, so it goes backward after the last of them.
    Shared(Segment<ChunkOp>),
    /// Only the root of this number needs this segment, so it goes backward at once.
    Branch(Segment<ChunkOp>, usize),
}

pub enum ChunkOp {
    Compute(Tensor),
    /// Takes the chunk's part of a held or stashed tensor.
    Load(Tensor),
    Identity,
    Tiled(Rc<Stretch>),
    /// A block or a layer.
    Part(Rc<Segment<ChunkOp>>, Recompute),
}

/// When a part is checkpointed: it saves only its inputs, and runs again in backward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recompute {
    Never,
    /// The part saves only its inputs and outputs, so all that a checkpoint gains is to offload those.
    WhenOffloading,
    /// Parts nest, and the plan says how many levels of them.
    ByPlan,
    Always,
}
