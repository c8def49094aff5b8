//! The record of a forward computation, which runs backward to give gradients.
//!
//! It is a stack of closures that the pass owns, so dropping it frees everything, and a region or
//! a chunk can push its own work on top and unwind just that.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use gantrain_device::{Device, Dims, Precision, RawTensor, Result, SavedTensor};

use super::{Offload, Param, Pass, Plan, RunMode, State};

/// Gradients or new values, by the name of their weight.
pub type NamedTensors = BTreeMap<Rc<str>, RawTensor>;

/// Where a gradient is gathered.
#[derive(Clone, PartialEq)]
pub(super) enum Slot {
    Param(Rc<str>),
    Activation(u64),
}

/// An array on the tape. One without a slot is a constant.
#[derive(Clone)]
pub struct Variable<A = RawTensor> {
    pub(super) array: A,
    pub(super) slot: Option<Slot>,
}

impl Variable {
    pub(super) fn constant(array: RawTensor) -> Self {
        Self { array, slot: None }
    }

    pub fn dims(&self) -> Dims {
        self.array.dims()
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
    pub(super) fn slots(&mut self) -> impl Iterator<Item = &mut Option<Slot>> {
        std::iter::once(&mut self.primal).chain(&mut self.tangent).map(|var| &mut var.slot)
    }

    pub(super) fn convert<B>(self, convert: impl Fn(A) -> Result<B>) -> Result<DualTensor<B>> {
        let convert = |Variable { array, slot }| Ok(Variable { array: convert(array)?, slot });
        Ok(DualTensor {
            primal: convert(self.primal)?,
            tangent: self.tangent.map(convert).transpose()?,
        })
    }
}

impl DualTensor {
    pub(super) fn constant(array: RawTensor) -> Self {
        Self { primal: Variable::constant(array), tangent: None }
    }

    pub fn dims(&self) -> Dims {
        self.primal.dims()
    }

    /// Applies a linear operation, which is its own derivative.
    pub fn map_linear(
        self,
        mut operation: impl FnMut(Variable) -> Result<Variable>,
    ) -> Result<Self> {
        Ok(Self {
            primal: operation(self.primal)?,
            tangent: self.tangent.map(operation).transpose()?,
        })
    }

    /// Applies an operation that is linear in both its arguments together, such as a sum.
    pub fn zip_linear(
        self,
        other: Self,
        mut operation: impl FnMut(Variable, Variable) -> Result<Variable>,
    ) -> Result<Self> {
        assert_eq!(
            self.tangent.is_some(),
            other.tangent.is_some(),
            "only one of two values has a tangent"
        );
        Ok(Self {
            primal: operation(self.primal, other.primal)?,
            tangent: self.tangent.zip(other.tangent).map(|(a, b)| operation(a, b)).transpose()?,
        })
    }

    /// For a layer that cannot carry a tangent.
    #[track_caller]
    pub fn outside_penalty(self) -> Variable {
        assert!(self.tangent.is_none(), "this layer cannot stand inside a gradient penalty");
        self.primal
    }

    /// The same value, through which no gradient flows.
    pub fn detached(&self) -> Self {
        Self::constant(self.primal.array.clone())
    }
}

/// What a region must restore before it runs again.
#[derive(Clone, Copy)]
pub(super) struct Mode {
    pub recording: bool,
    pub weights_frozen: bool,
    /// Levels of regions from here inward that are recomputed.
    pub recompute: u8,
    /// This forward has been made before, or will be again, so it advances no buffer.
    pub repeating: bool,
    /// The place in the whole batch of the chunk's first sample.
    pub first_sample: usize,
    /// Activations are rounded to bf16. Losses never are.
    pub in_half: bool,
}

type Node<'a> = Box<dyn FnOnce(&mut Pass<'a>) -> Result<()> + 'a>;

pub struct Tape<'a> {
    pub(super) device: &'a Device,
    pub(super) mode: Mode,
    pub(super) state: &'a State,
    pub(super) role: RunMode,
    pub(super) offloads_activations: bool,
    pub(super) nodes: Vec<Node<'a>>,
    activation_gradients: HashMap<u64, RawTensor>,
    weight_gradients: &'a mut NamedTensors,
    slots_made: u64,
}

impl<'a> Tape<'a> {
    pub(super) fn new(
        device: &'a Device,
        state: &'a State,
        role: RunMode,
        Plan { recompute, offload, .. }: Plan,
        weight_gradients: &'a mut NamedTensors,
    ) -> Self {
        Self {
            device,
            mode: Mode {
                recording: true,
                weights_frozen: false,
                recompute,
                repeating: false,
                first_sample: 0,
                in_half: device.precision() == Precision::Bf16,
            },
            offloads_activations: offload == Offload::Activations,
            state,
            role,
            nodes: Vec::new(),
            activation_gradients: HashMap::new(),
            weight_gradients,
            slots_made: 0,
        }
    }

