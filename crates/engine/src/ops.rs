//! Operations on the tape, each with its gradient. Tangents are the layers' business.

use gantrain_device::{
    Axis, CustomOp, Device, Dims, MatmulArg, RawTensor, Resampling, Result, UnaryOp,
};

use super::batch::try_map;
use super::tape::{Slot, Tape, Variable};

impl<'a> Tape<'a> {
    /// Leaky ReLU. It keeps its output, which the next layer usually keeps anyway.
    pub fn leaky_relu(
        &mut self,
        Variable { array, slot }: Variable,
        slope: f64,
    ) -> Result<Variable> {
        let y = self.activation(self.device.leaky_relu(array, slope)?)?;
        let gate = self.save(&y, slot.is_some())?;
        self.record_unary(slot, y, move |device, upstream| {
            device.leaky_relu_backward(upstream, &gate.load(device)?, slope)
        })
    }

    /// `x` where `gate` is positive, and `slope · x` elsewhere.
    pub fn leaky_relu_backward(
        &mut self,
        Variable { array, slot }: Variable,
        gate: &Variable,
        slope: f64,
    ) -> Result<Variable> {
        let (y, gate) = (
            self.device.leaky_relu_backward(array, &gate.array, slope)?,
            self.save(&gate.array, slot.is_some())?,
        );
        self.record_unary(slot, y, move |device, upstream| {
            device.leaky_relu_backward(upstream, &gate.load(device)?, slope)
        })
    }

    pub fn unary(
        &mut self,
        Variable { array, slot }: Variable,
        curve: UnaryOp,
    ) -> Result<Variable> {
        // Without a copy for backward, the array may be overwritten.
        let x =
            (slot.is_some() && self.mode.recording).then(|| self.save(&array, true)).transpose()?;
        let y = self.device.unary(array, curve)?;
        self.record_unary(slot, y, move |device, upstream| {
            device.unary_backward(upstream, &x.expect("it is recording").load(device)?, curve)
        })
    }

    pub fn softmax(&mut self, Variable { array, slot }: Variable, axis: Axis) -> Result<Variable> {
        let y = self.activation(self.device.softmax(array, axis)?)?;
        let output = self.save(&y, slot.is_some())?;
        self.record_unary(slot, y, move |device, upstream| {
            device.softmax_gradient(upstream, &output.load(device)?, axis)
        })
    }

    /// `scale · left · right`, plane by plane.
    pub fn matmul(
        &mut self,
        left: MatmulArg<Variable>,
        right: MatmulArg<Variable>,
        scale: f64,
    ) -> Result<Variable> {
        let (slots, flips) = (
            [&left, &right].map(|factor| factor.planes.slot.clone()),
            [left.transposed, right.transposed],
        );
        let [a, b] = [&left, &right].map(|MatmulArg { planes, transposed }| MatmulArg {
            planes: &planes.array,
            transposed: *transposed,
        });
        let (y, saved) = (
            self.device.matmul(a, b, scale)?,
            [self.save(a.planes, slots[1].is_some())?, self.save(b.planes, slots[0].is_some())?],
        );
        self.record(y, slots.iter().any(Option::is_some), move |tape, upstream| {
            for (side, slot) in
                slots.iter().enumerate().filter_map(|(side, slot)| Some((side, slot.as_ref()?)))
            {
                // For the left factor this is u·Bᵀ, and for the right Aᵀ·u; or their transposes.
                let other = saved[1 - side].load(tape.device)?;
                let mut factors = [
                    MatmulArg { planes: &upstream, transposed: flips[side] },
                    MatmulArg { planes: &other, transposed: flips[0] == flips[1] },
                ];
                factors.rotate_left(usize::from((side == 1) != flips[side]));
                tape.add_gradient(slot, tape.device.matmul(factors[0], factors[1], scale)?)?;
            }
            Ok(())
        })
    }

    pub fn scale(&mut self, Variable { array, slot }: Variable, factor: f64) -> Result<Variable> {
        let y = self.device.scale(array, factor)?;
        self.record_unary(slot, y, move |device, upstream| device.scale(upstream, factor))
    }

