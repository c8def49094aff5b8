//! Spectral norm, without ever building a normalised weight.
//!
//! A layer convolves with W and divides by σ = uᵀWv. If A is the gradient that W gathers that way,
//! the gradient through σ adds −(⟨A, W⟩/σ)·uvᵀ. That leaves the sum orthogonal to W, so what earlier
//! forwards have added needs no separate account.

use std::collections::BTreeMap;
use std::rc::Rc;

use gantrain_device::{Affine, ConvConfig, Device, RawTensor, Result};

use super::Conv;
use crate::{DualTensor, Init, Param, Pass, Tape};

const LEAST_NORM: f64 = 1e-12;
/// A kernel that covers its whole input is a matrix, and that input a vector.
const AS_MATRIX: ConvConfig = ConvConfig::zeros(1, 0);

/// The normalised layers of a network.
#[derive(Default)]
pub struct SpectralNorms(Vec<Layer>);

struct Layer {
    weight: Param,
    u: Param,
    v: Param,
}

/// What one logical forward uses, however many chunks and sweeps it takes.
pub struct Spectrum(BTreeMap<Rc<str>, Singular>);

struct Singular {
    weight: Param,
    u: RawTensor,
    v: RawTensor,
    sigma: f64,
}

impl SpectralNorms {
    /// Gives the layer PyTorch's names for a normalised one.
    pub fn adopt(&mut self, mut conv: Conv) -> Conv {
        let (name, [outputs, inputs, height, width]) = (conv.weight.name.clone(), conv.weight.dims);
        let vector = |part, len| {
            Param::per_channel(format!("{name}_{part}"), len, Init::Orthogonal { gain: 1.0 })
                .into_buffer()
        };
        conv.weight.name = format!("{name}_orig").into();
        let v = Param { dims: [1, inputs, height, width], ..vector("v", inputs * height * width) };
        self.0.push(Layer { weight: conv.weight.clone(), u: vector("u", outputs), v });
        conv
    }

    pub fn params(&self) -> impl Iterator<Item = Param> {
        self.0.iter().flat_map(|layer| [layer.u.clone(), layer.v.clone()])
    }

    /// One power iteration, for one logical forward. It waits for the device.
    pub fn advance(&self, pass: &mut Pass) -> Result<Spectrum> {
        let (device, mut sigmas) = (pass.device(), Vec::new());
        for Layer { weight, u, v } in &self.0 {
            let weight = pass.read(weight)?;
            let new_v = unit(
                device,
                device.conv_input_gradient(v.dims, &weight, &pass.read(u)?, AS_MATRIX, 1.0)?,
            )?;
            let product = device.conv(&new_v, &weight, None, AS_MATRIX, 1.0)?;
            let new_u = unit(device, product.clone())?;
            sigmas.push(dot(device, &new_u, &product)?);
            pass.stage(u, new_u);
            pass.stage(v, new_v);
        }
        let layers = self.0.iter().zip(device.fetch(&Vec::from_iter(&sigmas))?).map(
            |(Layer { weight, u, v }, sigma)| {
                let singular = Singular {
                    weight: weight.clone(),
                    u: pass.read(u)?,
                    v: pass.read(v)?,
                    sigma: sigma.sum(),
                };
                Ok((weight.name.clone(), singular))
            },
        );
        layers.collect::<Result<_>>().map(Spectrum)
    }
}

impl Spectrum {
    pub fn forward(&self, conv: &Conv, tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
        conv.forward_times(tape, x, self.0[&conv.weight.name].sigma.recip())
    }

    /// Adds the gradient through σ. Call it once all of this forward has been through backward,
    /// and before the next forward is.
    pub fn finish(self, pass: &mut Pass) -> Result<()> {
        let device = pass.device();
        for Singular { weight, u, v, sigma } in self.0.into_values() {
            let values = pass.read(&weight)?;
            pass.change_gradient(&weight, |gradient| {
                let u = device.affine(u, Affine::scale(&dot(device, &gradient, &values)?))?;
                device.add_conv_weight_gradient(gradient, &v, &u, AS_MATRIX, -sigma.recip())
            })?;
        }
        Ok(())
    }
}

fn flat(x: &RawTensor) -> RawTensor {
    x.clone().reshape([1, 1, x.dims()[0], x.elements() / x.dims()[0]])
}

fn dot(device: &Device, a: &RawTensor, b: &RawTensor) -> Result<RawTensor> {
    device.plane_sums((&flat(a), None), Some((&flat(b), None)), 1.0)
}

fn unit(device: &Device, x: RawTensor) -> Result<RawTensor> {
    let squares = device.sum_of_squares(&x)?;
    let scale = device.evaluate(
        &|[squares]: [gantrain_device::burn_tensor::Tensor<4>; 1]| {
            squares.sqrt().clamp_min(LEAST_NORM).recip()
        },
        &[squares],
        [1; 4],
    )?;
    device.affine(x, Affine::scale(&scale))
}
