//! Turns a generator's graph of operations into an ONNX model.
//!
//! A graph has fixed shapes. To free the image size, the generator is traced at several sizes, and
//! each dimension is matched with an earlier one that has the same values in all of them.

mod builder;
mod ports;
mod sizes;
mod trace;
mod translate;

use std::collections::HashMap;
use std::io::Write;

use anyhow::Result;
use gantrain_graph::Param;
use gantrain_host::error::bad_input;
use gantrain_recipe::{GeneratorInfo, SampleOptions, Stage};

pub use builder::SIGNATURE;
use builder::{Builder, Value};
pub use ports::{Example, Port, example};
use trace::Trace;
use translate::Translation;

/// Writes a weight's values as little-endian f32.
pub type WriteWeight<'w> = &'w mut dyn FnMut(&Param, &mut dyn Write) -> Result<()>;

/// What to export.
#[derive(Clone, Copy)]
pub struct Request<'r> {
    pub stage: &'r dyn Stage,
    pub generator: &'r GeneratorInfo,
    pub options: &'r SampleOptions,
    /// Dropout keeps the masks of this seed.
    pub seed: u64,
    pub has_dropout: bool,
}

pub struct Model {
    builder: Builder,
    result: Value,
    pub inputs: Vec<Port>,
    pub output: Port,
    /// What the image's sides must be multiples of, unless they are fixed.
    pub size_multiple: Option<usize>,
}

impl Model {
    /// The model with the freest image size that the generator allows.
    pub fn new(request: Request) -> Result<Self> {
        let base @ [height, width] = request.base_size();
        // One side of each is odd, so that a network that pads its input does so in all of them. A side
        // just past a large power of two shows the multiple that it pads to.
        let any = [
            [(1 << 12) + 1, 3 << 12],
            [2 << 12, (1 << 12) + 1],
            [(5 * height + 2) | 1, 7 * width + 6],
            [3 * height + 4102, (2 * width + 9000) | 1],
        ];
        let multiples = [[2, 3], [3, 2], [5, 7], [11, 4]].map(|[a, b]| [a * height, b * width]);
        let free = [(true, any), (false, multiples)];
        let is_step =
            |step: &usize| Trace::unless_refused(request, base.map(|side| side + step)).is_some();
        let free = free.into_iter().find_map(|(is_any, sizes)| {
            let traces = sizes.iter().map(|&size| Trace::unless_refused(request, size));
            let traces = traces.collect::<Option<Vec<_>>>()?;
            let mut steps = (0..=height.ilog2()).map(|power| 1 << power);
            let step = if is_any { 1 } else { steps.find(is_step).unwrap_or(height.max(width)) };
            Self::of(request, &traces, Some(step)).ok()
        });
        free.map_or_else(|| Self::of(request, &[Trace::new(request, base)?], None), Ok)
    }

    fn of(request: Request, traces: &[Trace], size_multiple: Option<usize>) -> Result<Self> {
        let builder = Builder::default();
        let (inputs, output) = ports::find(request, traces)?;
        if inputs.is_empty() {
            return Err(bad_input!(
                "this generator takes no noise and no image, so it cannot be exported as ONNX; choose --format safetensors"
            ));
        }
        let result = Translation::new(&builder, traces, &inputs, request.has_dropout).run()?;
        Ok(Self { builder, result, inputs, output, size_multiple })
    }

    pub fn write(
        &self,
        file: &mut dyn Write,
        metadata: &HashMap<String, String>,
        write_weight: WriteWeight,
    ) -> Result<()> {
        let ports = (&self.inputs[..], &self.output);
        self.builder.write(file, ports, self.result, metadata, write_weight)
    }
}

impl Request<'_> {
    fn base_size(self) -> [usize; 2] {
        self.stage.example().shape.size
    }
}
