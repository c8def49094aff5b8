//! Gradient penalties, exactly, with first-order differentiation only.
//!
//! Let g = ∇ₓD and v = ∂penalty/∂g. With v held constant, the penalty's gradient for the weights
//! equals that of v·g, which is D's directional derivative along v. So one sweep finds g, and a
//! second carries v through D as a tangent and is differentiated like any other forward. If the
//! points come from trained weights too, a third takes their gradient back to those.

use gantrain_device::{Result, SavedTensor};
use gantrain_graph::Tensor;
use gantrain_graph::ir::{Node, Op, ancestors, node};

use super::Context;
use super::segments::{OnRoot, run_program};
use crate::Pass;
use crate::chunked::{ChunkedTensor, SavedDual};
use crate::schedule::{Group, Program};

/// The programs for one `grad`.
struct Sweeps<'g> {
    gradient: &'g Tensor,
    points: Program,
    frozen: Program,
    with_tangent: Program,
    trained_points: Option<Program>,
}

pub fn run<'a>(
    pass: &mut Pass<'a>,
    context: &'a Context<'a>,
    group: &Group,
    on_root: OnRoot<'_, 'a>,
) -> Result<()> {
    let roots = Vec::from_iter(group.roots.iter().map(|root| &root.tensor));
    let is_held = |node: &Node| context.held.borrow().contains_key(&node.id);
    let mut tensors = ancestors(roots.iter().copied(), &is_held);
    tensors.retain(|tensor| !is_held(node(tensor)));
    let is_coupled = tensors.iter().any(|tensor| node(tensor).op.couples_samples());
    tensors.retain(|tensor| matches!(node(tensor).op, Op::Grad));

    let compile = |pass: &mut Pass, root: &Tensor, given: &[&Tensor]| {
        context.compile(&pass.tape, &[root], given, group.size)
    };
    let mut all_sweeps = Vec::new();
    for &gradient in &tensors {
        let [scores, points] = [0, 1].map(|input| &node(gradient).inputs[input]);
        all_sweeps.push(Sweeps {
            gradient,
            points: pass.frozen(|pass| compile(pass, points, &[]))?,
            frozen: pass.frozen(|pass| compile(pass, scores, &[points]))?,
            with_tangent: compile(pass, scores, &[points])?,
            trained_points: group
                .trained_points
                .contains(&node(points).id)
                .then(|| compile(pass, points, &[]))
                .transpose()?,
        });
    }
    let penalty = context.compile(&pass.tape, &roots, &tensors, group.size)?;

    let mut after_points = Vec::new();
    for [scores, points] in tensors.iter().map(|own| [0, 1].map(|at| &node(own).inputs[at])) {
        let is_given =
            |own: &Node| own.id == node(points).id && !group.trained_points.contains(&own.id);
        let found = ancestors([scores], &|own| is_given(own) || is_held(own));
        after_points.extend(found.into_iter().map(|own| node(own).id));
    }

    let mut work = |pass: &mut Pass<'a>| {
        let mut all_points = Vec::new();
        let mut gradients = Vec::new();
        for sweeps in &all_sweeps {
            let (points, gradient) = pass.frozen(|pass| sweeps.first(pass, context))?;
            all_points.push(points);
            gradients.push(as_leaves(pass, gradient));
        }
        run_program(pass, context, &penalty, gradients.clone(), on_root)?;
        if is_coupled {
            let is_spent = |id: &u64| group.releases.contains(id) && !after_points.contains(id);
            context.held.borrow_mut().retain(|id, _| !is_spent(id));
        }
        for ((sweeps, points), gradient) in all_sweeps.iter().zip(all_points).zip(gradients) {
            let kept = tangent_scale(pass);
            let directions = take_gradients(pass, gradient, kept)?;
            sweeps.second(pass, context, points, directions)?;
        }
        Ok(())
    };
    if is_coupled { work(pass) } else { pass.accumulate(&mut work) }
}

