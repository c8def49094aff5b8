//! Attention between all pixels: in full at the smallest size, and in its linear form elsewhere.

use gantrain_device::{Axis, MatmulArg, Result};
use gantrain_engine::nn::Conv;
use gantrain_engine::{DualTensor, Init, Param, Tape, Variable};

use super::blocks::{Builder, Norm, UNET, same_size};
use super::settings::Model;

/// Learnt positions that come before the pixels, among the keys and the values.
const MEMORIES: usize = 4;

pub struct Attention {
    norm: Norm,
    projections: Conv,
    memory: Param,
    output: Conv,
    /// Only the linear form has one.
    output_norm: Option<Norm>,
    heads: usize,
    head_size: usize,
}

impl Attention {
    pub fn new(
        builder: &mut Builder,
        model: &Model,
        name: &str,
        width: usize,
        is_full: bool,
    ) -> Self {
        let (heads, head_size) = (model.attention_heads, model.attention_head_size);
        let dims =
            if is_full { [2, heads, MEMORIES, head_size] } else { [2, heads, head_size, MEMORIES] };
        let memory =
            Param::new(format!("{UNET}{name}.mem_kv"), dims, Init::Normal { mean: 0.0, std: 1.0 });
        builder.params.push(memory.clone());
        Self {
            norm: builder.norm(&format!("{name}.norm"), width),
            projections: builder.add(
                same_size(&format!("{name}.to_qkv"), [width, 3 * heads * head_size], 1)
                    .with_bias(false),
            ),
            memory,
            output: builder.conv(
                &format!("{name}.to_out{}", if is_full { "" } else { ".0" }),
                [heads * head_size, width],
                1,
            ),
            output_norm: (!is_full).then(|| builder.norm(&format!("{name}.to_out.1"), width)),
            heads,
            head_size,
        }
    }

    /// Before the residual sum.
    pub fn forward(&self, tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
        let ([samples, _, height, width], x) = (x.dims(), self.norm.forward(tape, x, None)?);
        let (queries, keys, values) =
            (self.project(tape, &x, 0)?, self.project(tape, &x, 1)?, self.project(tape, &x, 2)?);
        let scale = (self.head_size as f64).sqrt().recip();
        let attended = if self.output_norm.is_some() {
            let (queries, keys) =
                (tape.softmax(queries, Axis::Rows)?, tape.softmax(keys, Axis::Columns)?);
            let context =
                tape.matmul(MatmulArg::plain(values), MatmulArg::transposed(keys), scale)?;
            tape.matmul(MatmulArg::plain(context), MatmulArg::plain(queries), 1.0)?
        } else {
            let similarities =
                tape.matmul(MatmulArg::transposed(queries), MatmulArg::plain(keys), scale)?;
            let shares = tape.softmax(similarities, Axis::Columns)?;
            tape.matmul(MatmulArg::plain(values), MatmulArg::transposed(shares), 1.0)?
        };
        let attended =
            tape.reshape(attended, [samples, self.heads * self.head_size, height, width]);
        let y = self.output.forward(tape, attended.into())?;
        self.output_norm.iter().try_fold(y, |y, norm| norm.forward(tape, y, None))
    }

    /// The queries, the keys or the values, as `[sample, head, feature, position]`.
    fn project(&self, tape: &mut Tape, x: &DualTensor, third: usize) -> Result<Variable> {
        let ([samples, _, height, width], inner) = (x.dims(), self.heads * self.head_size);
        let projected =
            self.projections.forward_part(tape, x.clone(), third * inner..(third + 1) * inner)?;
        let pixels =
            tape.reshape(projected.primal, [samples, self.heads, self.head_size, height * width]);
        let Some(kind) = third.checked_sub(1) else { return Ok(pixels) };
        let (dims, is_full) =
            ([samples, self.heads, self.head_size, MEMORIES], self.output_norm.is_none());
        let memories = tape.custom_op([tape.param(&self.memory)?], dims, move |[memory]| {
            let memory = memory.narrow(0, kind, 1);
            if is_full { memory.swap_dims(2, 3) } else { memory }.expand(dims) * 1.0
        })?;
        tape.cat(Axis::Columns, memories, pixels)
    }
}
