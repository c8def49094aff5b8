//! A generator's operations at one image size, in order, with any loop unrolled.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};

use anyhow::Result;
use gantrain_graph::ir::{Node, Op, ancestors, node};
use gantrain_graph::{Tensor, for_any_size};
use gantrain_host::error::bad_input;
use gantrain_recipe::{Inputs, SampleRequest, Seed};

use crate::Request;

/// The name of the inputs that are images.
pub const IMAGE: &str = "image";
const MOST_OPERATIONS: usize = 100_000;

pub struct Trace {
    pub size: [usize; 2],
    /// Each tensor, with the places of its inputs. The last is the result.
    steps: Vec<(Tensor, Vec<usize>)>,
    places: HashMap<u64, usize>,
}

impl Trace {
    pub fn new(request: Request, size @ [height, width]: [usize; 2]) -> Result<Self> {
        let Request { stage, generator, options, seed, .. } = request;
        let channels = match generator.inputs {
            Inputs::Image(channels) => channels,
            _ => generator.channels,
        };
        let image = |_| Tensor::from_fn([channels, height, width], |_, _| 0.0).named(IMAGE);
        let images = generator.input_parts.clone().map(image).collect();
        let sample = SampleRequest::of_tensors([Seed::new(seed)].into(), images).with(options);
        let mut trace = Self { size, steps: Vec::new(), places: HashMap::new() };
        // Detaching computes nothing, and makes the result the last step.
        for_any_size(|| trace.add(&stage.exported(&sample, size).detach()))?;
        Ok(trace)
    }

    /// A network refuses a size by panicking, as it does for any shapes that do not match.
    pub fn unless_refused(request: Request, size: [usize; 2]) -> Option<Self> {
        let hook = panic::take_hook();
        panic::set_hook(Box::new(|_| {}));
        let traced = panic::catch_unwind(AssertUnwindSafe(|| Self::new(request, size)));
        panic::set_hook(hook);
        traced.ok()?.ok().filter(|trace| trace.node(trace.len() - 1).dims[2..] == size)
    }

    fn add(&mut self, result: &Tensor) -> Result<()> {
        for tensor in ancestors([result], &|own| self.places.contains_key(&own.id)) {
            let own = node(tensor);
            let place = match &own.op {
                _ if self.places.contains_key(&own.id) => continue,
                Op::Iterate { count, body } => {
                    let last =
                        (0..*count).try_fold(own.inputs[0].clone(), |state, iteration| {
                            let next = body(iteration, &state);
                            self.add(&next).map(|()| next)
                        })?;
                    self.places[&node(&last).id]
                }
                _ => {
                    let inputs = own.inputs.iter().map(|input| self.places[&node(input).id]);
                    self.steps.push((tensor.clone(), inputs.collect()));
                    self.steps.len() - 1
                }
            };
            self.places.insert(own.id, place);
        }
        if self.len() > MOST_OPERATIONS {
            return Err(bad_input!(
                "with its loops unrolled, this generator has over {MOST_OPERATIONS} operations; sample in fewer steps, or choose --format safetensors"
            ));
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn node(&self, place: usize) -> &Node {
        node(&self.steps[place].0)
    }

    pub fn inputs(&self, place: usize) -> &[usize] {
        &self.steps[place].1
    }

    /// Whether the two differ only in their dimensions, and in what follows from those.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = |place: usize| {
            let (a, b) = (self.node(place), other.node(place));
            (self.inputs(place), a.dims[0]) == (other.inputs(place), b.dims[0])
                && match (&a.op, &b.op) {
                    (Op::Param(a), Op::Param(b)) => a.name == b.name,
                    (Op::Shift(a), Op::Shift(b)) => a == b,
                    (Op::WeightedSum(a, b), Op::WeightedSum(c, d)) => (a, b) == (c, d),
                    (Op::Filter(a), Op::Filter(b)) => {
                        (a.taps, a.up, a.down, a.padding) == (b.taps, b.up, b.down, b.padding)
                    }
                    (Op::Resample(a), Op::Resample(b)) => {
                        (a.stride, a.taps, a.margin) == (b.stride, b.taps, b.margin)
                    }
                    (a, b) => std::mem::discriminant(a) == std::mem::discriminant(b),
                }
        };
        self.len() == other.len() && (0..self.len()).all(is_same)
    }
}