impl Sweeps<'_> {
    /// Gives the points, and the gradient at them.
    fn first<'a>(
        &self,
        pass: &mut Pass<'a>,
        context: &'a Context<'a>,
    ) -> Result<(ChunkedTensor, ChunkedTensor)> {
        let mut points = ChunkedTensor::default();
        run_program(pass, context, &self.points, Vec::new(), &mut |tape, _, chunk| {
            let chunk = chunk.detached();
            tape.shrink(&chunk)?;
            points.chunks.push(chunk);
            Ok(())
        })?;
        let leaves = as_leaves(pass, points.clone());
        let repeat_all =
            |all| context.reused.borrow_mut().iter_mut().for_each(|own| own.repeats_all = all);
        repeat_all(true);
        run_program(pass, context, &self.frozen, vec![leaves.clone()], &mut |tape, _, scores| {
            tape.seed(&scores.primal, 1.0)
        })?;
        repeat_all(false);
        let gradient = take_gradients(pass, leaves, 1.0)?;
        if pass.tape.produced.observed.is_some() {
            for (range, chunk) in pass.ranges.clone().iter().zip(&gradient.chunks) {
                pass.tape.enter(range);
                pass.tape.tap_saved(self.gradient, chunk)?;
            }
        }
        Ok((points, gradient))
    }

    fn second<'a>(
        &self,
        pass: &mut Pass<'a>,
        context: &'a Context<'a>,
        mut points: ChunkedTensor,
        directions: ChunkedTensor,
    ) -> Result<()> {
        for (point, direction) in points.chunks.iter_mut().zip(directions.chunks) {
            point.tangent = Some(direction.primal);
        }
        let mut slots = Vec::new();
        if self.trained_points.is_some() {
            points = as_leaves(pass, points);
            slots.extend(points.chunks.iter().map(|chunk| chunk.primal.slot.clone()));
        }
        let weight = tangent_scale(pass).recip();
        run_program(pass, context, &self.with_tangent, vec![points], &mut |tape, _, scores| {
            tape.seed(&scores.tangent.expect("the scores depend on the points"), weight)
        })?;
        let Some(program) = &self.trained_points else { return Ok(()) };
        let mut slots = slots.into_iter().flatten();
        run_program(pass, context, program, Vec::new(), &mut |tape, _, points| {
            let gradient = slots.next().and_then(|slot| tape.take_saved_gradient(&slot));
            points
                .primal
                .slot
                .zip(gradient)
                .map_or(Ok(()), |(slot, own)| tape.add_saved_gradient(&slot, own))
        })
    }
}

fn as_leaves(pass: &mut Pass, mut tensor: ChunkedTensor) -> ChunkedTensor {
    tensor.chunks.iter_mut().for_each(|chunk| chunk.primal.slot = Some(pass.tape.new_slot()));
    tensor
}

/// In fp16 a large image's tangents would underflow, so they take half of the loss scale's exponent.
fn tangent_scale(pass: &Pass) -> f64 {
    pass.tape.produced.loss_scale.map_or(1.0, |scale| 2f64.powi((scale.exponent / 2).into()))
}

/// Each sweep is seeded with the loss scale. What it hands to the next is scaled by `kept` instead.
fn take_gradients(pass: &mut Pass, leaves: ChunkedTensor, kept: f64) -> Result<ChunkedTensor> {
    let tape = &mut pass.tape;
    let gradient_of = |leaf: SavedDual| {
        let found = leaf.primal.slot.as_ref().and_then(|slot| tape.take_saved_gradient(slot));
        let zeros = || tape.saved_full(leaf.primal.tensor.dims(), 0.0);
        let mut gradient: SavedTensor = found.map_or_else(zeros, Ok)?;
        if let Some(scale) = tape.produced.loss_scale {
            gradient = tape.scale_saved(gradient, kept / scale.factor())?;
        }
        let gradient = SavedDual::of(gradient);
        tape.shrink(&gradient).map(|()| gradient)
    };
    leaves.chunks.into_iter().map(gradient_of).collect::<Result<_>>().map(ChunkedTensor::of)
}
