//! Each operation in ONNX's terms. Every tensor keeps its four dimensions.

use std::f64::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use gantrain_graph::ir::{
    ADAIN_EPSILON, ADAIN_LEAST_VARIANCE, Activation, Fir, Function, Input, Node, Op, Resampling,
    SpectralNorm, UnaryOp,
};
use gantrain_host::error::bad_input;
use gantrain_host::random::{GOLDEN_GAMMA, MIXERS, RngKey, bits_of};

use crate::builder::Attribute::{Float, Int, Ints, Text};
use crate::builder::{Builder, FLOAT, INT64, UINT64, Value};
use crate::ports::{Port, element};
use crate::sizes::{Lens, Sizes};
use crate::trace::Trace;

pub struct Translation<'t> {
    b: &'t Builder,
    traces: &'t [Trace],
    /// Each input's step, and its value.
    inputs: Vec<(usize, Value)>,
    batch: Value,
    has_dropout: bool,
    sizes: Sizes<'t>,
}

impl<'t> Translation<'t> {
    pub fn new(b: &'t Builder, traces: &'t [Trace], ports: &[Port], has_dropout: bool) -> Self {
        let input = |port: &Port| match (b.input(&port.name), port.shape.len()) {
            (vector, 1) => (port.place, b.op("Unsqueeze", &[vector, b.ints(&[2, 3])])),
            (other, _) => (port.place, other),
        };
        let inputs = Vec::from_iter(ports.iter().map(input));
        Self { b, traces, batch: b.len(inputs[0].1, 0), inputs, has_dropout, sizes: Sizes::new(b) }
    }

    pub fn run(mut self) -> Result<Value> {
        let mut values = Vec::new();
        for place in 0..self.traces[0].len() {
            let inputs =
                Vec::from_iter(self.traces[0].inputs(place).iter().map(|&own| values[own]));
            let value = self.translate(place, &inputs)?;
            (1..4).for_each(|axis| self.sizes.note(self.lens(place, axis), value, axis));
            values.push(value);
        }
        Ok(self.b.op("Identity", &values[values.len() - 1..]))
    }

    fn across<T>(&self, place: usize, read: impl Fn(&Node) -> T) -> Vec<T> {
        self.traces.iter().map(|trace| read(trace.node(place))).collect()
    }

    fn lens(&self, place: usize, axis: usize) -> Lens {
        self.across(place, |own| own.dims[axis])
    }

    fn shape(&self, place: usize) -> Result<Value> {
        let own = self.traces[0].node(place);
        let rows = self.b.int(own.dims[0]);
        let mut dims =
            vec![if own.is_shared { rows } else { self.b.op("Mul", &[self.batch, rows]) }];
        for axis in 1..4 {
            dims.push(self.sizes.of(&self.lens(place, axis))?);
        }
        Ok(self.b.concat(&dims, 0))
    }

