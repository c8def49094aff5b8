//! Spares a convolution that the step has already computed, if memory has been free to keep it.
//!
//! A forward that two updates share is described once and computed in both, and a penalty goes
//! forward twice. Either way the result has the same bits, so nothing depends on finding it.

use foldhash::HashSet;
use gantrain_graph::ir::{Node, node};

use crate::tape::{Reuse, Tape};

/// With fewer inputs to each output, a convolution costs little more than a copy.
const LEAST_FAN_IN: usize = 64;

pub struct Reused {
    /// Ids rise with each trace of the step, so a node is known by its distance from this one.
    pub first_id: u64,
    /// The nodes that are computed again after the present group.
    pub later: HashSet<u64>,
    /// The present sweep is a penalty's first, all of which comes again.
    pub repeats_all: bool,
}

impl Reused {
    pub fn for_conv(&self, tape: &Tape, own: &Node) -> Option<Reuse> {
        let weight = node(&own.inputs[1]);
        let number = usize::try_from(own.id.checked_sub(self.first_id)?).ok()?;
        let is_worth_it = weight.elements() / own.dims[1] >= LEAST_FAN_IN && !own.is_shared;
        (is_worth_it && tape.tile.is_none()).then(|| Reuse {
            key: [number, tape.chunk, tape.mode.first_sample],
            comes_again: self.repeats_all || self.later.contains(&own.id),
        })
    }
}
