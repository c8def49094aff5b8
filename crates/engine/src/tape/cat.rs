//! Concatenating and slicing tensors, on the tape.

use std::ops::Range;

use gantrain_device::{Axis, Device, RawTensor, Result, SavedTensor};

use super::{Tape, Variable};

impl Tape<'_> {
    pub fn cat(&mut self, axis: Axis, a: Variable, b: Variable) -> Result<Variable> {
        let first = a.dims()[axis as usize];
        let second = b.dims()[axis as usize];
        let y = self.device.cat(axis, &[(&a.tensor, 0..first), (&b.tensor, 0..second)])?;
        let tracked = a.slot.is_some() || b.slot.is_some();
        let parts = [(a.slot, 0..first), (b.slot, first..first + second)];
        self.record(y, tracked, move |tape, upstream| {
            for (slot, range) in parts {
                if let Some(slot) = slot {
                    tape.add_gradient(&slot, tape.device.cat(axis, &[(&upstream, range)])?)?;
                }
            }
            Ok(())
        })
    }

    /// A copy of a part of `x`.
    pub fn narrow(&mut self, x: Variable, axis: Axis, range: Range<usize>) -> Result<Variable> {
        let mut dims = x.dims();
        let y = self.device.cat(axis, &[(&x.tensor, range.clone())])?;
        let before = range.start;
        let after = dims[axis as usize] - range.end;
        dims[axis as usize] = before.max(after).max(1);
        self.record_unary(x.slot, y, move |device, upstream| {
            let zeros = device.full(dims, 0.0)?;
            let parts = [(&zeros, 0..before), (&upstream, 0..range.len()), (&zeros, 0..after)];
            device.cat(
                axis,
                &Vec::from_iter(parts.into_iter().filter(|(_, range)| !range.is_empty())),
            )
        })
    }

    /// [`Self::narrow`] where only the plan asks for it. Other plans round nothing there, so it must not.
    pub(super) fn narrow_unrounded(
        &mut self,
        x: Variable,
        axis: Axis,
        range: Range<usize>,
    ) -> Result<Variable> {
        let half = self.half.take();
        let part = self.narrow(x, axis, range);
        self.half = half;
        part
    }

    /// Moves the samples of `chunks`, which lie in the ranges `from`, into chunks of the ranges `to`.
    pub(crate) fn rechunk(
        &mut self,
        chunks: Vec<Variable>,
        from: Vec<Range<usize>>,
        to: &[Range<usize>],
    ) -> Result<Vec<Variable>> {
        if from == to {
            return Ok(chunks);
        }
        let (tensors, inputs): (Vec<SavedTensor>, Vec<_>) =
            chunks.into_iter().map(|chunk| (chunk.tensor.into(), chunk.slot)).unzip();
        let [_, channels, height, width] = tensors[0].dims();
        let tracked = inputs.iter().any(Option::is_some);
        let output = |range| {
            let tensor = gather(self.device, &tensors, &from, range)?;
            Ok(Variable { tensor, slot: tracked.then(|| self.new_slot()) })
        };
        let outputs = to.iter().map(output).collect::<Result<Vec<_>>>()?;
        let (slots, to): (Vec<_>, _) =
            (outputs.iter().filter_map(|var| var.slot.clone()).collect(), to.to_vec());
        self.push(move |tape| {
            let found: Vec<_> = slots.iter().map(|slot| tape.take_saved_gradient(slot)).collect();
            if found.iter().all(Option::is_none) {
                return Ok(());
            }
            let or_zeros = |(gradient, range): (Option<SavedTensor>, &Range<usize>)| {
                let zeros = || tape.device.full([range.len(), channels, height, width], 0.0);
                gradient.map_or_else(|| zeros().map(SavedTensor::from), Ok)
            };
            let upstream = found.into_iter().zip(&to).map(or_zeros).collect::<Result<Vec<_>>>()?;
            let mut pairs =
                inputs.into_iter().zip(&from).filter_map(|(slot, range)| Some((slot?, range)));
            pairs.try_for_each(|(slot, range)| {
                tape.add_gradient(&slot, gather(tape.device, &upstream, &to, range)?)
            })
        });
        Ok(outputs)
    }
}

/// The `wanted` samples, out of `tensors` that hold those in the ranges `held`.
pub(crate) fn gather(
    device: &Device,
    tensors: &[SavedTensor],
    held: &[Range<usize>],
    wanted: &Range<usize>,
) -> Result<RawTensor> {
    let mut parts = Vec::new();
    for (tensor, held) in tensors.iter().zip(held) {
        let start = wanted.start.max(held.start);
        let end = wanted.end.min(held.end);
        if held == wanted {
            return tensor.load(device);
        } else if start < end {
            parts.push((tensor.load(device)?, start - held.start..end - held.start));
        }
    }
    device.cat(
        Axis::Samples,
        &Vec::from_iter(parts.iter().map(|(tensor, range)| (tensor, range.clone()))),
    )
}
