//! Runs scheduled programs on the tape.

mod coupling;
mod functions;
mod norm;
mod ops;
mod penalty;
mod reuse;
mod sampling;
mod segments;
mod spectral;
mod tiles;
mod update;

use std::cell::RefCell;

use foldhash::HashMap;
use gantrain_device::{RawTensor, Result};
use gantrain_graph::Tensor;
use gantrain_graph::ir::node;
use gantrain_host::HostMemory;
use gantrain_host::size::{KIB, MIB};

use crate::chunked::{ChunkedTensor, SavedDual};
use crate::schedule::{Program, Sources};
use crate::tape::{Tape, Variable};

/// The host memory to reserve before a recipe describes a step or its samples.
pub const GRAPH_BYTES: u64 = MIB;
const PROGRAM_BYTES_PER_TENSOR: u64 = KIB;

/// What the programs of one attempt share. Maps are by the id of a tensor.
#[derive(Default)]
struct Context<'c> {
    /// Constants from earlier groups and earlier updates.
    held: RefCell<HashMap<u64, ChunkedTensor>>,
    /// The batch means that have been computed, and other values that buffers take.
    statistics: RefCell<HashMap<u64, RawTensor>>,
    singular: RefCell<HashMap<u64, spectral::Singular>>,
    reused: RefCell<Option<reuse::Reused>>,
    /// Receives each further share of a sampling loop that is done.
    on_progress: Option<&'c dyn Fn(f64)>,
}

impl Context<'_> {
    /// The program for the tape's present mode. `size` is about the number of tensors in it.
    fn compile(
        &self,
        tape: &Tape,
        roots: &[&Tensor],
        given: &[&Tensor],
        size: usize,
    ) -> Result<Program> {
        tape.device.reserve_on_host(size as u64 * PROGRAM_BYTES_PER_TENSOR)?;
        let held = self.held.borrow();
        let sources = Sources {
            given,
            is_held: &|node| held.contains_key(&node.id),
            is_trained: &|param| tape.trains(param),
            tile: tape.tile,
        };
        Ok(Program::new(roots, sources))
    }
}

impl Tape<'_> {
    fn tap_saved(&mut self, tensor: &Tensor, value: &SavedDual) -> Result<()> {
        match self.produced.observed {
            Some(_) => self.tap(tensor, &value.clone().load(self.device)?.primal),
            None => Ok(()),
        }
    }

    /// Keeps the chunk's values of a named tensor, if a test is observing.
    fn tap(&mut self, tensor: &Tensor, value: &Variable) -> Result<()> {
        let own = node(tensor);
        let Some(name) = own.name.get().filter(|_| self.produced.observed.is_some()) else {
            return Ok(());
        };
        let mut values = Vec::new();
        self.to_host(value, &mut |value| values.push(value))?;
        let first = if own.is_shared { 0 } else { self.mode.first_sample };
        for (sample, values) in (first..).zip(values.chunks(own.elements())) {
            let observed = self.produced.observed.get_or_insert_default();
            observed.insert((name, own.id, sample), values.to_vec());
        }
        Ok(())
    }
}
