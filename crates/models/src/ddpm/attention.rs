//! Attention between all pixels: in full at the smallest size, and in its linear form elsewhere.

use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d};
use gantrain_graph::{Init, Tensor};

use super::blocks::Norm;
use super::settings::{Model, Variant};

/// Learned positions that come before the pixels, among the keys and the values.
const MEMORIES: usize = 4;

pub struct Attention {
    norm: Norm,
    to_qkv: Conv2d,
    memory: Option<Tensor>,
    output: Conv2d,
    /// The norm after the output layer, which only the linear form has.
    output_norm: Option<Norm>,
    heads: usize,
    head_size: usize,
}

impl Attention {
    pub fn new(model: &Model, width: usize, is_full: bool, vb: VarBuilder) -> Self {
        let &Model { attention_heads: heads, attention_head_size: head_size, .. } = model;
        let [rows, columns] = if is_full { [MEMORIES, head_size] } else { [head_size, MEMORIES] };
        let has_memory = model.variant == Variant::RmsNorm;
        let [of_norm, vb] =
            if has_memory { [vb.clone(), vb] } else { [vb.pp("fn"), vb.pp("fn.fn")] };
        let memory = has_memory
            .then(|| vb.get(&[2, heads, rows, columns], "mem_kv", Init::Normal(0.0, 1.0)));
        let output = vb.pp(if is_full { "to_out" } else { "to_out.0" });
        Self {
            norm: Norm::of_pixels(model, width, of_norm.pp("norm")),
            to_qkv: conv2d(width, 3 * heads * head_size, 1).bias(false).build(vb.pp("to_qkv")),
            memory: memory.map(|own| if is_full { own.transpose() } else { own }),
            output: conv2d(heads * head_size, width, 1).build(output),
            output_norm: (!is_full).then(|| Norm::of_pixels(model, width, vb.pp("to_out.1"))),
            heads,
            head_size,
        }
    }
}

/// The output leaves out the residual sum.
impl Module for Attention {
    fn forward(&self, x: &Tensor) -> Tensor {
        let [_, height, width] = x.shape();
        let inner = self.heads * self.head_size;
        let qkv = x.apply(&self.norm).apply(&self.to_qkv);
        let third = |i: usize| {
            let projected = qkv.narrow(1, i * inner..(i + 1) * inner);
            projected.reshape([self.heads, self.head_size, height * width]) // [head, feature, position]
        };
        let queries = third(0);
        let [keys, values] = [0, 1].map(|i| match &self.memory {
            Some(memory) => Tensor::cat(&[&memory.narrow(0, i..i + 1), &third(i + 1)], 3),
            None => third(i + 1),
        });
        let scale = (self.head_size as f64).sqrt().recip();
        let attended = if self.output_norm.is_some() {
            // The 2022 network also divides the values by their number.
            let count = if self.memory.is_some() { 1 } else { height * width };
            let context = values.matmul(&keys.softmax(3).transpose()) * (scale / count as f64);
            context.matmul(&queries.softmax(2))
        } else {
            let shares = (queries.transpose().matmul(&keys) * scale).softmax(3);
            values.matmul(&shares.transpose())
        };
        attended.reshape([inner, height, width]).apply(&self.output).apply(&self.output_norm)
    }
}
