//! A model's inputs and its output.

use std::fmt;

use anyhow::{Result, ensure};
use gantrain_graph::ir::{Input, Node, Op};

use crate::Request;
use crate::trace::{IMAGE, Trace};

/// So many values of an input tell whether it depends on the seed.
const COMPARED: usize = 1 << 12;

#[derive(Clone, PartialEq)]
pub enum Dimension {
    Fixed(usize),
    Free(String),
}

pub struct Port {
    pub name: String,
    /// Without the batch. A vector has one, and an index none.
    pub(crate) shape: Vec<Dimension>,
    pub(crate) is_index: bool,
    /// Its step in the trace.
    pub(crate) place: usize,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}[batch", self.name, if self.is_index { "int64" } else { "float32" })?;
        for dimension in &self.shape {
            match dimension {
                Dimension::Fixed(len) => write!(f, ", {len}")?,
                Dimension::Free(name) => write!(f, ", {name}")?,
            }
        }
        write!(f, "]")
    }
}

/// One value of the first sample.
pub fn element(own: &Node, index: usize) -> f64 {
    match &own.op {
        Op::Input(Input::Elements(element)) => element(0, index),
        Op::Input(Input::Normal(key)) => key.at(0).at(index).normal(),
        _ => unreachable!("only values that a recipe makes up are read"),
    }
}

/// The inputs are the images, the indices, and whatever depends on the seed. The rest are constants.
pub fn find(request: Request, traces: &[Trace]) -> Result<(Vec<Port>, Port)> {
    let trace = &traces[0];
    ensure!(traces.iter().all(|other| trace.is_like(other)), "its layers depend on the size");
    let reseeded = Trace::new(Request { seed: request.seed ^ 1, ..request }, trace.size)?;
    let is_comparable = trace.is_like(&reseeded);
    let name_of = |place: usize| {
        let own = trace.node(place);
        let varies = || {
            let differs = |index| element(own, index) != element(reseeded.node(place), index);
            !is_comparable || (0..own.elements().min(COMPARED)).any(differs)
        };
        match &own.op {
            Op::Input(Input::Lookup(lookup)) => Some(own.name.get().unwrap_or(lookup.name)),
            Op::Input(Input::Normal(_)) => own.name.get().or(Some("noise")),
            Op::Input(Input::Elements(_)) => {
                own.name.get().or_else(|| varies().then_some("latent"))
            }
            _ => None,
        }
    };
    let named = Vec::from_iter((0..trace.len()).filter_map(|place| Some((place, name_of(place)?))));
    let inputs = named.iter().map(|&(place, name)| {
        let namesakes = Vec::from_iter(named.iter().filter(|other| other.1 == name));
        match namesakes.iter().position(|other| other.0 == place) {
            Some(number) if namesakes.len() > 1 => port(traces, place, format!("{name}_{number}")),
            _ => port(traces, place, name.to_owned()),
        }
    });
    Ok((inputs.collect(), port(traces, trace.len() - 1, "output".to_owned())))
}

fn port(traces: &[Trace], place: usize, name: String) -> Port {
    let dimension = |axis: usize| {
        let lens = || traces.iter().map(|trace| trace.node(place).dims[axis]);
        let first = traces[0].node(place).dims[axis];
        let is_side = |side: usize| lens().eq(traces.iter().map(|trace| trace.size[side]));
        match [0, 1].into_iter().find(|&side| is_side(side)) {
            _ if lens().all(|len| len == first) => Dimension::Fixed(first),
            Some(side) => Dimension::Free(["height", "width"][side].to_owned()),
            None => Dimension::Free(format!("{name}_axis_{axis}")),
        }
    };
    let op = &traces[0].node(place).op;
    let is_index = matches!(op, Op::Input(Input::Lookup(_)));
    let mut shape = Vec::from_iter((1..4).map(dimension));
    if is_index {
        shape.clear();
    } else if matches!(op, Op::Input(_)) && shape[1..].iter().all(|own| *own == Dimension::Fixed(1))
    {
        shape.truncate(1);
    }
    Port { name, shape, is_index, place }
}

/// The values of one input for several seeds.
pub struct Example {
    pub name: String,
    pub shape: Vec<usize>,
    pub is_index: bool,
    /// Little-endian i64 or f32.
    pub bytes: Vec<u8>,
}

/// The inputs besides images that `gantrain sample` would use for `count` seeds.
pub fn example(request: Request, count: u64) -> Result<Vec<Example>> {
    let size = request.base_size();
    let first = [Trace::new(request, size)?];
    let mut examples = Vec::new();
    let traces = (0..count).map(|own| Request { seed: request.seed.wrapping_add(own), ..request });
    let mut traces = traces.map(|own| Trace::new(own, size)).collect::<Result<Vec<_>>>()?;
    // A generator that picks its layers by the seed has been exported for the first one.
    if !traces.iter().all(|trace| trace.is_like(&first[0])) {
        traces.truncate(1);
    }
    for Port { name, shape, is_index, place } in find(request, &first)?.0 {
        if first[0].node(place).name.get() == Some(IMAGE) {
            continue;
        }
        let mut bytes = Vec::new();
        for own in traces.iter().map(|trace| trace.node(place)) {
            match &own.op {
                Op::Input(Input::Lookup(lookup)) => {
                    bytes.extend(((lookup.row)(0) as i64).to_le_bytes())
                }
                _ => bytes.extend(
                    (0..own.elements()).flat_map(|at| (element(own, at) as f32).to_le_bytes()),
                ),
            }
        }
        let shape = [&[traces.len()], &first[0].node(place).dims[1..][..shape.len()]].concat();
        examples.push(Example { name, shape, is_index, bytes });
    }
    Ok(examples)
}
