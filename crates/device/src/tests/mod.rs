//! Each operation against burn's own operation and gradient on the CPU, on seeded shapes.

mod conv;
mod filters;
mod fusion;
mod inputs;
mod pointwise;
#[cfg(feature = "wgpu")]
mod unified;

use burn::tensor::Tensor;
use gantrain_host::random::RngKey;

use super::{CustomOp, Device, Dims, Precision, RawTensor, Result};

/// A GPU compiles kernels for each new shape, which is slow.
const CASES_ON_GPU: usize = 3;

struct Case {
    device: Device,
    key: RngKey,
}

fn cases(name: &str, count: usize) -> impl Iterator<Item = Case> {
    let key = RngKey::new(7).named(name);
    Device::all_for_tests().into_iter().flat_map(move |device| {
        let count = if device.is_on_gpu() { CASES_ON_GPU } else { count };
        (0..count).map(move |case| Case { device: device.clone(), key: key.at(case) })
    })
}

impl Case {
    fn pick(&self, name: &str, options: &[usize]) -> usize {
        options[self.key.named(name).below(options.len() as u64) as usize]
    }

    /// The same values in either precision.
    fn inputs<const N: usize>(&self, device: &Device, dims: [Dims; N]) -> Result<[RawTensor; N]> {
        let draw = |input: usize, sample, index| {
            f64::from(self.key.at(input).at(sample).at(index).normal() as f32)
        };
        let tensors = (0..N).map(|input| {
            device.tensor_from_fn(dims[input], |sample, index| draw(input, sample, index))
        });
        Ok(tensors.collect::<Result<Vec<_>>>()?.try_into().ok().unwrap())
    }

    /// `expected` runs on the CPU in f64, and `actual` on the device.
    #[track_caller]
    fn compare<const N: usize>(
        &self,
        name: &str,
        dims: [Dims; N],
        expected: impl Fn(&Device, &[RawTensor; N]) -> Result<RawTensor>,
        actual: impl Fn(&Device, &[RawTensor; N]) -> Result<RawTensor>,
    ) {
        let cpu = Device::for_tests(Precision::F64);
        let device = &self.device;
        let expected = cpu.to_vec(&expected(&cpu, &self.inputs(&cpu, dims).unwrap()).unwrap());
        let fetched = device.retry_autotune(|| {
            Ok(device.fetch_one(&actual(device, &self.inputs(device, dims)?)?)?)
        });
        let mut actual = Vec::new();
        fetched.unwrap().for_each(|value| actual.push(value));
        assert_eq!(actual.len(), expected.len(), "{name}");

        let squared_error: f64 = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (squared_error
            / expected.iter().map(|value| value * value).sum::<f64>().max(1e-30))
        .sqrt();
        let bound = match device.precision() {
            Precision::F64 => 1e-13,
            Precision::F32 if device.name().starts_with("cuda") => 2e-3, // TF32
            _ => 1e-5,
        };
        assert!(error < bound, "{name} of {dims:?}: relative error {error:e}");
    }
}

fn gradient<const N: usize>(
    cpu: &Device,
    custom_op: &impl CustomOp<N>,
    inputs: [&RawTensor; N],
    of: usize,
    upstream: &RawTensor,
) -> Result<RawTensor> {
    let gradients =
        cpu.differentiate(custom_op, &inputs.map(RawTensor::clone), [true; N], upstream)?;
    Ok(gradients[of].clone().unwrap())
}
