//! Convolutions on the tape, plain and transposed.

use gantrain_device::{Affine, ConvConfig, Result};

use super::tape::{Tape, Variable};

impl Tape<'_> {
    /// `scale · (x ∗ weight) + bias`.
    pub fn conv(
        &mut self,
        x: Variable,
        weight: Variable,
        bias: Option<Variable>,
        window: ConvConfig,
        scale: f64,
    ) -> Result<Variable> {
        let window = ConvConfig { in_half: self.mode.in_half, ..window };
        let y = self.device.conv(
            &x.array,
            &weight.array,
            bias.as_ref().map(|bias| &bias.array),
            window,
            scale,
        )?;
        let bias = bias.and_then(|bias| bias.slot);
        let tracked = x.slot.is_some() || weight.slot.is_some() || bias.is_some();
        let (dims, x_slot) = (x.dims(), x.slot);
        let for_weight = weight.slot.clone().zip(Some(self.save(&x.array, weight.slot.is_some())?));
        self.record(y, tracked, move |tape, upstream| {
            let device = tape.device;
            if let Some(slot) = bias {
                tape.add_gradient(&slot, device.channel_sums(&upstream)?)?;
            }
            if let Some((slot, x)) = for_weight {
                tape.add_to_gradient(&slot, weight.array.dims(), |total| {
                    device.add_conv_weight_gradient(
                        total,
                        &x.load(device)?,
                        &upstream,
                        window,
                        scale,
                    )
                })?;
            }
            if let Some(slot) = x_slot {
                let gradient =
                    device.conv_input_gradient(dims, &weight.array, &upstream, window, scale)?;
                drop(upstream);
                tape.add_gradient(&slot, gradient)?;
            }
            Ok(())
        })
    }

    /// The adjoint of a convolution that divides each side by its stride.
    pub fn conv_transposed(
        &mut self,
        x: Variable,
        weight: Variable,
        bias: Option<Variable>,
        window: ConvConfig,
    ) -> Result<Variable> {
        let window = ConvConfig { in_half: self.mode.in_half, ..window };
        let [samples, _, height, width] = x.dims();
        let dims = [samples, weight.dims()[1], height * window.stride, width * window.stride];
        let y = self.device.conv_input_gradient(dims, &weight.array, &x.array, window, 1.0)?;
        let tracked = x.slot.is_some() || weight.slot.is_some();
        let (x_slot, for_weight) =
            (x.slot, weight.slot.clone().zip(Some(self.save(&x.array, weight.slot.is_some())?)));
        let y = self.record(y, tracked, move |tape, upstream| {
            let device = tape.device;
            if let Some((slot, x)) = for_weight {
                tape.add_to_gradient(&slot, weight.array.dims(), |total| {
                    device.add_conv_weight_gradient(total, &upstream, &x.load(device)?, window, 1.0)
                })?;
            }
            if let Some(slot) = x_slot {
                let gradient = device.conv(&upstream, &weight.array, None, window, 1.0)?;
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