    pub fn param(&self, param: &Param) -> Result<Variable> {
        let (stored, trained) = match self.role {
            RunMode::Training { network } => (
                self.state.weight(&param.name),
                !self.mode.weights_frozen && !param.is_buffer && param.name.starts_with(network),
            ),
            RunMode::Sampling => (self.state.ema_weight(&param.name), false),
        };
        Ok(Variable {
            array: stored.load(self.device)?.reshape(param.dims),
            slot: trained.then(|| Slot::Param(param.name.clone())),
        })
    }

    /// An array that is no part of the state.
    pub fn constant(&self, array: &RawTensor) -> Variable {
        Variable::constant(array.clone())
    }

    /// A constant for this chunk, from `element(place of the sample in the whole batch, index within the sample)`.
    pub fn draw(&self, dims: Dims, element: impl Fn(usize, usize) -> f64) -> Result<Variable> {
        let first = self.mode.first_sample;
        self.device
            .generate(dims, |sample, index| element(first + sample, index))
            .map(Variable::constant)
    }

    pub(super) fn new_slot(&mut self) -> Slot {
        self.slots_made += 1;
        Slot::Activation(self.slots_made)
    }

    /// Runs `work` in f32 under mixed precision too.
    pub fn in_full_precision<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.in_mode(Mode { in_half: false, ..self.mode }, work)
    }

    /// Under mixed precision, rounds an activation. Statistics, which have one number for each plane, stay f32.
    pub(super) fn activation(&self, array: RawTensor) -> Result<RawTensor> {
        if self.mode.in_half && array.dims()[2..] != [1, 1] {
            self.device.round(array)
        } else {
            Ok(array)
        }
    }

    /// Holds an array for backward, if `needed`, in as little memory as loses nothing.
    pub(super) fn save(&self, array: &RawTensor, needed: bool) -> Result<SavedTensor> {
        let saved = SavedTensor::from(array.clone());
        if needed && self.mode.recording {
            saved.pack(self.device)?
        }
        Ok(saved)
    }

    /// Puts an operation's output on the tape. `backward` receives the output's gradient, and is
    /// skipped if there is none. It should capture only the arrays that it needs.
    pub(super) fn record(
        &mut self,
        array: RawTensor,
        tracked: bool,
        backward: impl FnOnce(&mut Self, RawTensor) -> Result<()> + 'a,
    ) -> Result<Variable> {
        let array = self.activation(array)?;
        Ok(self.record_as_it_is(array, tracked, backward))
    }

    pub(super) fn record_as_it_is(
        &mut self,
        array: RawTensor,
        tracked: bool,
        backward: impl FnOnce(&mut Self, RawTensor) -> Result<()> + 'a,
    ) -> Variable {
        let slot = tracked.then(|| self.new_slot());
        if let Some(slot) = slot.clone() {
            self.push(move |tape| match tape.take_gradient(&slot) {
                Some(upstream) => backward(tape, upstream),
                None => Ok(()),
            });
        }
        Variable { array, slot }
    }

    pub(super) fn push(&mut self, node: impl FnOnce(&mut Self) -> Result<()> + 'a) {
        if self.mode.recording {
            self.nodes.push(Box::new(|pass| node(&mut pass.tape)));
        }
    }

    pub(super) fn add_gradient(&mut self, slot: &Slot, gradient: RawTensor) -> Result<()> {
        let total = match self.take_gradient(slot) {
            Some(earlier) => self.device.add(earlier, &gradient, 1.0)?,
            None => gradient,
        };
        match slot {
            Slot::Param(name) => self.weight_gradients.insert(name.clone(), total),
            Slot::Activation(id) => self.activation_gradients.insert(*id, total),
        };
        Ok(())
    }

    /// Lets `add` work on the gradient so far, or on zeros, which saves an array for the new term.
    pub(super) fn add_to_gradient(
        &mut self,
        slot: &Slot,
        dims: Dims,
        add: impl FnOnce(RawTensor) -> Result<RawTensor>,
    ) -> Result<()> {
        let total = self.take_gradient(slot).map_or_else(|| self.device.full(dims, 0.0), Ok)?;
        self.add_gradient(slot, add(total)?)
    }

    pub(super) fn take_gradient(&mut self, slot: &Slot) -> Option<RawTensor> {
        match slot {
            Slot::Param(name) => self.weight_gradients.remove(name),
            Slot::Activation(id) => self.activation_gradients.remove(id),
        }
    }

    /// Adds `weight` times the sum of `var`'s elements to what is being differentiated.
    pub(super) fn seed(&mut self, var: &Variable, weight: f64) -> Result<()> {
        match &var.slot {
            Some(slot) => self.add_gradient(slot, self.device.full(var.dims(), weight)?),
            None => Ok(()),
        }
    }

    /// The height of the stack, to unwind to later.
    pub(super) fn mark(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn in_mode<T>(&mut self, mode: Mode, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.mode, mode);
        let result = work(self);
        self.mode = outer;
        result
    }
}
