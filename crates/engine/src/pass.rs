//! A pass over this rank's share of one batch, in chunks of the plan's size.

use std::ops::Range;

use gantrain_device::Result;

use crate::tape::{Mode, Tape};

pub struct Pass<'a> {
    pub tape: Tape<'a>,
    /// The current chunks. That is all of them, except inside [`Self::accumulate`].
    pub(crate) ranges: Vec<Range<usize>>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(tape: Tape<'a>) -> Self {
        let (own, chunk) = (tape.own_samples(), tape.chunk);
        let starts = own.clone().step_by(chunk);
        Self { tape, ranges: starts.map(|start| start..own.end.min(start + chunk)).collect() }
    }

    /// Gradient accumulation: `work` sees one chunk at a time, and each goes forward and backward
    /// before the next.
    pub fn accumulate(&mut self, work: &mut dyn FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let all = std::mem::take(&mut self.ranges);
        for range in &all {
            self.ranges = vec![range.clone()];
            self.tape.enter(range);
            self.backward_scope(&mut *work)?;
            if all.len() > 1 {
                self.tape.offload_gradients()?;
            }
        }
        self.ranges = all;
        Ok(())
    }

    /// Runs `work` and at once goes backward through it, freeing what it saved on the way.
    pub(crate) fn backward_scope<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let height = self.tape.nodes.len();
        let result = work(self)?;
        while self.tape.nodes.len() > height {
            if let Some(node) = self.tape.nodes.pop() {
                node(self)?;
            }
            if self.tape.produced.buckets.is_some() {
                self.tape.device.ranks().advance();
            }
        }
        Ok(result)
    }

    pub(crate) fn in_mode<T>(&mut self, mode: Mode, work: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.tape.mode, mode);
        let result = work(self);
        self.tape.mode = outer;
        result
    }

    /// Runs `work` without gradients for the weights.
    pub(crate) fn frozen<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.in_mode(Mode { weights_frozen: true, ..self.tape.mode }, work)
    }
}
