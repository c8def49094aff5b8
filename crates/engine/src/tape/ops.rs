//! Operations on the tape, each with its gradient. Tangents are added in `execute`.

use gantrain_device::{
    Axis, CustomOp, Device, Dims, MatmulArg, RawTensor, Resampling, Result, UnaryOp,
};

use super::{Slot, Tape, Variable};

impl<'a> Tape<'a> {
    /// Leaky ReLU. It keeps its output, which the next layer usually keeps anyway.
    pub fn leaky_relu(
        &mut self,
        Variable { tensor, slot }: Variable,
        slope: f64,
    ) -> Result<Variable> {
        let y = self.activation(self.device.leaky_relu(tensor, slope)?)?;
        let gate = self.save(&y, slot.is_some())?;
        self.record_unary(slot, y, move |device, upstream| {
            device.leaky_relu_backward(upstream, &gate.load(device)?, slope)
        })
    }

    /// `x` where `gate` is positive, and `slope · x` elsewhere.
    pub fn leaky_relu_backward(
        &mut self,
        Variable { tensor, slot }: Variable,
        gate: &Variable,
        slope: f64,
    ) -> Result<Variable> {
        let y = self.device.leaky_relu_backward(tensor, &gate.tensor, slope)?;
        let gate = self.save(&gate.tensor, slot.is_some())?;
        self.record_unary(slot, y, move |device, upstream| {
            device.leaky_relu_backward(upstream, &gate.load(device)?, slope)
        })
    }

    pub fn unary(&mut self, Variable { tensor, slot }: Variable, op: UnaryOp) -> Result<Variable> {
        let saves = slot.is_some() && self.mode.recording;
        let saves_output = matches!(op, UnaryOp::Sigmoid);
        // Without a copy for backward, the input may be overwritten.
        let input = (saves && !saves_output).then(|| self.save(&tensor, true)).transpose()?;
        let y = self.activation(self.device.unary(tensor, op)?)?;
        let saved = input.map_or_else(|| self.save(&y, saves), Ok)?;
        self.record_unary(slot, y, move |device, upstream| {
            device.unary_backward(upstream, &saved.load(device)?, op)
        })
    }

    /// The product of two tensors of equal dimensions.
    pub fn mul(&mut self, a: Variable, b: Variable) -> Result<Variable> {
        let tracked = a.slot.is_some() || b.slot.is_some();
        let side = |slot: Option<Slot>, other: &RawTensor| {
            let slot = slot.filter(|_| self.mode.recording);
            slot.map(|slot| Ok((slot, self.save(other, true)?))).transpose()
        };
        let sides = [side(a.slot, &b.tensor)?, side(b.slot, &a.tensor)?];
        let y = self.device.mul(a.tensor, &b.tensor)?;
        self.record(y, tracked, move |tape, upstream| {
            for (side, upstream) in sides.into_iter().zip([upstream.clone(), upstream]) {
                if let Some((slot, other)) = side {
                    tape.add_gradient(
                        &slot,
                        tape.device.mul(upstream, &other.load(tape.device)?)?,
                    )?;
                }
            }
            Ok(())
        })
    }

    /// The sum of the terms that are present.
    pub fn add_present(
        &mut self,
        a: Option<Variable>,
        b: Option<Variable>,
    ) -> Result<Option<Variable>> {
        match (a, b) {
            (Some(a), Some(b)) => self.add(a, b).map(Some),
            (a, b) => Ok(a.or(b)),
        }
    }

    pub fn softmax(&mut self, Variable { tensor, slot }: Variable, axis: Axis) -> Result<Variable> {
        let y = self.activation(self.device.softmax(tensor, axis)?)?;
        let output = self.save(&y, slot.is_some())?;
        self.record_unary(slot, y, move |device, upstream| {
            device.softmax_gradient(upstream, &output.load(device)?, axis)
        })
    }

