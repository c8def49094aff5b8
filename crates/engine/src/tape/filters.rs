//! Filtered resampling, warps, and bias with activation, on the tape.

use gantrain_device::{
    Activation, BiasAct, BiasActGradient, Device, Fir, RawTensor, Result, SavedTensor,
    with_rounded_limit,
};

use super::{Tape, Variable};

impl Tape<'_> {
    pub fn filter(&mut self, x: Variable, fir: &Fir) -> Result<Variable> {
        let adjoint = fir.adjoint(x.dims());
        let y = self.device.filter(&x.tensor, fir)?;
        self.record_unary(x.slot, y, move |device, upstream| device.filter(&upstream, &adjoint))
    }

    pub fn warp(&mut self, x: Variable, matrices: &Variable) -> Result<Variable> {
        let (dims, matrices) = (x.dims(), matrices.tensor.clone());
        let y = self.device.warp(&x.tensor, &matrices)?;
        self.record_unary(x.slot, y, move |device, upstream| {
            device.warp_gradient(dims, &upstream, &matrices)
        })
    }

    /// The noise gets no gradient.
    pub fn bias_act(
        &mut self,
        x: Variable,
        parts: BiasAct<Variable>,
        activation: Activation,
    ) -> Result<Variable> {
        let activation = with_rounded_limit(activation, self.half);
        let target = |part: &Option<Variable>| {
            part.as_ref().and_then(|part| Some((part.slot.clone()?, part.dims()[0])))
        };
        let [for_scale, for_strength, for_bias] =
            [&parts.scale, &parts.strength, &parts.bias].map(target);
        let tracked =
            x.slot.is_some() || for_scale.is_some() || for_strength.is_some() || for_bias.is_some();
        let input = (for_scale.is_some() && self.mode.recording)
            .then(|| self.save(&x.tensor, true))
            .transpose()?;
        let y = self.device.bias_act(x.tensor, parts.map(|part| &part.tensor), activation)?;
        let y = self.activation(y)?;
        let output = self.save(&y, tracked)?;
        let scale = parts.scale.map(|scale| scale.tensor);
        let noise = parts.noise.filter(|_| for_strength.is_some()).map(|noise| noise.tensor);
        Ok(self.record_as_it_is(y, tracked, move |tape, upstream| {
            let device = tape.device;
            let saved = BiasActGradient {
                output: { output }.load(device)?,
                scale,
                has_bias: for_bias.is_some(),
                x: input.map(|input| input.load(device)).transpose()?,
                noise,
            };
            let (gradient, [of_bias, of_scale, of_noise]) =
                device.bias_act_gradient(upstream, saved.map(|part| part), activation)?;
            drop(saved);
            for (target, sums) in
                [for_bias.zip(of_bias), for_scale.zip(of_scale)].into_iter().flatten()
            {
                tape.add_plane_gradient(target, sums)?;
            }
            if let Some(((slot, _), sums)) = for_strength.zip(of_noise) {
                tape.add_gradient(&slot, device.sum(&sums)?)?;
            }
            x.slot.map_or(Ok(()), |slot| tape.add_gradient(&slot, gradient))
        }))
    }

    /// `x` times the slope that the activation has where it gave `output`.
    pub fn activation_slope(
        &mut self,
        x: Variable,
        output: &Variable,
        activation: Activation,
    ) -> Result<Variable> {
        let activation = with_rounded_limit(activation, self.half);
        let output = self.save(&output.tensor, x.slot.is_some())?;
        let gate = move |device: &Device, x: RawTensor, output: &SavedTensor| {
            let output = &output.load(device)?;
            let saved =
                BiasActGradient { output, scale: None, has_bias: false, x: None, noise: None };
            device.bias_act_gradient(x, saved, activation).map(|(gated, _)| gated)
        };
        let y = gate(self.device, x.tensor, &output)?;
        self.record_unary(x.slot, y, move |device, upstream| gate(device, upstream, &output))
    }
}
