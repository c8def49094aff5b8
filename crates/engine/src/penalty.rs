//! Gradient penalties, exactly, with first-order differentiation only.
//!
//! Let g = ∇ₓD and v = ∂penalty/∂g. With v held constant, the penalty's gradient for the weights
//! equals that of v·g, which is D's directional derivative along v. So one sweep finds g, and a
//! second carries v through D as a tangent and is differentiated like any other forward.

use gantrain_device::Result;

use super::batch::SavedDual;
use super::tape::{DualTensor, Mode, Tape, Variable};
use super::{ChunkedTensor, Pass};

/// The name of the penalty's pass, and of its loss term.
pub const PENALTY: &str = "penalty";

impl<'a> Pass<'a> {
    /// Minimises `penalty(g)`, one value for each sample, where g is the gradient of the sum of
    /// `critic`'s outputs with respect to `points`.
    pub fn penalise(
        &mut self,
        points: ChunkedTensor,
        critic: impl Fn(&mut Self, ChunkedTensor) -> Result<ChunkedTensor>,
        penalty: impl Fn(&mut Tape<'a>, Variable) -> Result<Variable>,
    ) -> Result<()> {
        let gradient = self.input_gradient(&points, &critic)?;
        self.observe("input_grad", &gradient);

        let gradient = self.as_leaves(gradient);
        self.minimise([gradient.clone()], |tape, [gradient]| {
            Ok([(PENALTY, penalty(tape, gradient.primal)?)])
        })?;
        let directions = self.take_gradients(gradient)?;

        let with_tangent = |(point, direction): (SavedDual, SavedDual)| DualTensor {
            tangent: Some(direction.primal),
            ..point
        };
        let chunks = points.chunks.into_iter().zip(directions.chunks).map(with_tangent).collect();
        for score in self.repeating(|pass| critic(pass, ChunkedTensor { chunks }))?.chunks {
            let tangent = self.tape.restore(score)?.tangent;
            self.tape.seed(&tangent.expect("every layer of a critic carries tangents"), 1.0)?;
        }
        Ok(())
    }

    fn input_gradient(
        &mut self,
        points: &ChunkedTensor,
        critic: impl Fn(&mut Self, ChunkedTensor) -> Result<ChunkedTensor>,
    ) -> Result<ChunkedTensor> {
        let (mark, mode) = (self.tape.mark(), self.tape.mode);
        let points = self.as_leaves(points.clone());
        let scores = self
            .in_mode(Mode { weights_frozen: true, ..mode }, |pass| critic(pass, points.clone()))?;
        self.observe("d_mixed", &scores);
        for score in scores.chunks {
            self.tape.seed(&self.tape.restore(score)?.primal, 1.0)?;
        }
        self.unwind(mark)?;
        self.take_gradients(points)
    }

    fn as_leaves(&mut self, mut batch: ChunkedTensor) -> ChunkedTensor {
        batch.chunks.iter_mut().for_each(|chunk| chunk.primal.slot = Some(self.tape.new_slot()));
        batch
    }

    fn take_gradients(&mut self, leaves: ChunkedTensor) -> Result<ChunkedTensor> {
        let gradient_of = |leaf: SavedDual| {
            let found = leaf.primal.slot.as_ref().and_then(|slot| self.tape.take_gradient(slot));
            let gradient =
                found.map_or_else(|| self.tape.device.full(leaf.primal.array.dims(), 0.0), Ok)?;
            self.tape.keep(DualTensor::constant(gradient))
        };
        Ok(ChunkedTensor {
            chunks: leaves.chunks.into_iter().map(gradient_of).collect::<Result<_>>()?,
        })
    }
}
