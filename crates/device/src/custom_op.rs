//! Computations written in burn's tensor operations, and differentiated by burn.
//!
//! burn frees a graph only when it runs backward, so a graph is built only for that moment: the
//! gradient evaluates the custom op again, on fresh leaves. An abandoned attempt then leaks
//! nothing.

use std::array::from_fn;

use burn::tensor::Tensor;

use super::{Device, Dims, RawTensor, Result};

/// Bounds on a custom op's temporaries, in multiples of its inputs and output. A test holds every
/// recipe to them; a custom op that needs more should be written as two.
const FORWARD_COPIES: u64 = 3;
const BACKWARD_COPIES: u64 = 8;

pub trait CustomOp<const N: usize>: Fn([Tensor<4>; N]) -> Tensor<4> {}

impl<const N: usize, F: Fn([Tensor<4>; N]) -> Tensor<4>> CustomOp<N> for F {}

impl Device {
    pub fn evaluate<const N: usize>(
        &self,
        custom_op: &dyn CustomOp<N>,
        inputs: &[RawTensor; N],
        dims: Dims,
    ) -> Result<RawTensor> {
        self.produce(dims, FORWARD_COPIES * self.operand_bytes(inputs, dims), |backend| {
            backend.wrap(custom_op(inputs.each_ref().map(|input| backend.to_burn(input))))
        })
    }

    /// The gradients of the `wanted` inputs, given the output's.
    pub fn differentiate<const N: usize>(
        &self,
        custom_op: &dyn CustomOp<N>,
        inputs: &[RawTensor; N],
        wanted: [bool; N],
        upstream: &RawTensor,
    ) -> Result<[Option<RawTensor>; N]> {
        self.reserve_on_device(BACKWARD_COPIES * self.operand_bytes(inputs, upstream.dims()))?;
        let computed = self.launch(|backend| {
            let leaves: [Tensor<4>; N] =
                from_fn(|i| backend.to_burn(&inputs[i]).autodiff().set_require_grad(wanted[i]));
            let mut gradients =
                (custom_op(leaves.clone()) * backend.to_burn(upstream).autodiff()).sum().backward();
            let gradient =
                |i: usize| wanted[i].then(|| leaves[i].grad_remove(&mut gradients)).flatten();
            from_fn::<_, N, _>(gradient)
                .map(|gradient| gradient.map(|gradient| backend.wrap(gradient)))
        })?;
        let meta = || from_fn(|i| wanted[i].then(|| RawTensor::meta(inputs[i].dims())));
        Ok(computed
            .unwrap_or_else(meta)
            .map(|gradient| gradient.map(|gradient| self.count(gradient))))
    }

    fn operand_bytes(&self, inputs: &[RawTensor], output: Dims) -> u64 {
        inputs.iter().map(|input| self.footprint(input.dims())).sum::<u64>()
            + self.footprint(output)
    }
}
