//! What the GPU's kernels share: operands as expressions, sums of those, and launches.

use super::buffers::Buffer;
use super::cube::fused::{self, Reduction};
use super::cube::lines::{self, Kind};
use super::cube::{copy, resample};
use super::expr::{Expr, Repeat, Window};
use super::memory::Gpu;
use super::program::Job;
use crate::backend::Centered;
use crate::{Axis, Dims, RawTensor, Resampling};

/// A sum of more terms than this is shared among blocks, until there are about this many blocks.
const TERMS_PER_BLOCK: usize = 1 << 16;
pub const ENOUGH_BLOCKS: usize = 1024;

pub fn value(x: &RawTensor) -> Expr {
    x.gpu().borrow().clone()
}

impl Gpu {
    /// A sum is computed first, since it would otherwise be taken again for every element.
    pub(super) fn repeated(&self, x: &RawTensor, times: usize) -> Expr {
        if value(x).cost().has_sums {
            self.queue.buffer(x);
        }
        value(x).repeated(Repeat { times, len: x.elements() })
    }

    /// A scalar for each feature map of a tensor of `dims`.
    pub(super) fn per_plane(&self, part: &RawTensor, dims: Dims) -> Expr {
        match part.elements() == dims.iter().product::<usize>() {
            true => value(part),
            false => self.repeated(part, dims[2] * dims[3]),
        }
    }

    pub(super) fn centered(&self, (x, center): Centered) -> Expr {
        let center = center.map(|center| self.per_plane(center, x.dims()));
        center.into_iter().fold(value(x), |x, center| x - center)
    }

    /// The sum of the rows of a small matrix, left for its readers to take.
    pub(super) fn sum_of_rows(&self, matrix: &RawTensor, dims: Dims) -> RawTensor {
        let row = dims.iter().product();
        let window = Window { row, first: 0, columns: row, terms: matrix.elements() / row };
        self.queue.define(dims, Expr::window(window, self.queue.buffer(matrix)))
    }

    pub(super) fn reduce(
        &self,
        terms: &[(Expr, usize)],
        reduction: Reduction,
        dims: Dims,
    ) -> RawTensor {
        let job = |(term, len): &(Expr, usize)| Job::new(std::slice::from_ref(term), *len, vec![]);
        let jobs = Vec::from_iter(terms.iter().map(job));
        let sums = reduction.sums;
        let count = jobs.iter().map(|job| job.len).sum::<usize>() / sums;
        let parts = count.div_ceil(TERMS_PER_BLOCK).min(ENOUGH_BLOCKS.div_ceil(sums));
        let partial = self.queue.produce([parts, sums, 1, 1], |client, output| {
            fused::sum(client, &jobs, reduction, output)
        });
        if parts == 1 {
            return partial.reshape(dims);
        }
        self.sum_of_rows(&partial, dims)
    }

    /// `factor` times each feature map's sum of the terms of a tensor of `dims`.
    pub(super) fn plane_sums(&self, terms: Expr, dims: Dims, factor: f64) -> RawTensor {
        let [samples, channels, height, width] = dims;
        let (sums, run, planes) = (samples * channels, height * width, [samples, channels, 1, 1]);
        if run == 1 {
            return self.queue.define(planes, terms.scaled(factor));
        }
        self.reduce(&[(terms, sums * run)], Reduction { sums, run, factor: factor as f32 }, planes)
    }

    pub(super) fn total(&self, terms: &[(Expr, usize)]) -> RawTensor {
        let run = terms.iter().map(|(_, len)| *len).max().unwrap_or(1);
        self.reduce(terms, Reduction { sums: 1, run, factor: 1.0 }, [1; 4])
    }

    pub(super) fn along_lines(
        &self,
        kind: (Kind, f64),
        inputs: &[&RawTensor],
        axis: Axis,
    ) -> RawTensor {
        let dims = inputs[0].dims();
        let buffers = self.queue.buffers(inputs);
        let buffers = Vec::from_iter(buffers.iter().map(|buffer| &**buffer));
        self.queue.produce(dims, |client, output| {
            lines::normalise(client, kind, &buffers, (dims, axis), output)
        })
    }

    pub(super) fn resampled(
        &self,
        x: &RawTensor,
        of: (Dims, Resampling),
        how: (f64, bool),
    ) -> RawTensor {
        let x = self.queue.buffer(x);
        let dims = if how.1 { of.0 } else { of.1.output(of.0) };
        self.queue.produce(dims, |client, output| resample::resample(client, &x, of, how, output))
    }

    pub(super) fn gathered(&self, input: &Buffer, dims: Dims, strides: Dims) -> RawTensor {
        self.queue
            .produce(dims, |client, output| copy::gather(client, input, dims, strides, output))
    }
}
