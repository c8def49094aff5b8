//! Convolutions on the tape, plain and transposed.

use gantrain_device::{Affine, ConvConfig, ConvShape, Device, Dims, MemoKey, RawTensor, Result};

use super::{Tape, Variable};

/// Where to look for a convolution's result, and whether to leave it there.
pub(crate) struct Reuse {
    pub key: MemoKey,
    pub comes_again: bool,
}

impl Tape<'_> {
    fn conv_result(
        &mut self,
        dims: Dims,
        compute: &dyn Fn(&Device) -> Result<RawTensor>,
    ) -> Result<RawTensor> {
        let device = self.device;
        if self.mode.skips_convs {
            return device.full(dims, 0.0);
        }
        let Some(Reuse { key, comes_again }) = self.next_conv.take() else {
            return compute(device);
        };
        let y = device.recall(key).map_or_else(|| compute(device), Ok)?;
        if comes_again {
            device.remember(key, &y)?;
        }
        Ok(y)
    }

    /// `scale · (x ∗ weight) + bias`.
    pub fn conv(
        &mut self,
        x: Variable,
        weight: Variable,
        bias: Option<Variable>,
        config: ConvConfig,
        scale: f64,
    ) -> Result<Variable> {
        let config = ConvConfig { half: self.half, ..config };
        let shape = ConvShape { input: x.dims(), weight: weight.dims(), config };
        let y = self.conv_result(shape.output(), &|device| {
            let bias = bias.as_ref().map(|bias| &bias.tensor);
            device.conv(&x.tensor, &weight.tensor, bias, config, scale)
        })?;
        let bias = bias.and_then(|bias| bias.slot);
        let tracked = x.slot.is_some() || weight.slot.is_some() || bias.is_some();
        let dims = x.dims();
        let x_slot = x.slot;
        let for_weight =
            weight.slot.clone().zip(Some(self.save(&x.tensor, weight.slot.is_some())?));
        self.record(y, tracked, move |tape, upstream| {
            let device = tape.device;
            if let Some(slot) = bias {
                tape.add_gradient(&slot, device.channel_sums(&upstream)?)?;
            }
            let upstream = device.round(upstream, config.half)?;
            if let Some((slot, x)) = for_weight {
                tape.add_to_gradient(&slot, weight.tensor.dims(), |total| {
                    device.add_conv_weight_gradient(
                        total,
                        &x.load(device)?,
                        &upstream,
                        config,
                        scale,
                    )
                })?;
            }
            if let Some(slot) = x_slot {
                let gradient =
                    device.conv_input_gradient(dims, &weight.tensor, &upstream, config, scale)?;
                drop(upstream);
                tape.add_gradient(&slot, gradient)?;
            }
            Ok(())
        })
    }

    /// The adjoint of a convolution on an input of `dims`.
    pub fn conv_transposed(
        &mut self,
        x: Variable,
        weight: Variable,
        bias: Option<Variable>,
        config: ConvConfig,
        scale: f64,
        dims: Dims,
    ) -> Result<Variable> {
        let config = ConvConfig { half: self.half, ..config };
        let y = self.conv_result(dims, &|device| {
            device.conv_input_gradient(dims, &weight.tensor, &x.tensor, config, scale)
        })?;
        let tracked = x.slot.is_some() || weight.slot.is_some();
        let x_slot = x.slot;
        let for_weight =
            weight.slot.clone().zip(Some(self.save(&x.tensor, weight.slot.is_some())?));
        let y = self.record(y, tracked, move |tape, upstream| {
            let device = tape.device;
            let upstream = device.round(upstream, config.half)?;
            if let Some((slot, x)) = for_weight {
                tape.add_to_gradient(&slot, weight.tensor.dims(), |total| {
                    device.add_conv_weight_gradient(
                        total,
                        &upstream,
                        &x.load(device)?,
                        config,
                        scale,
                    )
                })?;
            }
            if let Some(slot) = x_slot {
                let gradient = device.conv(&upstream, &weight.tensor, None, config, scale)?;
                drop(upstream);
                tape.add_gradient(&slot, gradient)?;
            }
            Ok(())
        })?;
        match bias {
            Some(bias) => self.affine(y, Affine::shift(bias)),
            None => Ok(y),
        }
    }
}
