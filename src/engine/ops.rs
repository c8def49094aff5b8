//! Operations on the tape, each with its gradient. Tangents are the layers' business.

use super::tape::{Slot, Tape, Var};
use crate::device::{Array, Curve, Device, Dims, Formula, Resampling, Result};

impl<'a> Tape<'a> {
    /// Leaky ReLU. It keeps its output, which the next layer usually keeps anyway.
    pub fn leaky_relu(&mut self, Var { array, slot }: Var, slope: f64) -> Result<Var> {
        let y = self.device.leaky_relu(array, slope)?;
        Ok(self.unary(slot, y.clone(), move |device, upstream| device.gate(upstream, &y, slope)))
    }

    /// `x` where `gate` is positive, and `slope · x` elsewhere.
    pub fn gate(&mut self, Var { array, slot }: Var, gate: &Var, slope: f64) -> Result<Var> {
        let gate = gate.array.clone();
        let y = self.device.gate(array, &gate, slope)?;
        Ok(self.unary(slot, y, move |device, upstream| device.gate(upstream, &gate, slope)))
    }

    pub fn curve(&mut self, Var { array, slot }: Var, curve: Curve) -> Result<Var> {
        if slot.is_none() {
            return self.device.curve(array, curve).map(Var::constant);
        }
        let y = self.device.curve(array.clone(), curve)?;
        Ok(self
            .unary(slot, y, move |device, upstream| device.curve_gradient(upstream, &array, curve)))
    }

    pub fn scale(&mut self, Var { array, slot }: Var, factor: f64) -> Result<Var> {
        let y = self.device.scale(array, factor)?;
        Ok(self.unary(slot, y, move |device, upstream| device.scale(upstream, factor)))
    }

    pub fn upsample(&mut self, x: Var) -> Result<Var> {
        let y = self.device.spread(&x.array, 1.0)?;
        Ok(self.unary(x.slot, y, |device, upstream| device.pool(&upstream, 1.0)))
    }

    pub fn average_pool(&mut self, x: Var) -> Result<Var> {
        let y = self.device.pool(&x.array, 0.25)?;
        Ok(self.unary(x.slot, y, |device, upstream| device.spread(&upstream, 0.25)))
    }

    pub fn resample(&mut self, x: Var, resampling: Resampling) -> Result<Var> {
        let (dims, y) = (x.dims(), self.device.resample(&x.array, resampling)?);
        Ok(self.unary(x.slot, y, move |device, upstream| {
            device.resample_gradient(dims, &upstream, resampling)
        }))
    }

    pub fn pixel_norm(&mut self, Var { array, slot }: Var, epsilon: f64) -> Result<Var> {
        let y = self.device.pixel_norm(&array, epsilon)?;
        Ok(self.unary(slot, y, move |device, upstream| {
            device.pixel_norm_gradient(&array, &upstream, epsilon)
        }))
    }

    pub fn reshape(&mut self, x: Var, dims: Dims) -> Var {
        let original = x.dims();
        self.unary(x.slot, x.array.reshape(dims), move |_, upstream| Ok(upstream.reshape(original)))
    }

    pub fn add(&mut self, a: Var, b: Var) -> Result<Var> {
        self.blend((a, 1.0), (b, 1.0))
    }

    /// The weighted sum of two arrays of equal dimensions.
    pub fn blend(&mut self, (a, a_weight): (Var, f64), (b, b_weight): (Var, f64)) -> Result<Var> {
        let y = match a_weight {
            1.0 => self.device.add(a.array, &b.array, b_weight)?,
            _ => self.device.blend((&a.array, a_weight), (&b.array, b_weight))?,
        };
        let tracked = a.slot.is_some() || b.slot.is_some();
        let terms = [(a.slot, a_weight), (b.slot, b_weight)];
        Ok(self.record(y, tracked, move |tape, upstream| {
            for ((slot, weight), upstream) in terms.into_iter().zip([upstream.clone(), upstream]) {
                if let Some(slot) = slot {
                    tape.add_gradient(&slot, tape.device.scale(upstream, weight)?)?;
                }
            }
            Ok(())
        }))
    }

    /// Anything that can be written in burn's tensor operations, with an output of `dims`.
    pub fn formula<const N: usize>(
        &mut self,
        inputs: [Var; N],
        dims: Dims,
        formula: impl Formula<N> + 'a,
    ) -> Result<Var> {
        let arrays = inputs.each_ref().map(|input| input.array.clone());
        let slots = inputs.map(|input| input.slot);
        let wanted = slots.each_ref().map(Option::is_some);
        let y = self.device.evaluate(&formula, &arrays, dims)?;
        Ok(self.record(y, wanted.contains(&true), move |tape, upstream| {
            let gradients = tape.device.differentiate(&formula, &arrays, wanted, &upstream)?;
            let mut pairs =
                slots.into_iter().zip(gradients).filter_map(|(slot, gradient)| slot.zip(gradient));
            pairs.try_for_each(|(slot, gradient)| tape.add_gradient(&slot, gradient))
        }))
    }

    pub(super) fn unary(
        &mut self,
        input: Option<Slot>,
        y: Array,
        gradient: impl FnOnce(&Device, Array) -> Result<Array> + 'a,
    ) -> Var {
        match input {
            Some(slot) => self.record(y, true, move |tape, upstream| {
                let gradient = gradient(tape.device, upstream)?;
                tape.add_gradient(&slot, gradient)
            }),
            None => Var::constant(y),
        }
    }
}