    fn translate(&self, place: usize, inputs: &[Value]) -> Result<Value> {
        let (b, trace) = (self.b, &self.traces[0]);
        let own = trace.node(place);
        let Some(&x) = inputs.first() else { return self.leaf(place) };
        let input = |index: usize| trace.node(trace.inputs(place)[index]);
        let scaled =
            |x, factor: f64| if factor == 1.0 { x } else { b.op("Mul", &[x, b.float(factor)]) };
        let shifted = |x, offset: f64| b.op("Add", &[x, b.float(offset)]);
        let mean = |x, axes: &[i64]| b.op("ReduceMean", &[x, b.ints(axes)]);
        let transposed = |x| b.op_with("Transpose", &[x], &[("perm", Ints(&[0, 1, 3, 2]))]);
        let affine = |x, parts: &[Value]| {
            parts.iter().zip(["Mul", "Add"]).fold(x, |x, (&part, op)| b.op(op, &[x, part]))
        };
        Ok(match own.op {
            Op::SpectralNorm(ref norm) => self.spectral_norm(x, norm),
            Op::Conv { config, scale, is_transposed } => {
                let (kernel, stride, margin) = (input(1).dims[2], config.stride, config.padding);
                let edges =
                    b.ints(&[0, 0, margin, margin, 0, 0, margin, margin].map(|own| own as i64));
                let (x, pads) = match config.reflects && margin > 0 {
                    true => (b.op_with("Pad", &[x, edges], &[("mode", Text("reflect"))]), [0; 4]),
                    false => (x, [margin; 4]),
                };
                let bias = inputs.get(2).map(|&bias| b.op("Reshape", &[bias, b.ints(&[-1])]));
                let operands =
                    Vec::from_iter([x, scaled(inputs[1], scale)].into_iter().chain(bias));
                let [kernel_shape, strides] = [[kernel; 2], [stride; 2]];
                let mut attributes = vec![
                    ("kernel_shape", Ints(&kernel_shape)),
                    ("strides", Ints(&strides)),
                    ("pads", Ints(&pads)),
                ];
                if !is_transposed {
                    return Ok(b.op_with("Conv", &operands, &attributes));
                }
                let extra =
                    [own.dims[2] + 2 * margin - (input(0).dims[2] - 1) * stride - kernel; 2];
                attributes.push(("output_padding", Ints(&extra)));
                b.op_with("ConvTranspose", &operands, &attributes)
            }
            Op::LeakyRelu(0.0) => b.op("Relu", &[x]),
            Op::LeakyRelu(slope) => b.op_with("LeakyRelu", &[x], &[("alpha", Float(slope))]),
            Op::BiasAct { activation: Activation { slope, gain, limit }, has_noise, has_scale } => {
                let (noise, rest) = inputs[1..].split_at(2 * usize::from(has_noise));
                let (scale, bias) = rest.split_at(usize::from(has_scale));
                let noise = has_noise.then(|| b.op("Mul", noise));
                let sum = noise
                    .iter()
                    .chain(bias)
                    .fold(affine(x, scale), |x, &term| b.op("Add", &[x, term]));
                let y = scaled(b.op_with("LeakyRelu", &[sum], &[("alpha", Float(slope))]), gain);
                if limit.is_finite() {
                    self.unary(y, UnaryOp::Function(Function::Clamp(-limit, limit)))
                } else {
                    y
                }
            }
            Op::Unary(op) => self.unary(x, op),
            Op::Scale(_) => {
                let factor = |own: &Node| if let Op::Scale(factor) = own.op { factor } else { 1.0 };
                b.op("Mul", &[x, self.sizes.factor(&self.across(place, factor))?])
            }
            Op::Shift(offset) => shifted(x, offset),
            Op::WeightedSum(first, second) => {
                b.op("Add", &[scaled(x, first), scaled(inputs[1], second)])
            }
            Op::Mul => b.op("Mul", inputs),
            Op::ScaleShift { has_scale: true } => affine(x, &inputs[1..]),
            Op::ScaleShift { has_scale: false } => b.op("Add", inputs),
            Op::Dropout { probability, key } if self.has_dropout => {
                self.dropout(x, probability, key)
            }
            Op::Dropout { .. } | Op::Detach => x,
            Op::Cat(axis) => b.concat(inputs, axis as usize),
            Op::Narrow(axis, _) => {
                let start =
                    |own: &Node| if let Op::Narrow(_, range) = &own.op { range.start } else { 0 };
                let start = self.sizes.of(&self.across(place, start))?;
                let end = b.op("Add", &[start, self.sizes.of(&self.lens(place, axis as usize))?]);
                b.op("Slice", &[x, start, end, b.int(axis as usize)])
            }
            Op::Reshape => b.op("Reshape", &[x, self.shape(place)?]),
            Op::Broadcast => b.op("Expand", &[x, self.shape(place)?]),
            Op::Transpose => transposed(x),
            Op::Upsample2x => {
                let inputs = [x, b.floats(&[0], []), b.floats(&[4], [1.0, 1.0, 2.0, 2.0])];
                let mapping = ("coordinate_transformation_mode", Text("asymmetric"));
                b.op_with("Resize", &inputs, &[mapping, ("nearest_mode", Text("floor"))])
            }
            Op::AvgPool2x => self.average_pool(x, 2, 2),
            Op::Resample(resampling) => self.resample(place, x, resampling)?,
            Op::Filter(ref fir) => self.filter(place, x, fir)?,
            Op::Warp => return Err(unsupported("warp_affine")),
            Op::Matmul { transposed: flags } => b.op(
                "MatMul",
                &[0, 1].map(|own| if flags[own] { transposed(inputs[own]) } else { inputs[own] }),
            ),
            Op::Softmax(axis) => b.op_with("Softmax", &[x], &[("axis", Int(axis as i64))]),
            Op::OneHotArgmax => {
                let largest = b.op_with("ArgMax", &[x], &[("axis", Int(3))]);
                b.cast(b.op("Equal", &[largest, b.range(b.len(x, 3))]), FLOAT)
            }
            Op::SpatialMean => b.op("GlobalAveragePool", &[x]),
            Op::SpatialVariance => {
                let centered = b.op("Sub", inputs);
                b.op("GlobalAveragePool", &[b.op("Mul", &[centered; 2])])
            }
            Op::Normalize { epsilon } => {
                let inverse = self.unary(inputs[2], UnaryOp::Function(Function::Rsqrt(epsilon)));
                let scale =
                    inputs.get(3).map_or(inverse, |&weight| b.op("Mul", &[inverse, weight]));
                let parts = Vec::from_iter([scale].into_iter().chain(inputs.get(4).copied()));
                affine(b.op("Sub", &inputs[..2]), &parts)
            }
            Op::AdaIn => {
                let count = b.cast(b.op("Mul", &[b.len(x, 2), b.len(x, 3)]), FLOAT);
                let fewer = b.op("Max", &[shifted(count, -1.0), b.float(1.0)]);
                let variance = b.op("Mul", &[inputs[2], b.op("Div", &[count, fewer])]);
                let deviation = b.op("Sqrt", &[shifted(variance, ADAIN_LEAST_VARIANCE)]);
                let scale = b.op("Div", &[inputs[3], shifted(deviation, ADAIN_EPSILON)]);
                affine(b.op("Sub", &inputs[..2]), &[scale, inputs[4]])
            }
            Op::PixelNorm { epsilon } => {
                let squares = mean(b.op("Mul", &[x; 2]), &[1]);
                b.op("Div", &[x, b.op("Sqrt", &[shifted(squares, epsilon)])])
            }
            Op::SquaredNorm => b.op("ReduceSumSquare", &[x, b.ints(&[2, 3])]),
            Op::BatchMean => mean(x, &[0]),
            Op::CrossEntropy => return Err(unsupported("cross_entropy")),
            Op::MinibatchStddev { .. } => return Err(unsupported("minibatch stddev")),
            Op::Grad => return Err(unsupported("grad")),
            Op::RunningMean { .. } | Op::ImagePool(_) => {
                return Err(unsupported("a layer for training"));
            }
            Op::Input(_) | Op::Param(_) | Op::Placeholder | Op::Iterate { .. } => {
                unreachable!("these have no inputs, or are unrolled")
            }
        })
    }