    /// `scale · left · right`, for each feature map.
    pub fn matmul(
        &mut self,
        left: MatmulArg<Variable>,
        right: MatmulArg<Variable>,
        scale: f64,
    ) -> Result<Variable> {
        let slots = [&left, &right].map(|factor| factor.planes.slot.clone());
        let flips = [left.transposed, right.transposed];
        let [a, b] = [&left, &right].map(|MatmulArg { planes, transposed }| MatmulArg {
            planes: &planes.tensor,
            transposed: *transposed,
        });
        let y = self.device.matmul(a, b, scale)?;
        let saved =
            [self.save(a.planes, slots[1].is_some())?, self.save(b.planes, slots[0].is_some())?];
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

    pub fn scale(&mut self, Variable { tensor, slot }: Variable, factor: f64) -> Result<Variable> {
        let y = self.device.scale(tensor, factor)?;
        self.record_unary(slot, y, move |device, upstream| device.scale(upstream, factor))
    }

    pub fn expand(&mut self, x: Variable, dims: Dims) -> Result<Variable> {
        let original = x.dims();
        let y = self.device.expand(&x.tensor, dims)?;
        self.record_unary(x.slot, y, move |device, upstream| device.sum_to(&upstream, original))
    }

    /// The mean along the sides that are 1 in `dims`.
    pub fn mean_to(&mut self, x: Variable, dims: Dims) -> Result<Variable> {
        let original = x.dims();
        let share = dims.iter().product::<usize>() as f64 / x.tensor.elements() as f64;
        let y = self.device.scale(self.device.sum_to(&x.tensor, dims)?, share)?;
        self.record_unary(x.slot, y, move |device, upstream| {
            device.expand(&device.scale(upstream, share)?, original)
        })
    }

    pub fn transpose(&mut self, x: Variable) -> Result<Variable> {
        let y = self.device.transpose(&x.tensor)?;
        self.record_unary(x.slot, y, |device, upstream| device.transpose(&upstream))
    }

    pub fn upsample(&mut self, x: Variable) -> Result<Variable> {
        let y = self.device.upsample2x(&x.tensor, 1.0)?;
        self.record_unary(x.slot, y, |device, upstream| device.sum_pool2x(&upstream, 1.0))
    }

    pub fn average_pool(&mut self, x: Variable) -> Result<Variable> {
        let y = self.device.sum_pool2x(&x.tensor, 0.25)?;
        self.record_unary(x.slot, y, |device, upstream| device.upsample2x(&upstream, 0.25))
    }

    pub fn resample(&mut self, x: Variable, resampling: Resampling) -> Result<Variable> {
        let dims = x.dims();
        let y = self.device.resample(&x.tensor, resampling)?;
        self.record_unary(x.slot, y, move |device, upstream| {
            device.resample_gradient(dims, &upstream, resampling)
        })
    }

    pub fn pixel_norm(
        &mut self,
        Variable { tensor, slot }: Variable,
        epsilon: f64,
    ) -> Result<Variable> {
        let y = self.device.pixel_norm(&tensor, epsilon)?;
        let x = self.save(&tensor, slot.is_some())?;
        self.record_unary(slot, y, move |device, upstream| {
            device.pixel_norm_gradient(&x.load(device)?, &upstream, epsilon)
        })
    }

    pub fn reshape(&mut self, x: Variable, dims: Dims) -> Variable {
        let original = x.dims();
        self.record_as_it_is(x.tensor.reshape(dims), x.slot.is_some(), move |tape, upstream| {
            x.slot.map_or(Ok(()), |slot| tape.add_gradient(&slot, upstream.reshape(original)))
        })
    }

    pub fn add(&mut self, a: Variable, b: Variable) -> Result<Variable> {
        self.weighted_sum((a, 1.0), (b, 1.0))
    }

    /// The weighted sum of two tensors of equal dimensions.
    pub fn weighted_sum(
        &mut self,
        (a, a_weight): (Variable, f64),
        (b, b_weight): (Variable, f64),
    ) -> Result<Variable> {
        let y = match a_weight {
            1.0 => self.device.add(a.tensor, &b.tensor, b_weight)?,
            _ => self.device.weighted_sum((&a.tensor, a_weight), (&b.tensor, b_weight))?,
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

    /// A custom op: anything written in burn's tensor operations, with an output of `dims`.
    pub fn custom_op<const N: usize>(
        &mut self,
        inputs: [Variable; N],
        dims: Dims,
        custom_op: impl CustomOp<N> + 'a,
    ) -> Result<Variable> {
        let tensors = inputs.each_ref().map(|input| input.tensor.clone());
        let slots = inputs.map(|input| input.slot);
        let wanted = slots.each_ref().map(Option::is_some);
        let y = self.device.evaluate(&custom_op, &tensors, dims)?;
        let saved = try_map(tensors, |tensor| self.save(&tensor, wanted.contains(&true)))?;
        self.record(y, wanted.contains(&true), move |tape, upstream| {
            let tensors = try_map(saved, |saved| saved.load(tape.device))?;
            let gradients = tape.device.differentiate(&custom_op, &tensors, wanted, &upstream)?;
            let mut pairs =
                slots.into_iter().zip(gradients).filter_map(|(slot, gradient)| slot.zip(gradient));
            pairs.try_for_each(|(slot, gradient)| tape.add_gradient(&slot, gradient))
        })
    }

    pub(crate) fn record_unary(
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

/// `array::try_map`, which is not stable.
fn try_map<A, B, const N: usize>(
    items: [A; N],
    change: impl FnMut(A) -> Result<B>,
) -> Result<[B; N]> {
    let mut changed = items.into_iter().map(change).collect::<Result<Vec<_>>>()?.into_iter();
    Ok(std::array::from_fn(|_| changed.next().expect("there is one for each item")))
}
