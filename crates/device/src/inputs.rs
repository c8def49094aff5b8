//! Tensors that are made from data or from random numbers.

use super::backend::Kernels;
use super::tensor::with_element;
use super::{Device, Dims, Draw, RawTensor, Result};

impl Device {
    /// A tensor whose elements are `element(sample, index within the sample)`.
    pub fn tensor_from_fn(
        &self,
        dims: Dims,
        element: impl Fn(usize, usize) -> f64,
    ) -> Result<RawTensor> {
        self.reserve_staging(dims)?;
        self.produce(dims, 0, |backend| self.made_on_host(backend, dims, element))
    }

    /// The draws of the samples from `first_sample` on. A GPU makes them itself.
    pub fn draw(&self, dims: Dims, first_sample: usize, draw: Draw) -> Result<RawTensor> {
        self.reserve_staging(dims)?;
        self.produce(dims, 0, |backend| {
            let element = |sample, index| draw.element(first_sample + sample, index);
            let drawn = backend.draw(dims, first_sample, draw);
            drawn.unwrap_or_else(|| self.made_on_host(backend, dims, element))
        })
    }

    /// The values of 8-bit pixels, which come in pieces of one length. A GPU is sent the bytes and converts them itself.
    /// They are left in `uploaded`, for another call with the same samples.
    pub fn pixels(
        &self,
        dims: Dims,
        samples: &[&[u8]],
        uploaded: &mut Option<RawTensor>,
    ) -> Result<RawTensor> {
        if self.is_on_gpu() && uploaded.is_none() {
            let words = [1, 1, 1, dims.iter().product::<usize>().div_ceil(4)];
            self.reserve_staging(words)?;
            *uploaded =
                Some(self.produce(words, 0, |backend| backend.upload_bytes(words, samples))?);
        }
        self.produce(dims, 0, |backend| backend.pixels(dims, samples, uploaded.as_ref()))
    }

    fn made_on_host(
        &self,
        backend: &dyn Kernels,
        dims: Dims,
        element: impl Fn(usize, usize) -> f64,
    ) -> RawTensor {
        let per_sample = dims[1] * dims[2] * dims[3];
        backend.upload(with_element!(self.precision, T => {
            let mut values = Vec::with_capacity(dims[0] * per_sample);
            for sample in 0..dims[0] {
                values.extend((0..per_sample).map(|index| element(sample, index) as T));
            }
            RawTensor::from_vec(values, dims)
        }))
    }
}