    fn leaf(&self, place: usize) -> Result<Value> {
        let (b, own) = (self.b, self.traces[0].node(place));
        let input = self.inputs.iter().find(|input| input.0 == place).map(|input| input.1);
        Ok(match (&own.op, input) {
            (Op::Param(param), _) => b.weight(param),
            (Op::Input(Input::Lookup(lookup)), Some(indices)) => {
                let (dims, len) = ([&[lookup.rows], &own.dims[1..]].concat(), own.elements());
                let values = (0..lookup.rows * len).map(|at| (lookup.element)(at / len, at % len));
                b.op("Gather", &[b.floats(&dims, values), indices])
            }
            (_, Some(input)) => input,
            (Op::Input(Input::Elements(_)), None) => {
                let dims = self.across(place, |own| own.dims);
                anyhow::ensure!(
                    dims.iter().all(|other| *other == own.dims),
                    "a constant has a free size"
                );
                let values = (0..own.elements()).map(|index| element(own, index));
                b.op("Expand", &[b.floats(&own.dims, values), self.shape(place)?])
            }
            _ => return Err(unsupported("an image of its own")),
        })
    }

    fn unary(&self, x: Value, op: UnaryOp) -> Value {
        let b = self.b;
        let plain = |op| b.op(op, &[x]);
        match op {
            UnaryOp::Abs => plain("Abs"),
            UnaryOp::Sigmoid => plain("Sigmoid"),
            UnaryOp::Silu => b.op("Mul", &[x, plain("Sigmoid")]),
            UnaryOp::Square => b.op("Mul", &[x; 2]),
            UnaryOp::Tanh => plain("Tanh"),
            UnaryOp::Function(Function::Gelu) => {
                let error = b.op("Erf", &[b.op("Mul", &[x, b.float(FRAC_1_SQRT_2)])]);
                b.op("Mul", &[b.op("Mul", &[x, b.op("Add", &[error, b.float(1.0)])]), b.float(0.5)])
            }
            UnaryOp::Function(Function::Softplus) => plain("Softplus"),
            UnaryOp::Function(Function::Sqrt) => plain("Sqrt"),
            UnaryOp::Function(Function::Rsqrt(epsilon)) => {
                b.op("Reciprocal", &[b.op("Sqrt", &[b.op("Add", &[x, b.float(epsilon)])])])
            }
            UnaryOp::Function(Function::Sign) => plain("Sign"),
            UnaryOp::Function(Function::Exp) => plain("Exp"),
            UnaryOp::Function(Function::Log) => plain("Log"),
            UnaryOp::Function(Function::Reciprocal) => plain("Reciprocal"),
            UnaryOp::Function(Function::Clamp(min, max)) => {
                b.op("Clip", &[x, b.float(min), b.float(max)])
            }
        }
    }

    /// Runtimes fold this into a constant.
    fn spectral_norm(&self, weight: Value, norm: &SpectralNorm) -> Value {
        let b = self.b;
        let swapped = |x| b.op_with("Transpose", &[x], &[("perm", Ints(&[1, 0, 2, 3]))]);
        let outer = b.op("Mul", &[swapped(b.weight(&norm.u)), b.weight(&norm.v)]);
        let outer = if norm.is_transposed { swapped(outer) } else { outer };
        b.op("Div", &[weight, b.op("ReduceSum", &[b.op("Mul", &[weight, outer])])])
    }

