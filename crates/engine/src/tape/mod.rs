//! The record of a forward computation, which runs backward to give gradients.
//!
//! It is a stack of closures that the pass owns, so dropping it frees everything, and a
//! checkpointed segment or a chunk can push its own work on top and unwind just that.

mod across_ranks;
mod buffers;
mod cat;
mod checkpoint;
mod conv;
mod filters;
mod gradients;
mod inputs;
mod ops;
mod planes;
mod tiles;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use across_ranks::SumLog;
pub(crate) use cat::gather;
pub(crate) use checkpoint::ChunkBody;
pub(crate) use conv::Reuse;
use foldhash::HashMap;
use gantrain_device::{Device, Dims, Half, RawTensor, Result, SavedTensor};
use gantrain_graph::Param;
use gantrain_graph::ir::Node;

use crate::attempt::PassOutputs;
use crate::schedule::TileSize;
use crate::{Offload, Pass, Plan, RunMode, State};

/// Gradients, by the name of their weight.
pub type NamedTensors = BTreeMap<Rc<str>, SavedTensor>;

/// Where a gradient accumulates.
#[derive(Clone, PartialEq)]
pub(crate) enum Slot {
    Param(Rc<str>),
    Activation(u64),
}

/// A tensor on the tape. One without a slot is a constant.
#[derive(Clone)]
pub struct Variable<A = RawTensor> {
    pub(crate) tensor: A,
    pub(crate) slot: Option<Slot>,
}

impl Variable {
    pub(crate) fn constant(tensor: RawTensor) -> Self {
        Self { tensor, slot: None }
    }

    pub fn dims(&self) -> Dims {
        self.tensor.dims()
    }
}

/// What layers take and return: an activation and, inside a gradient penalty, its tangent.
#[derive(Clone)]
pub struct DualTensor<A = RawTensor> {
    pub primal: Variable<A>,
    pub tangent: Option<Variable<A>>,
}

impl From<Variable> for DualTensor {
    fn from(primal: Variable) -> Self {
        Self { primal, tangent: None }
    }
}

impl<A> DualTensor<A> {
    pub(crate) fn slots(&mut self) -> impl Iterator<Item = &mut Option<Slot>> {
        std::iter::once(&mut self.primal).chain(&mut self.tangent).map(|var| &mut var.slot)
    }

    /// Applies a linear operation, which is its own derivative.
    pub fn map_linear(
        self,
        mut operation: impl FnMut(Variable<A>) -> Result<Variable<A>>,
    ) -> Result<Self> {
        Ok(Self {
            primal: operation(self.primal)?,
            tangent: self.tangent.map(operation).transpose()?,
        })
    }

    pub(crate) fn convert<B>(self, convert: impl Fn(A) -> Result<B>) -> Result<DualTensor<B>> {
        let convert = |Variable { tensor, slot }| Ok(Variable { tensor: convert(tensor)?, slot });
        Ok(DualTensor {
            primal: convert(self.primal)?,
            tangent: self.tangent.map(convert).transpose()?,
        })
    }
}

impl DualTensor {
    pub fn dims(&self) -> Dims {
        self.primal.dims()
    }

    /// The activation alone, for a layer that cannot carry a tangent.
    #[track_caller]
    pub fn outside_penalty(self) -> Variable {
        assert!(
            self.tangent.is_none(),
            "an operation with no second derivative follows a penalty's points"
        );
        self.primal
    }

    /// The same value, through which no gradient flows.
    pub fn detached(&self) -> Self {
        Variable::constant(self.primal.tensor.clone()).into()
    }
}

/// What a checkpointed segment must restore before it runs again.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub recording: bool,
    pub weights_frozen: bool,
    /// The levels of segments from here inward that are checkpointed.
    pub recompute: u8,
    /// Only the gradients of convolutions are wanted, so their results may be anything.
    pub skips_convs: bool,
    /// The place in the whole batch of the chunk's first sample.
    pub first_sample: usize,
    pub samples: usize,
}

type Backward<'a> = Box<dyn FnOnce(&mut Pass<'a>) -> Result<()> + 'a>;

pub struct Tape<'a> {
    pub(crate) device: &'a Device,
    pub(crate) mode: Mode,
    pub(crate) state: &'a State,
    pub(crate) batch_size: usize,
    pub(crate) offloads_activations: bool,
    pub(crate) tile: Option<TileSize>,
    /// The most samples in a chunk.
    pub(crate) chunk: usize,
    pub(crate) next_conv: Option<Reuse>,
    pub(crate) nodes: Vec<Backward<'a>>,
    pub(crate) produced: &'a mut PassOutputs,
    run_mode: RunMode,
    /// What all plans of the stage have offloaded of the state.
    pub(crate) state_offload: Offload,
    /// The plan saves no memory in any way.
    has_room: bool,
    /// The format that the present operation rounds its activations to.
    half: Option<Half>,
    activation_gradients: HashMap<u64, RawTensor>,
    offloaded_gradients: HashMap<u64, SavedTensor>,
    weight_gradients: &'a mut NamedTensors,
    slots_made: u64,
    sum_log: SumLog,
}

