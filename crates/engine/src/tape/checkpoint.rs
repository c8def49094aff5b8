//! Activation checkpointing: keeping only a segment's inputs, and computing it again in backward.

use gantrain_device::Result;

use super::{DualTensor, Mode, Slot, SumLog, Tape};
use crate::Pass;
use crate::chunked::{ChunkedTensor, SavedDual};

/// A checkpointed segment. It may run several times, and must give the same result each time.
pub type ChunkBody<'a> = Box<dyn Fn(&mut Tape<'a>, Vec<SavedDual>) -> Result<Vec<SavedDual>> + 'a>;

/// A [`ChunkBody`] for the whole batch.
pub type BatchBody<'a> =
    Box<dyn Fn(&mut Pass<'a>, Vec<ChunkedTensor>) -> Result<Vec<ChunkedTensor>> + 'a>;

/// Runs a segment again, and gives the slots of its outputs.
type Replay<'a> = Box<dyn FnOnce(&mut Pass<'a>) -> Result<Vec<Option<Slot>>> + 'a>;

impl<'a> Tape<'a> {
    /// Checkpoints `body` if the plan has a level of recomputation left. Outer segments come first.
    pub(crate) fn checkpoint_by_plan(
        &mut self,
        inputs: Vec<SavedDual>,
        body: ChunkBody<'a>,
    ) -> Result<Vec<SavedDual>> {
        match self.mode.recompute.checked_sub(1) {
            Some(recompute) => {
                self.in_mode(Mode { recompute, ..self.mode }, |tape| tape.checkpoint(inputs, body))
            }
            None => body(self, inputs),
        }
    }

    /// Runs `body` keeping only its inputs. Backward runs it again on top of the tape.
    pub(crate) fn checkpoint(
        &mut self,
        inputs: Vec<SavedDual>,
        body: ChunkBody<'a>,
    ) -> Result<Vec<SavedDual>> {
        let mode = self.mode;
        if !mode.recording {
            return body(self, inputs);
        }
        let saved = inputs.clone();
        saved.iter().try_for_each(|input| self.shrink(input))?;
        let mut outputs =
            self.in_mode(Mode { recording: false, ..mode }, |tape| body(tape, inputs))?;
        let replay = move |pass: &mut Pass<'a>| {
            let mut outputs = body(&mut pass.tape, saved)?;
            Ok(outputs.iter_mut().flat_map(DualTensor::slots).map(Option::take).collect())
        };
        self.defer(
            outputs.iter_mut().flat_map(DualTensor::slots).collect(),
            mode,
            Box::new(replay),
        );
        Ok(outputs)
    }

    /// Leaves one node for a segment that recorded nothing. If its `outputs` get a gradient,
    /// `replay` runs in `mode`.
    fn defer(&mut self, outputs: Vec<&mut Option<Slot>>, mode: Mode, replay: Replay<'a>) {
        // Fresh slots keep an output that is merely an input, or another output, apart from it.
        let renew = |slot: &mut Option<Slot>| {
            *slot = slot.is_some().then(|| self.new_slot());
            slot.clone()
        };
        let slots: Vec<_> = outputs.into_iter().map(renew).collect();
        if slots.iter().all(Option::is_none) {
            return;
        }
        self.nodes.push(Box::new(move |pass| {
            let upstream: Vec<_> =
                slots.iter().map(|slot| pass.tape.take_saved_gradient(slot.as_ref()?)).collect();
            if upstream.iter().all(Option::is_none) {
                return Ok(());
            }
            pass.tape.offload_gradients()?;
            pass.backward_scope(|pass| {
                let slots = pass.in_mode(mode, replay)?;
                let mut pairs = slots.into_iter().zip(upstream).filter_map(|(a, b)| a.zip(b));
                pairs.try_for_each(|(slot, gradient)| pass.tape.add_saved_gradient(&slot, gradient))
            })
        }));
    }
}

impl<'a> Pass<'a> {
    /// [`Tape::checkpoint_by_plan`] for a block in which layers couple samples.
    pub(crate) fn checkpoint_by_plan(
        &mut self,
        inputs: Vec<ChunkedTensor>,
        body: BatchBody<'a>,
    ) -> Result<Vec<ChunkedTensor>> {
        let outer = self.tape.mode;
        let Some(recompute) = outer.recompute.checked_sub(1).filter(|_| outer.recording) else {
            return body(self, inputs);
        };
        let mode = Mode { recompute, ..outer };
        let saved = inputs.clone();
        self.tape.sum_log = SumLog::Noting(Vec::new());
        let mut outputs =
            self.in_mode(Mode { recording: false, ..mode }, |pass| body(pass, inputs))?;
        let SumLog::Noting(sums) = std::mem::take(&mut self.tape.sum_log) else {
            unreachable!("such blocks do not nest")
        };
        let replay = move |pass: &mut Self| {
            pass.tape.sum_log = SumLog::Replaying(sums.into_iter());
            let mut outputs = body(pass, saved)?;
            pass.tape.sum_log = SumLog::Off;
            Ok(outputs.iter_mut().flat_map(ChunkedTensor::slots).map(Option::take).collect())
        };
        let slots = outputs.iter_mut().flat_map(ChunkedTensor::slots).collect();
        self.tape.defer(slots, mode, Box::new(replay));
        Ok(outputs)
    }
}
