//! Minibatch standard deviation, which lets a discriminator see how varied the batch is.

use gantrain_device::burn_tensor::Tensor;
use gantrain_device::{Dims, Result};

use super::sqrt;
use crate::{ChunkedTensor, DualTensor, Pass};

const EPSILON: f64 = 1e-8;

#[derive(Clone, Copy)]
pub struct MinibatchStddev {
    /// The most samples in a group. `None` is the whole batch.
    pub group_size: Option<usize>,
    /// Gives a map, instead of one number for each group.
    pub per_pixel: bool,
}

impl MinibatchStddev {
    pub fn accepts(self, batch_size: usize) -> bool {
        batch_size.is_multiple_of(self.group_of(batch_size))
    }

    /// The one channel to append to `x`.
    pub fn forward(self, pass: &mut Pass, x: ChunkedTensor) -> Result<ChunkedTensor> {
        pass.whole_batch(x, |tape, x| {
            let dims @ [samples, _, height, width] = x.dims();
            let output = [samples, 1, height, width];
            let primal = tape.custom_op([x.primal.clone()], output, move |[x]| {
                self.summarise(self.deviations(x).1, dims)
            })?;
            // The layer is not piecewise linear, so the tangent depends on the activation too.
            let carry = |tangent| {
                tape.custom_op([x.primal, tangent], output, move |[x, tangent]| {
                    let (centred, stddev) = self.deviations(x);
                    self.summarise((centred * self.grouped(tangent)).mean_dim(0) / stddev, dims)
                })
            };
            Ok(DualTensor { primal, tangent: x.tangent.map(carry).transpose()? })
        })
    }

    fn group_of(self, batch_size: usize) -> usize {
        self.group_size.map_or(batch_size, |size| size.min(batch_size))
    }

    /// Groups are strided: samples whose indices are equal modulo the number of groups.
    fn grouped(self, x: Tensor<4>) -> Tensor<4> {
        let [samples, channels, height, width] = x.dims();
        let members = self.group_of(samples);
        x.reshape([members, samples / members, channels, height * width]) // [member, group, C, pixel]
    }

    fn deviations(self, x: Tensor<4>) -> (Tensor<4>, Tensor<4>) {
        let x = self.grouped(x);
        let centred = x.clone() - x.mean_dim(0);
        let stddev = sqrt(centred.clone().square().mean_dim(0) + EPSILON); // [1, group, C, pixel]
        (centred, stddev)
    }

    fn summarise(self, per_feature: Tensor<4>, [samples, _, height, width]: Dims) -> Tensor<4> {
        let map = per_feature.mean_dim(2); // [1, group, 1, pixel]
        let summary = if self.per_pixel { map } else { map.mean_dim(3) };
        let members = self.group_of(samples);
        summary
            .expand([members, samples / members, 1, height * width])
            .reshape([samples, 1, height, width])
    }
}