impl<'a> Tape<'a> {
    pub(crate) fn new(
        device: &'a Device,
        state: &'a State,
        run_mode: RunMode,
        (plan @ Plan { recompute, offload, tile, .. }, state_offload): (Plan, Offload),
        batch_size: usize,
        weight_gradients: &'a mut NamedTensors,
        produced: &'a mut PassOutputs,
    ) -> Self {
        let own = device.rank().computed(batch_size);
        let is_whole = plan.chunk_of(own.len()) == own.len();
        let has_room = is_whole && recompute == 0 && offload == Offload::Nothing && tile.is_none();
        if !has_room {
            produced.uploaded.clear();
        }
        Self {
            device,
            has_room,
            mode: Mode {
                recording: run_mode != RunMode::Sampling,
                weights_frozen: false,
                recompute,
                skips_convs: false,
                first_sample: own.start,
                samples: own.len(),
            },
            state,
            batch_size,
            offloads_activations: offload >= Offload::Activations,
            state_offload,
            chunk: plan.chunk_of(batch_size),
            next_conv: None,
            tile: tile
                .map(|bytes| TileSize((bytes as usize).div_ceil(device.precision().bytes([1; 4])))),
            nodes: Vec::new(),
            produced,
            run_mode,
            half: None,
            activation_gradients: HashMap::default(),
            offloaded_gradients: HashMap::default(),
            weight_gradients,
            slots_made: 0,
            sum_log: SumLog::Off,
        }
    }

    /// Moves on to the chunk of these samples.
    pub(crate) fn enter(&mut self, samples: &Range<usize>) {
        self.mode.first_sample = samples.start;
        self.mode.samples = samples.len();
    }

    /// The rows of a tensor that belong to this chunk.
    pub(crate) fn rows_of(&self, node: &Node) -> Range<usize> {
        let Mode { first_sample, samples, .. } = self.mode;
        let rows = node.dims[0];
        if node.is_shared { 0..rows } else { first_sample * rows..(first_sample + samples) * rows }
    }

    /// Mixed precision applies inside modules. Losses, which are outside them, stay in f32.
    pub(crate) fn set_precision_for(&mut self, node: &Node) {
        self.half = self.device.precision().half().filter(|_| node.scope.is_some());
    }

    /// Whether the weight gets a gradient now.
    pub(crate) fn trains(&self, param: &Param) -> bool {
        let RunMode::Training { network, .. } = self.run_mode else { return false };
        !self.mode.weights_frozen && !param.is_buffer && param.name.starts_with(network)
    }

    pub fn param(&self, param: &Param) -> Result<Variable> {
        let (name, stored) = match self.run_mode {
            RunMode::Training { .. } => (&*param.name, self.state.weight(&param.name)),
            RunMode::Sampling => self.state.sampled_weight(&param.name),
        };
        let is_offloaded = self.state_offload.covers(name);
        Ok(Variable {
            tensor: stored.load_as_planned(self.device, is_offloaded)?.reshape(param.dims),
            slot: self.trains(param).then(|| Slot::Param(param.name.clone())),
        })
    }

    /// A tensor that is no part of the state.
    pub fn constant(&self, tensor: &RawTensor) -> Variable {
        Variable::constant(tensor.clone())
    }

    pub(crate) fn full(&self, dims: Dims, value: f64) -> Result<Variable> {
        self.device.full(dims, value).map(Variable::constant)
    }

    pub(crate) fn new_slot(&mut self) -> Slot {
        self.slots_made += 1;
        Slot::Activation(self.slots_made)
    }

    /// Under mixed precision, rounds an activation. Statistics, which have one number for each
    /// feature map, stay f32.
    pub(crate) fn activation(&self, tensor: RawTensor) -> Result<RawTensor> {
        let half = self.half.filter(|_| tensor.dims()[2..] != [1, 1]);
        self.device.round(tensor, half)
    }

    /// Saves a tensor for backward, if `needed`, in as little memory as loses nothing.
    pub(crate) fn save(&self, tensor: &RawTensor, needed: bool) -> Result<SavedTensor> {
        let saved = SavedTensor::from(tensor.clone());
        if needed && self.mode.recording {
            saved.pack(self.device)?
        }
        Ok(saved)
    }

    /// Puts an operation's output on the tape. `backward` receives the output's gradient, and is
    /// skipped if there is none. It should capture only the tensors that it needs.
    pub(crate) fn record(
        &mut self,
        tensor: RawTensor,
        tracked: bool,
        backward: impl FnOnce(&mut Self, RawTensor) -> Result<()> + 'a,
    ) -> Result<Variable> {
        let tensor = self.activation(tensor)?;
        Ok(self.record_as_it_is(tensor, tracked, backward))
    }

    pub(crate) fn record_as_it_is(
        &mut self,
        tensor: RawTensor,
        tracked: bool,
        backward: impl FnOnce(&mut Self, RawTensor) -> Result<()> + 'a,
    ) -> Variable {
        let slot = tracked.then(|| self.new_slot());
        if let Some(slot) = slot.clone() {
            self.push(move |tape| match tape.take_gradient(&slot)? {
                Some(upstream) => backward(tape, upstream),
                None => Ok(()),
            });
        }
        Variable { tensor, slot }
    }

    pub(crate) fn push(&mut self, node: impl FnOnce(&mut Self) -> Result<()> + 'a) {
        if self.mode.recording {
            self.nodes.push(Box::new(|pass| node(&mut pass.tape)));
        }
    }

    pub(crate) fn in_mode<T>(&mut self, mode: Mode, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.mode, mode);
        let result = work(self);
        self.mode = outer;
        result
    }
}
