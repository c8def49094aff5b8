//! Regions: stretches of a network that the plan may forget and compute again in backward.

use gantrain_device::Result;

use super::batch::try_map;
use super::tape::{DualTensor, Mode, Slot, Tape};
use super::{ChunkedTensor, Pass};

/// The body of a region. It may run several times, and must give the same result each time.
pub trait Body<'a, const I: usize, const O: usize>:
    Fn(&mut Tape<'a>, [DualTensor; I]) -> Result<[DualTensor; O]> + 'a
{
}

impl<'a, const I: usize, const O: usize, F> Body<'a, I, O> for F where
    F: Fn(&mut Tape<'a>, [DualTensor; I]) -> Result<[DualTensor; O]> + 'a
{
}

impl<'a> Tape<'a> {
    /// Marks a border where little is live. Regions nest; the plan recomputes the outer ones first.
    pub fn region<const I: usize, const O: usize>(
        &mut self,
        inputs: [DualTensor; I],
        body: impl Body<'a, I, O>,
    ) -> Result<[DualTensor; O]> {
        match self.mode.recompute.checked_sub(1) {
            Some(recompute) => {
                self.in_mode(Mode { recompute, ..self.mode }, |tape| tape.recomputed(inputs, body))
            }
            None => body(self, inputs),
        }
    }

    /// Runs `body` keeping only its inputs, under every plan. Backward runs it again on top of the tape.
    pub fn recomputed<const I: usize, const O: usize>(
        &mut self,
        inputs: [DualTensor; I],
        body: impl Body<'a, I, O>,
    ) -> Result<[DualTensor; O]> {
        let mode = self.mode;
        if !mode.recording {
            return body(self, inputs);
        }
        let kept = try_map(inputs.clone(), |input| self.keep(input))?;
        let mut outputs =
            self.in_mode(Mode { recording: false, ..mode }, |tape| body(tape, inputs))?;
        self.defer(
            outputs.iter_mut().flat_map(DualTensor::slots),
            mode,
            move |Pass { tape, .. }| {
                let inputs = try_map(kept, |input| tape.restore(input))?;
                Ok(body(tape, inputs)?
                    .iter_mut()
                    .flat_map(DualTensor::slots)
                    .map(Option::take)
                    .collect())
            },
        );
        Ok(outputs)
    }

    /// Leaves one node for a region that recorded nothing. If its `outputs` get a gradient, `replay`
    /// runs it again in `mode` and gives their new slots.
    fn defer<'s>(
        &mut self,
        outputs: impl Iterator<Item = &'s mut Option<Slot>>,
        mode: Mode,
        replay: impl FnOnce(&mut Pass<'a>) -> Result<Vec<Option<Slot>>> + 'a,
    ) {
        // Fresh slots keep an output that is merely an input, or another output, apart from it.
        let renew = |slot: &mut Option<Slot>| {
            *slot = slot.is_some().then(|| self.new_slot());
            slot.clone()
        };
        let slots: Vec<_> = outputs.map(renew).collect();
        if slots.iter().all(Option::is_none) {
            return;
        }
        self.nodes.push(Box::new(move |pass| {
            let upstream: Vec<_> =
                slots.iter().map(|slot| pass.tape.take_gradient(slot.as_ref()?)).collect();
            if upstream.iter().all(Option::is_none) {
                return Ok(());
            }
            let mark = pass.tape.mark();
            let slots = pass.in_mode(Mode { repeating: true, ..mode }, replay)?;
            for (slot, gradient) in
                slots.into_iter().zip(upstream).filter_map(|(slot, gradient)| slot.zip(gradient))
            {
                pass.tape.add_gradient(&slot, gradient)?;
            }
            pass.unwind(mark)
        }));
    }
}

impl<'a> Pass<'a> {
    /// Like [`Tape::region`], for a block in which layers may couple samples.
    pub fn region(
        &mut self,
        input: ChunkedTensor,
        body: impl Fn(&mut Self, ChunkedTensor) -> Result<ChunkedTensor> + 'a,
    ) -> Result<ChunkedTensor> {
        let outer = self.tape.mode;
        let Some(recompute) = outer.recompute.checked_sub(1).filter(|_| outer.recording) else {
            return body(self, input);
        };
        let mode = Mode { recompute, ..outer };
        let mut output =
            self.in_mode(Mode { recording: false, ..mode }, |pass| body(pass, input.clone()))?;
        self.tape.defer(output.chunks.iter_mut().flat_map(DualTensor::slots), mode, move |pass| {
            Ok(body(pass, input)?
                .chunks
                .iter_mut()
                .flat_map(DualTensor::slots)
                .map(Option::take)
                .collect())
        });
        Ok(output)
    }
}
