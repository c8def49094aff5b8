//! Operations with a number for each feature map, or plane: one channel of one sample. Norms and
//! their tangents are made of these.

use gantrain_device::{Affine, Dims, RawTensor, Result};

use super::{Slot, Tape, Variable};

/// The share of a feature map that one pixel is.
fn pixel_share([.., height, width]: Dims) -> f64 {
    ((height * width) as f64).recip()
}

impl Tape<'_> {
    pub fn spatial_means(&mut self, x: Variable) -> Result<Variable> {
        let dims = x.dims();
        let share = pixel_share(x.dims());
        let means = self.device.spatial_sums((&x.tensor, None), None, share)?;
        let Some(slot) = x.slot else { return Ok(Variable::constant(means)) };
        self.record(means, true, move |tape, upstream| {
            let device = tape.device;
            let shift = tape.device.scale(upstream, share)?;
            tape.add_to_gradient(&slot, dims, |total| device.affine(total, Affine::shift(&shift)))
        })
    }

    /// Each feature map's mean of `(a − its mean) · (b − its mean)`. The means may be over several
    /// maps, if the results are averaged over the same ones. They get no gradient, as theirs is zero.
    pub fn spatial_covariances(
        &mut self,
        (a, a_mean): (Variable, &Variable),
        (b, b_mean): (Variable, &Variable),
    ) -> Result<Variable> {
        let dims = a.dims();
        let share = pixel_share(a.dims());
        let a_mean = a_mean.tensor.clone();
        let b_mean = b_mean.tensor.clone();
        let y = self.device.spatial_sums(
            (&a.tensor, Some(&a_mean)),
            Some((&b.tensor, Some(&b_mean))),
            share,
        )?;
        let tracked = a.slot.is_some() || b.slot.is_some();
        let is_variance = a.slot == b.slot;
        let sides = [
            (a.slot, self.save(&b.tensor, tracked)?, b_mean),
            (b.slot.filter(|_| !is_variance), self.save(&a.tensor, tracked)?, a_mean),
        ];
        self.record(y, tracked, move |tape, upstream| {
            let device = tape.device;
            let scale = device.scale(upstream, if is_variance { 2.0 * share } else { share })?;
            for (slot, other, mean) in sides {
                let add = |total| {
                    device.add_scaled_maps(total, (&other.load(device)?, Some(&mean)), &scale)
                };
                slot.map_or(Ok(()), |slot| tape.add_to_gradient(&slot, dims, add))?;
            }
            Ok(())
        })
    }

    /// `(x − center) · scale + shift`.
    pub fn affine(&mut self, x: Variable, parts: Affine<Variable>) -> Result<Variable> {
        let target = |part: &Option<Variable>| {
            part.as_ref().and_then(|part| Some((part.slot.clone()?, part.dims()[0])))
        };
        let [for_center, for_scale, for_shift] =
            [&parts.center, &parts.scale, &parts.shift].map(target);
        let tracked = x.slot.is_some()
            || [&for_center, &for_scale, &for_shift].iter().any(|part| part.is_some());
        let for_scale = for_scale
            .filter(|_| self.mode.recording)
            .map(|target| Ok((target, self.save(&x.tensor, true)?)))
            .transpose()?;
        let y = self.device.affine(x.tensor, parts.map(|part| &part.tensor))?;
        let Affine { center, scale, .. } = parts.map(|part| part.tensor.clone());
        self.record(y, tracked, move |tape, upstream| {
            let device = tape.device;
            let scaled = |x| match &scale {
                Some(scale) => device.affine(x, Affine::scale(scale)),
                None => Ok(x),
            };
            if let Some((target, x)) = for_scale {
                let sums = device.spatial_sums(
                    (&x.load(device)?, center.as_ref()),
                    Some((&upstream, None)),
                    1.0,
                )?;
                tape.add_plane_gradient(target, sums)?;
            }
            if for_center.is_some() || for_shift.is_some() {
                let sums = device.spatial_sums((&upstream, None), None, 1.0)?;
                if let Some(target) = for_center {
                    tape.add_plane_gradient(target, device.scale(scaled(sums.clone())?, -1.0)?)?;
                }
                for_shift.map_or(Ok(()), |target| tape.add_plane_gradient(target, sums))?;
            }
            x.slot.map_or(Ok(()), |slot| tape.add_gradient(&slot, scaled(upstream)?))
        })
    }

    /// A part that the samples share gets the sum of their gradients.
    pub(super) fn add_plane_gradient(
        &mut self,
        (slot, samples): (Slot, usize),
        gradient: RawTensor,
    ) -> Result<()> {
        let is_shared = samples != gradient.samples();
        self.add_gradient(
            &slot,
            if is_shared { self.device.channel_sums(&gradient)? } else { gradient },
        )
    }
}
