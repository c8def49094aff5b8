//! Attention between all pixels: in full at the smallest size, and in its linear form elsewhere.

use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d};
use gantrain_graph::{Init, Tensor};

use super::blocks::RmsNorm;
use super::settings::Model;

/// Learned positions that come before the pixels, among the keys and the values.
const MEMORIES: usize = 4;

pub struct Attention {
    norm: RmsNorm,
    to_qkv: Conv2d,
    memory: Tensor,
    output: Conv2d,
    /// The norm after the output layer, which only the linear form has.
    output_norm: Option<RmsNorm>,
    heads: usize,
    head_size: usize,
}

impl Attention {
    pub fn new(model: &Model, width: usize, is_full: bool, vb: VarBuilder) -> Self {
        let &Model { attention_heads: heads, attention_head_size: head_size, .. } = model;
        let [rows, columns] = if is_full { [MEMORIES, head_size] } else { [head_size, MEMORIES] };
        let memory = vb.get(&[2, heads, rows, columns], "mem_kv", Init::Normal(0.0, 1.0));
        let output = vb.pp(if is_full { "to_out" } else { "to_out.0" });
        Self {
            norm: RmsNorm::new(width, vb.pp("norm")),
            to_qkv: conv2d(width, 3 * heads * head_size, 1).bias(false).build(vb.pp("to_qkv")),
            memory: if is_full { memory.transpose() } else { memory },
            output: conv2d(heads * head_size, width, 1).build(output),
            output_norm: (!is_full).then(|| RmsNorm::new(width, vb.pp("to_out.1"))),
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
        let [keys, values] =
            [0, 1].map(|i| Tensor::cat(&[&self.memory.narrow(0, i..i + 1), &third(i + 1)], 3));
        let scale = (self.head_size as f64).sqrt().recip();
        let attended = if self.output_norm.is_some() {
            let context = values.matmul(&keys.softmax(3).transpose()) * scale;
            context.matmul(&queries.softmax(2))
        } else {
            let shares = (queries.transpose().matmul(&keys) * scale).softmax(3);
            values.matmul(&shares.transpose())
        };
        attended.reshape([inner, height, width]).apply(&self.output).apply(&self.output_norm)
    }
}
