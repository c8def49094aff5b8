//! A [`Resampling`] and its adjoint on a GPU, one axis after the other.

use burn::tensor::{IndexingUpdateOp, Int, Tensor};

use crate::{Dims, Resampling};

/// The input rows (axis 2) or columns (axis 3) that a tap reads, out of `len`.
fn sources(
    like: &Tensor<4>,
    resampling: Resampling,
    axis: usize,
    tap: usize,
    len: usize,
) -> Tensor<1, Int> {
    let places =
        (0..resampling.size[axis - 2]).map(|place| resampling.source(place, tap, len) as i32);
    Tensor::from_ints(places.collect::<Vec<_>>().as_slice(), &like.device())
}

pub fn forward(x: Tensor<4>, resampling: Resampling) -> Tensor<4> {
    let along = |x: Tensor<4>, axis: usize| {
        let tap = |tap| x.clone().select(axis, sources(&x, resampling, axis, tap, x.dims()[axis]));
        (1..resampling.taps).map(tap).fold(tap(0), |sum, term| sum + term)
    };
    along(along(x, 2), 3) * resampling.factor()
}

pub fn gradient(input: Dims, upstream: Tensor<4>, resampling: Resampling) -> Tensor<4> {
    let along = |upstream: Tensor<4>, axis: usize| {
        let mut dims = upstream.dims();
        dims[axis] = input[axis];
        (0..resampling.taps).fold(Tensor::zeros(dims, &upstream.device()), |total, tap| {
            let places = sources(&upstream, resampling, axis, tap, input[axis]);
            total.select_assign(axis, places, upstream.clone(), IndexingUpdateOp::Add)
        })
    };
    along(along(upstream * resampling.factor(), 3), 2)
}
