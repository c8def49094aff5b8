//! Decides when a weight's gradient is complete, and hands it to the other ranks in buckets.
//!
//! The buckets and their order come from the graph alone, so they are the same under every plan.
//! Only the moment at which each is ready depends on the plan.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use gantrain_device::{Device, GradientSums, Result, SavedTensor};
use gantrain_graph::ir::{Op, ancestors, node};
use gantrain_host::size::MIB;

use crate::Offload;
use crate::schedule::{Group, Program};
use crate::tape::{NamedTensors, Tape};

/// A bucket closes once it holds this many bytes.
const BUCKET: usize = 8 * MIB as usize;

pub(crate) struct Buckets {
    sums: GradientSums,
    waiting: VecDeque<Vec<Rc<str>>>,
    /// The weights whose gradient may still grow.
    open: HashMap<Rc<str>, Uses>,
    /// Gradients are offloaded, so buckets wait for the end and then go one at a time. Waiting for
    /// one during backward could hold up a batch statistic that another rank needs first.
    are_put_off: bool,
    largest_bucket: usize,
}

struct Uses {
    last_group: usize,
    /// Where the last group first uses the weight. Backward reaches that last.
    first_place: usize,
    elements: usize,
    /// Spectral norm adds to the gradient at the group's end.
    is_normalized: bool,
    /// Within the last group, the uses that have yet to go backward, counted once for each sample.
    left: Option<usize>,
}

impl Buckets {
    pub fn new(tape: &Tape, update: &str, groups: &[Group]) -> Result<Self> {
        let mut open = HashMap::<Rc<str>, Uses>::default();
        for (last_group, group) in groups.iter().enumerate().filter(|(_, group)| group.has_loss()) {
            let tensors = ancestors(group.roots.iter().map(|root| &root.tensor), &|_| false);
            let users = tensors.into_iter().map(node).filter(|own| !own.is_leaf);
            for (first_place, user) in users.enumerate() {
                let leaves = user.inputs.iter().filter(|input| node(input).is_leaf);
                for leaf in ancestors(leaves, &|_| false).into_iter().map(node) {
                    let (param, is_normalized) = match &leaf.op {
                        Op::Param(param) => (param, false),
                        Op::SpectralNorm(norm) => (&norm.weight, true),
                        _ => continue,
                    };
                    if tape.trains(param) {
                        let elements = param.dims.iter().product();
                        let new =
                            Uses { last_group, first_place, elements, is_normalized, left: None };
                        let uses = open.entry(param.name.clone()).or_insert(new);
                        uses.is_normalized |= is_normalized;
                        if uses.last_group < last_group {
                            (uses.last_group, uses.first_place) = (last_group, first_place);
                        }
                    }
                }
            }
        }
        let mut order = Vec::from_iter(&open);
        order.sort_by_key(|&(name, uses)| (uses.last_group, Reverse(uses.first_place), name));
        let mut waiting = VecDeque::<Vec<_>>::new();
        let (mut bytes, mut largest_bucket) = (BUCKET, 0);
        for (name, uses) in order {
            if bytes >= BUCKET {
                waiting.push_back(Vec::new());
                bytes = 0;
            }
            waiting.back_mut().expect("a bucket is open").push(name.clone());
            bytes += tape.device.precision().bytes([uses.elements, 1, 1, 1]);
            largest_bucket = bytes.max(largest_bucket);
        }
        let sums = GradientSums::begin(tape.device, update, tape.batch_size)?;
        Ok(Self {
            sums,
            waiting,
            open,
            largest_bucket,
            are_put_off: tape.state_offload == Offload::Weights,
        })
    }

    /// Call it before a group that is one program, which runs on so many samples.
    pub fn expect(&mut self, group: usize, program: &Program, samples: usize) {
        for name in &program.weight_uses {
            let uses = self.open.get_mut(name);
            if let Some(uses) = uses.filter(|own| own.last_group == group && !own.is_normalized) {
                *uses.left.get_or_insert(0) += samples;
            }
        }
    }

    /// Notes that one use of a weight has gone backward for so many samples.
    pub fn count(
        &mut self,
        name: &str,
        samples: usize,
        gradients: &mut NamedTensors,
    ) -> Result<()> {
        if let Some(left) = self.open.get_mut(name).and_then(|uses| uses.left.as_mut()) {
            *left -= samples;
            if *left == 0 {
                self.open.remove(name);
            }
        }
        self.send_ready(gradients)
    }

    pub fn end_group(&mut self, group: usize, gradients: &mut NamedTensors) -> Result<()> {
        self.open.retain(|_, uses| uses.last_group > group);
        self.send_ready(gradients)
    }

    fn send_ready(&mut self, gradients: &mut NamedTensors) -> Result<()> {
        let is_ready = |names: &mut Vec<_>| {
            !self.are_put_off && !names.iter().any(|name| self.open.contains_key(name))
        };
        while let Some(names) = self.waiting.pop_front_if(is_ready) {
            take(&names, gradients).map_or(Ok(()), |bucket| self.sums.push(bucket))?;
        }
        Ok(())
    }

    /// A bucket that was put off is loaded, and on a GPU its sums come back beside it.
    pub fn room_to_finish(&self) -> u64 {
        if self.are_put_off { 2 * self.largest_bucket as u64 } else { 0 }
    }

    /// Waits for all sums, and puts them back.
    pub fn finish(mut self, device: &Device, gradients: &mut NamedTensors) -> Result<()> {
        let mut sums = Vec::new();
        for bucket in self.waiting.iter().filter_map(|names| take(names, gradients)) {
            self.sums.push(bucket)?;
            for (name, sum) in self.sums.wait_for_bucket()? {
                sum.offload(device)?;
                sums.push((name, sum));
            }
        }
        let late = gradients.keys().next();
        assert!(late.is_none(), "{late:?} got a gradient after its bucket had gone");
        self.sums.finish().map(|rest| gradients.extend(sums.into_iter().chain(rest)))
    }
}

/// A weight that got no gradient has none on any rank, and must not get one of zeros.
fn take(names: &[Rc<str>], gradients: &mut NamedTensors) -> Option<Vec<(Rc<str>, SavedTensor)>> {
    let bucket = Vec::from_iter(names.iter().filter_map(|name| gradients.remove_entry(name)));
    (!bucket.is_empty()).then_some(bucket)
}
