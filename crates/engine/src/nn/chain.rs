//! Writes a network with norms as a plain sequence of layers.
//!
//! Batch norm needs the whole batch, so such a network cannot be one closure over a chunk. A chain
//! puts off the layers between two norms, and runs them as one region when their output is needed.

use std::rc::Rc;

use gantrain_device::Result;

use super::{Conv, Norm, leaky_relu};
use crate::{ChunkedTensor, DualTensor, Pass, Tape};

type Layer<'a> = Rc<dyn Fn(&mut Tape<'a>, DualTensor) -> Result<DualTensor> + 'a>;

#[derive(Clone)]
pub struct Chain<'a> {
    input: ChunkedTensor,
    layers: Vec<Layer<'a>>,
}

impl From<ChunkedTensor> for Chain<'_> {
    fn from(input: ChunkedTensor) -> Self {
        Self { input, layers: Vec::new() }
    }
}

impl<'a> Chain<'a> {
    /// Appends a layer in which samples are independent.
    pub fn then(
        mut self,
        layer: impl Fn(&mut Tape<'a>, DualTensor) -> Result<DualTensor> + 'a,
    ) -> Self {
        self.layers.push(Rc::new(layer));
        self
    }

    pub fn conv(self, conv: &'a Conv) -> Self {
        self.then(|tape, x| conv.forward(tape, x))
    }

    pub fn leaky_relu(self, slope: f64) -> Self {
        self.then(move |tape, x| leaky_relu(tape, x, slope))
    }

    pub fn relu(self) -> Self {
        self.leaky_relu(0.0)
    }

    /// Runs the layers so far, and starts the next region with `norm`.
    pub fn norm(self, pass: &mut Pass<'a>, norm: &'a Norm) -> Result<Self> {
        norm.begin(self.run(pass)?, pass)
    }

    pub fn run(self, pass: &mut Pass<'a>) -> Result<ChunkedTensor> {
        let Self { input, layers } = self;
        if layers.is_empty() {
            return Ok(input);
        }
        let [output] = pass.layers([input], move |tape: &mut Tape<'a>, [x]: [DualTensor; 1]| {
            Ok([apply(&layers, tape, x)?])
        })?;
        Ok(output)
    }

    /// Runs two chains, and `merge` on their outputs, as one region.
    pub fn merge(
        self,
        pass: &mut Pass<'a>,
        other: Self,
        merge: impl Fn(&mut Tape<'a>, DualTensor, DualTensor) -> Result<DualTensor> + Clone + 'a,
    ) -> Result<Self> {
        let (first, second) = (self.layers, other.layers);
        let [output] = pass.layers(
            [self.input, other.input],
            move |tape: &mut Tape<'a>, [a, b]: [DualTensor; 2]| {
                let (a, b) = (apply(&first, tape, a)?, apply(&second, tape, b)?);
                Ok([merge(tape, a, b)?])
            },
        )?;
        Ok(output.into())
    }
}

fn apply<'a>(layers: &[Layer<'a>], tape: &mut Tape<'a>, x: DualTensor) -> Result<DualTensor> {
    layers.iter().try_fold(x, |x, layer| layer(tape, x))
}