    pub fn upsample(&mut self, x: Variable) -> Result<Variable> {
        let y = self.device.upsample2x(&x.array, 1.0)?;
        self.record_unary(x.slot, y, |device, upstream| device.sum_pool2x(&upstream, 1.0))
    }

    pub fn average_pool(&mut self, x: Variable) -> Result<Variable> {
        let y = self.device.sum_pool2x(&x.array, 0.25)?;
        self.record_unary(x.slot, y, |device, upstream| device.upsample2x(&upstream, 0.25))
    }

    pub fn resample(&mut self, x: Variable, resampling: Resampling) -> Result<Variable> {
        let (dims, y) = (x.dims(), self.device.resample(&x.array, resampling)?);
        self.record_unary(x.slot, y, move |device, upstream| {
            device.resample_gradient(dims, &upstream, resampling)
        })
    }

    pub fn pixel_norm(
        &mut self,
        Variable { array, slot }: Variable,
        epsilon: f64,
    ) -> Result<Variable> {
        let (y, x) = (self.device.pixel_norm(&array, epsilon)?, self.save(&array, slot.is_some())?);
        self.record_unary(slot, y, move |device, upstream| {
            device.pixel_norm_gradient(&x.load(device)?, &upstream, epsilon)
        })
    }

    pub fn reshape(&mut self, x: Variable, dims: Dims) -> Variable {
        let original = x.dims();
        self.record_as_it_is(x.array.reshape(dims), x.slot.is_some(), move |tape, upstream| {
            x.slot.map_or(Ok(()), |slot| tape.add_gradient(&slot, upstream.reshape(original)))
        })
    }

    pub fn add(&mut self, a: Variable, b: Variable) -> Result<Variable> {
        self.weighted_sum((a, 1.0), (b, 1.0))
    }

    /// The weighted sum of two arrays of equal dimensions.
    pub fn weighted_sum(
        &mut self,
        (a, a_weight): (Variable, f64),
        (b, b_weight): (Variable, f64),
    ) -> Result<Variable> {
        let y = match a_weight {
            1.0 => self.device.add(a.array, &b.array, b_weight)?,
            _ => self.device.weighted_sum((&a.array, a_weight), (&b.array, b_weight))?,
        };
        let tracked = a.slot.is_some() || b.slot.is_some();
        let terms = [(a.slot, a_weight), (b.slot, b_weight)];
        self.record(y, tracked, move |tape, upstream| {
            for ((slot, weight), upstream) in terms.into_iter().zip([upstream.clone(), upstream]) {
                if let Some(slot) = slot {
                    tape.add_gradient(&slot, tape.device.scale(upstream, weight)?)?;
                }
            }
            Ok(())
        })
    }

    /// Anything that can be written in burn's tensor operations, with an output of `dims`.
    pub fn custom_op<const N: usize>(
        &mut self,
        inputs: [Variable; N],
        dims: Dims,
        custom_op: impl CustomOp<N> + 'a,
    ) -> Result<Variable> {
        let arrays = inputs.each_ref().map(|input| input.array.clone());
        let slots = inputs.map(|input| input.slot);
        let wanted = slots.each_ref().map(Option::is_some);
        let y = self.device.evaluate(&custom_op, &arrays, dims)?;
        let saved = try_map(arrays, |array| self.save(&array, wanted.contains(&true)))?;
        self.record(y, wanted.contains(&true), move |tape, upstream| {
            let arrays = try_map(saved, |saved| saved.load(tape.device))?;
            let gradients = tape.device.differentiate(&custom_op, &arrays, wanted, &upstream)?;
            let mut pairs =
                slots.into_iter().zip(gradients).filter_map(|(slot, gradient)| slot.zip(gradient));
            pairs.try_for_each(|(slot, gradient)| tape.add_gradient(&slot, gradient))
        })
    }

    pub(super) fn record_unary(
        &mut self,
        input: Option<Slot>,
        y: RawTensor,
        gradient: impl FnOnce(&Device, RawTensor) -> Result<RawTensor> + 'a,
    ) -> Result<Variable> {
        self.record(y, input.is_some(), move |tape, upstream| {
            let gradient = gradient(tape.device, upstream)?;
            input.map_or(Ok(()), |slot| tape.add_gradient(&slot, gradient))
        })
    }
}
