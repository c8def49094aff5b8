//! A short computation that uses every kind of kernel, to compare a device with the CPU in f64.

use gantrain_host::random::RngKey;

use crate::{
    Affine, Axis, ConvConfig, Device, Draw, Function, MatmulArg, Precision, Result, UnaryOp,
};

fn results(device: &Device) -> Result<Vec<Vec<f64>>> {
    let key = RngKey::new(0);
    let config = ConvConfig::reflecting(1, 1);
    let x = device.draw([2, 16, 36, 32], 0, Draw::Normal(key))?;
    let weight = device.tensor_from_fn([16, 16, 3, 3], |to, at| key.at(at).at(to).normal())?;
    let y = device.leaky_relu(device.conv(&x, &weight, None, config, 0.1)?, 0.2)?;
    let squares = device.spatial_sums((&y, None), Some((&y, None)), 1e-3)?;
    let scale = device.unary(squares, UnaryOp::Function(Function::Rsqrt(1e-5)))?;
    let y = device.unary(device.affine(y, Affine::scale(&scale))?, UnaryOp::Silu)?;
    let small = device.pixel_norm(&device.sum_pool2x(&y, 0.25)?, 1e-8)?;
    let scores = device.matmul(MatmulArg::plain(&small), MatmulArg::transposed(&small), 0.1)?;
    let shares = device.softmax(scores, Axis::Columns)?;
    let to_input = device.conv_input_gradient(x.dims(), &weight, &y, config, 1.0)?;
    let to_weight = device.add_conv_weight_gradient(weight, &x, &y, config, 1.0)?;
    let fetched = device.fetch(&[&y, &shares, &to_input, &to_weight])?;
    let values = fetched.iter().map(|tensor| {
        let mut values = Vec::new();
        tensor.for_each(|value| values.push(value));
        values
    });
    Ok(values.collect())
}

impl Device {
    /// The largest error of any result, relative to its norm. It is NaN if a result is.
    pub fn error_against_f64(&self) -> anyhow::Result<f64> {
        let expected = results(&Self::unlimited(Precision::F64)?)?;
        let actual = self.retry_autotune(|| Ok(results(self)?))?;
        let errors = actual.iter().zip(&expected).map(|(actual, expected)| {
            let error: f64 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            (error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
        });
        Ok(errors.map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0))
    }
}