    fn average_pool(&self, x: Value, taps: usize, stride: usize) -> Value {
        let attributes = [("kernel_shape", Ints(&[taps; 2])), ("strides", Ints(&[stride; 2]))];
        self.b.op_with("AveragePool", &[x], &attributes)
    }

    /// Gathers the rows and columns, since `Pad` cannot reflect further than the image is long.
    fn resample(&self, place: usize, mut x: Value, resampling: Resampling) -> Result<Value> {
        let (b, Resampling { stride, taps, margin, .. }) = (self.b, resampling);
        let is_pool = stride > 1 || taps > 1 || margin > 0;
        for axis in [2, 3] {
            let len = b.len(x, axis);
            let count = match is_pool {
                true => b.op("Add", &[len, b.int(2 * margin)]),
                false => self.sizes.of(&self.lens(place, axis))?,
            };
            let period = b.op("Sub", &[b.op("Mul", &[len, b.int(2)]), b.int(2)]);
            let period = b.op("Max", &[period, b.int(1)]);
            let places = b.op("Abs", &[b.op("Sub", &[b.range(count), b.int(margin)])]);
            let places = b.op("Mod", &[places, period]);
            let places = b.op("Min", &[places, b.op("Sub", &[period, places])]);
            x = b.op_with("Gather", &[x, places], &[("axis", Int(axis as i64))]);
        }
        Ok(if is_pool { self.average_pool(x, taps, stride) } else { x })
    }

    /// A depthwise convolution, after one that is transposed and only spreads the pixels.
    fn filter(&self, place: usize, mut x: Value, fir: &Fir) -> Result<Value> {
        let (b, &Fir { taps, len, up, down, padding, .. }) = (self.b, fir);
        let channels = self.traces[0].node(place).dims[1];
        let depthwise = |op, x, weight, stride| {
            let attributes = [("group", Int(channels as i64)), ("strides", Ints(&[stride; 2]))];
            b.op_with(op, &[x, weight], &attributes)
        };
        if up > 1 {
            x = depthwise(
                "ConvTranspose",
                x,
                b.floats(&[channels, 1, 1, 1], vec![1.0; channels]),
                up,
            );
        }
        let mut edges = vec![b.ints(&[0, 0, padding[0] as i64, padding[1] as i64, 0, 0])];
        for axis in [2, 3] {
            let span = b.op("Mul", &[self.sizes.of(&self.lens(place, axis))?, b.int(down)]);
            let more = b.ints(&[len as i64 - down as i64 - padding[axis - 2] as i64]);
            edges.push(b.op("Sub", &[b.op("Add", &[span, more]), b.len(x, axis)]));
        }
        let products = (0..channels * len * len).map(|at| taps[at / len % len] * taps[at % len]);
        let padded = b.op("Pad", &[x, b.concat(&edges, 0)]);
        Ok(depthwise("Conv", padded, b.floats(&[channels, 1, len, len], products), down))
    }

    /// Computes gantrain's own mask, which is the same for every image. The products wrap around.
    fn dropout(&self, x: Value, probability: f64, key: RngKey) -> Value {
        let b = self.b;
        let word = |bits: u64| b.ints(&[bits.cast_signed()]);
        let shifted = |z, count: u64| {
            let operands = [z, word(count)].map(|own| b.cast(own, UINT64));
            b.cast(b.op_with("BitShift", &operands, &[("direction", Text("RIGHT"))]), INT64)
        };
        let folded = |z, count| b.op("BitwiseXor", &[z, shifted(z, count)]);
        let rows = b.op("Reshape", &[x, b.concat(&[self.batch, b.ints(&[-1])], 0)]);
        let steps = b.op("Mul", &[b.range(b.len(rows, 1)), word(GOLDEN_GAMMA)]);
        let z = b.op("Add", &[steps, word(bits_of(key.at(0)).wrapping_add(GOLDEN_GAMMA))]);
        let z = b.op("Mul", &[folded(z, 30), word(MIXERS[0])]);
        let z = b.op("Mul", &[folded(z, 27), word(MIXERS[1])]);
        let least = word((probability * (1u64 << 53) as f64).ceil() as u64);
        let is_kept = b.op("GreaterOrEqual", &[shifted(folded(z, 31), 11), least]);
        let mask = b.op("Mul", &[b.cast(is_kept, FLOAT), b.float((1.0 - probability).recip())]);
        b.op("Reshape", &[b.op("Mul", &[rows, mask]), b.op("Shape", &[x])])
    }
}

fn unsupported(what: &str) -> anyhow::Error {
    bad_input!("this generator uses {what}, which has no ONNX export; choose --format safetensors")
}
