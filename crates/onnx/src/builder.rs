//! ONNX's nodes and tensors, and the protocol buffer that holds them. The numbers of the fields are
//! from `onnx.proto`.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;

use anyhow::Result;
use gantrain_graph::Param;
use gantrain_host::error::bad_input;
use gantrain_host::protobuf::Message;
use gantrain_host::size::Size;

use crate::WriteWeight;
use crate::ports::{Dimension, Port};

/// How every model of ours starts: IR version 8, and the producer's name.
pub const SIGNATURE: &str = "\x08\x08\x12\x08gantrain";
/// The first that has bitwise operators, which dropout needs.
const OPSET: i64 = 18;
/// Protocol buffers can be no larger.
const LARGEST_FILE: u64 = i32::MAX as u64;

pub const FLOAT: i64 = 1;
pub const INT64: i64 = 7;
pub const UINT64: i64 = 13;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value(usize);

pub enum Attribute<'a> {
    Float(f64),
    Int(i64),
    Ints(&'a [usize]),
    Text(&'a str),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Constant {
    kind: i64,
    dims: Vec<usize>,
    bytes: Vec<u8>,
}

enum Source {
    Input(String),
    Weight(Param),
    Constant(Constant),
    Node { op: &'static str, inputs: Vec<Value>, attributes: Message },
}

/// Its methods take `&self`, so that calls can nest as the formula does.
#[derive(Default)]
pub struct Builder {
    sources: RefCell<Vec<Source>>,
    constants: RefCell<HashMap<Constant, Value>>,
    weights: RefCell<HashMap<String, Value>>,
}

impl Builder {
    fn add(&self, source: Source) -> Value {
        let mut sources = self.sources.borrow_mut();
        sources.push(source);
        Value(sources.len() - 1)
    }

    pub fn input(&self, name: &str) -> Value {
        self.add(Source::Input(name.to_owned()))
    }

    pub fn weight(&self, param: &Param) -> Value {
        let mut weights = self.weights.borrow_mut();
        *weights
            .entry(param.name.to_string())
            .or_insert_with(|| self.add(Source::Weight(param.clone())))
    }

    fn constant(&self, kind: i64, dims: &[usize], bytes: Vec<u8>) -> Value {
        let constant = Constant { kind, dims: dims.to_vec(), bytes };
        let mut constants = self.constants.borrow_mut();
        *constants.entry(constant.clone()).or_insert_with(|| self.add(Source::Constant(constant)))
    }

    pub fn floats(&self, dims: &[usize], values: impl IntoIterator<Item = f64>) -> Value {
        self.constant(
            FLOAT,
            dims,
            values.into_iter().flat_map(|own| (own as f32).to_le_bytes()).collect(),
        )
    }

    pub fn float(&self, value: f64) -> Value {
        self.floats(&[], [value])
    }

    pub fn ints(&self, values: &[i64]) -> Value {
        self.constant(
            INT64,
            &[values.len()],
            values.iter().flat_map(|own| own.to_le_bytes()).collect(),
        )
    }

    /// A vector of one element, as a dimension of a shape is.
    pub fn int(&self, value: usize) -> Value {
        self.ints(&[value as i64])
    }

    pub fn op(&self, op: &'static str, inputs: &[Value]) -> Value {
        self.op_with(op, inputs, &[])
    }

    pub fn op_with(
        &self,
        op: &'static str,
        inputs: &[Value],
        attributes: &[(&str, Attribute)],
    ) -> Value {
        let attributes = attributes.iter().fold(Message::default(), |node, (name, value)| {
            let named = Message::default().text(1, name);
            let (attribute, kind) = match *value {
                Attribute::Float(number) => (named.float(2, number as f32), 1),
                Attribute::Int(number) => (named.integer(3, number), 2),
                Attribute::Text(text) => (named.text(4, text), 3),
                Attribute::Ints(list) => {
                    (list.iter().fold(named, |named, &own| named.integer(8, own as i64)), 7)
                }
            };
            node.message(5, &attribute.integer(20, kind))
        });
        self.add(Source::Node { op, inputs: inputs.to_vec(), attributes })
    }

    pub fn cast(&self, value: Value, kind: i64) -> Value {
        self.op_with("Cast", &[value], &[("to", Attribute::Int(kind))])
    }

    pub fn concat(&self, values: &[Value], axis: usize) -> Value {
        self.op_with("Concat", values, &[("axis", Attribute::Int(axis as i64))])
    }

    /// One dimension of a tensor.
    pub fn len(&self, tensor: Value, axis: usize) -> Value {
        let [start, end] = [axis, axis + 1].map(|own| Attribute::Int(own as i64));
        self.op_with("Shape", &[tensor], &[("start", start), ("end", end)])
    }

    /// 0, 1, 2 and so on, up to a dimension.
    pub fn range(&self, len: Value) -> Value {
        let bounds = [self.int(0), len, self.int(1)].map(|own| self.op("Squeeze", &[own]));
        self.op("Range", &bounds)
    }

    /// Writes what `result` needs, and streams the weights.
    pub fn write(
        &self,
        file: &mut dyn Write,
        (inputs, output): (&[Port], &Port),
        result: Value,
        metadata: &HashMap<String, String>,
        write_weight: WriteWeight,
    ) -> Result<()> {
        let sources = self.sources.borrow();
        let mut is_needed = vec![false; sources.len()];
        is_needed[result.0] = true;
        for (index, source) in sources.iter().enumerate().rev() {
            if let (true, Source::Node { inputs, .. }) = (is_needed[index], source) {
                inputs.iter().for_each(|input| is_needed[input.0] = true);
            }
        }
        let name = |Value(index): Value| match &sources[index] {
            _ if index == result.0 => output.name.clone(),
            Source::Input(name) => name.clone(),
            Source::Weight(param) => param.name.to_string(),
            Source::Constant(_) => format!("constant_{index}"),
            Source::Node { op, .. } => format!("{op}_{index}"),
        };

        let mut graph = Message::default().text(2, "generator").message(12, &value_info(output));
        graph = inputs.iter().fold(graph, |graph, port| graph.message(11, &value_info(port)));
        let mut weights = Vec::new();
        for (index, source) in sources.iter().enumerate().filter(|own| is_needed[own.0]) {
            let own = name(Value(index));
            match source {
                Source::Input(_) => {}
                Source::Weight(param) => {
                    let len = (size_of::<f32>() * param.dims.iter().product::<usize>()) as u64;
                    let start = tensor(&own, FLOAT, &param.dims, len);
                    weights.push((Message::default().open_message(5, &start, len), param, len));
                }
                Source::Constant(Constant { kind, dims, bytes }) => {
                    let mut whole = tensor(&own, *kind, dims, bytes.len() as u64);
                    whole.0.extend(bytes);
                    graph = graph.message(5, &whole);
                }
                Source::Node { op, inputs, attributes } => {
                    let node = inputs
                        .iter()
                        .fold(attributes.clone(), |node, &input| node.text(1, &name(input)));
                    graph = graph.message(1, &node.text(2, &own).text(3, &own).text(4, op));
                }
            }
        }

        let mut model = Message(SIGNATURE.into())
            .text(3, env!("CARGO_PKG_VERSION"))
            .message(8, &Message::default().text(1, "").integer(2, OPSET));
        for (key, value) in BTreeMap::from_iter(metadata) {
            model = model.message(14, &Message::default().text(1, key).text(2, value));
        }
        let rest = weights.iter().map(|(start, _, len)| start.0.len() as u64 + len).sum();
        let Message(start) = model.open_message(7, &graph, rest);
        if start.len() as u64 + rest > LARGEST_FILE {
            return Err(bad_input!(
                "the weights take {}, and an ONNX file holds at most 2 GiB; choose --format safetensors",
                Size(rest)
            ));
        }
        file.write_all(&start)?;
        weights.iter().try_for_each(|(Message(start), param, _)| {
            file.write_all(start)?;
            write_weight(param, file)
        })
    }
}

/// A `TensorProto` up to its `len` bytes of values.
fn tensor(name: &str, kind: i64, dims: &[usize], len: u64) -> Message {
    let shaped = dims.iter().fold(Message::default(), |own, &dim| own.integer(1, dim as i64));
    shaped.integer(2, kind).text(8, name).header(9, len)
}

fn value_info(Port { name, shape, is_index, .. }: &Port) -> Message {
    let batch = Dimension::Free("batch".to_owned());
    let shape = [&batch].into_iter().chain(shape).fold(Message::default(), |shape, dimension| {
        let dimension = match dimension {
            Dimension::Fixed(len) => Message::default().integer(1, *len as i64),
            Dimension::Free(name) => Message::default().text(2, name),
        };
        shape.message(1, &dimension)
    });
    let tensor =
        Message::default().integer(1, if *is_index { INT64 } else { FLOAT }).message(2, &shape);
    Message::default().text(1, name).message(2, &Message::default().message(1, &tensor))
}
