//! Goes through a program's items, and frees each value after its last use.

use std::rc::Rc;

use gantrain_device::Result;
use gantrain_graph::ir::{Op, node};

use super::{Context, coupling, ops, tiles};
use crate::Pass;
use crate::chunked::{ChunkedTensor, SavedDual};
use crate::schedule::{BatchOp, ChunkOp, Item, Program, Recompute, Segment, TailOp};
use crate::tape::{ChunkBody, DualTensor, Tape};

/// Receives each root's value for one chunk, and may seed its gradient.
pub type OnRoot<'r, 'a> = &'r mut dyn FnMut(&mut Tape<'a>, usize, SavedDual) -> Result<()>;

/// The values that are alive. There are only ever a few.
struct Values<V>(Vec<(usize, V)>);

impl<V: Clone> Values<V> {
    fn new(ids: &[usize], values: Vec<V>) -> Self {
        Self(ids.iter().copied().zip(values).collect())
    }

    fn get(&self, ids: &[usize]) -> Vec<V> {
        let find = |id: &usize| self.0.iter().find(|(own, _)| own == id).expect("it is alive");
        ids.iter().map(|id| find(id).1.clone()).collect()
    }

    /// An input that nothing else holds any more can be overwritten.
    fn take_inputs<K>(&mut self, item: &Item<K>) -> Vec<V> {
        let inputs = self.get(&item.inputs);
        self.0.retain(|(id, _)| !item.last_uses.contains(id));
        inputs
    }

    fn put_outputs<K>(&mut self, item: &Item<K>, outputs: Vec<V>) {
        self.0.extend(item.outputs.iter().copied().zip(outputs));
    }
}

impl Values<SavedDual> {
    /// Later users share this copy. Each would otherwise load and save one of its own.
    fn keep_loaded<K>(&mut self, item: &Item<K>, loaded: &[DualTensor]) {
        for (id, value) in &mut self.0 {
            if let Some(place) = item.inputs.iter().position(|input| input == id)
                && value.primal.tensor.on_device().is_none()
            {
                *value = loaded[place].clone().save();
            }
        }
    }

    /// Offloads or packs the values that the item does not use, such as a U-Net's skips.
    fn shrink_idle<K>(&self, item: &Item<K>, tape: &Tape) -> Result<()> {
        let mut idle = self.0.iter().filter(|(id, _)| !item.inputs.contains(id));
        idle.try_for_each(|(_, value)| tape.shrink(value))
    }
}

/// Goes forward and backward through the pass's current chunks.
pub fn run_program<'a>(
    pass: &mut Pass<'a>,
    context: &'a Context<'a>,
    program: &Program,
    given: Vec<ChunkedTensor>,
    on_root: OnRoot<'_, 'a>,
) -> Result<()> {
    pass.backward_scope(|pass| {
        let mut values = Values(given.into_iter().enumerate().collect());
        run_batch_items(pass, context, &program.head, &mut values)?;
        let mut chunks = side_by_side({ values }.get(&program.tail.inputs));
        pass.accumulate(&mut |pass| {
            let mut values = Values::new(&program.tail.inputs, chunks());
            for item in &program.tail.items {
                values.shrink_idle(item, &pass.tape)?;
                let inputs = values.take_inputs(item);
                match &item.kind {
                    TailOp::Shared(segment) => values
                        .put_outputs(item, run_chunk(&mut pass.tape, context, segment, inputs)?),
                    TailOp::Branch(segment, root) => pass.backward_scope(|pass| {
                        let value = run_chunk(&mut pass.tape, context, segment, inputs)?.remove(0);
                        on_root(&mut pass.tape, *root, value)
                    })?,
                }
            }
            Ok(())
        })
    })
}

/// Gives the tensors' first chunks, then their second chunks, and so on. A shared tensor's only
/// chunk comes every time.
fn side_by_side(tensors: Vec<ChunkedTensor>) -> impl FnMut() -> Vec<SavedDual> {
    let mut tensors =
        Vec::from_iter(tensors.into_iter().map(|own| (own.chunks.into_iter(), own.is_shared)));
    move || {
        let next = tensors.iter_mut().map(|(chunks, is_shared)| match is_shared {
            true => chunks.as_slice().first().cloned(),
            false => chunks.next(),
        });
        next.collect::<Option<_>>().expect("a tensor has a chunk for each range")
    }
}

fn run_batch_items<'a>(
    pass: &mut Pass<'a>,
    context: &'a Context<'a>,
    items: &[Item<BatchOp>],
    values: &mut Values<ChunkedTensor>,
) -> Result<()> {
    for item in items {
        let mut inputs = values.take_inputs(item);
        let outputs = match &item.kind {
            BatchOp::Couple(tensor) => {
                vec![coupling::run(pass, context, tensor, inputs.remove(0))?]
            }
            BatchOp::PerChunk { segment, needs_gradient, shared_outputs } => {
                let is_checkpointed = *needs_gradient && pass.ranges.len() > 1;
                let mut outputs = Vec::from_iter(
                    shared_outputs
                        .iter()
                        .map(|&is_shared| ChunkedTensor { chunks: Vec::new(), is_shared }),
                );
                let mut chunks = side_by_side(inputs);
                for range in pass.ranges.clone() {
                    let tape = &mut pass.tape;
                    tape.enter(&range);
                    let results = match is_checkpointed {
                        true => tape.checkpoint(chunks(), body(context, segment))?,
                        false => run_chunk(tape, context, segment, chunks())?,
                    };
                    for (output, chunk) in outputs.iter_mut().zip(results) {
                        tape.shrink(&chunk)?;
                        output.chunks.push(chunk);
                    }
                }
                outputs
            }
            BatchOp::Block(segment) => {
                let segment = segment.clone();
                let body = move |pass: &mut Pass<'a>, inputs| {
                    let mut values = Values::new(&segment.inputs, inputs);
                    run_batch_items(pass, context, &segment.items, &mut values)?;
                    Ok(values.get(&segment.outputs))
                };
                pass.checkpoint_by_plan(inputs, Box::new(body))?
            }
        };
        values.put_outputs(item, outputs);
    }
    Ok(())
}

fn body<'a>(context: &'a Context<'a>, segment: &Rc<Segment<ChunkOp>>) -> ChunkBody<'a> {
    let segment = segment.clone();
    Box::new(move |tape, inputs| run_chunk(tape, context, &segment, inputs))
}

pub fn run_chunk<'a>(
    tape: &mut Tape<'a>,
    context: &'a Context<'a>,
    segment: &Segment<ChunkOp>,
    inputs: Vec<SavedDual>,
) -> Result<Vec<SavedDual>> {
    let mut values = Values::new(&segment.inputs, inputs);
    for item in &segment.items {
        let inputs = values.take_inputs(item);
        let outputs = match &item.kind {
            ChunkOp::Identity => inputs,
            ChunkOp::Load(tensor) => {
                // Only this rank's samples are held.
                let own = node(tensor);
                let first = if own.is_shared { 0 } else { tape.own_samples().start * own.dims[0] };
                let rows = tape.rows_of(own);
                let rows = rows.start - first..rows.end - first;
                vec![SavedDual::of(context.held.borrow()[&own.id].rows(&rows, tape)?)]
            }
            ChunkOp::Compute(tensor)
                if tape.tile.is_some() && matches!(node(tensor).op, Op::Reshape) =>
            {
                let [_, channels, height, width] = node(tensor).dims;
                let dims = [tape.rows_of(node(tensor)).len(), channels, height, width];
                let x = { inputs }.remove(0);
                let output = x.map_linear(|x| Ok(tape.reshape_saved(x, dims)))?;
                tape.tap_saved(tensor, &output)?;
                vec![output]
            }
            ChunkOp::Tiled(stretch) => {
                values.shrink_idle(item, tape)?;
                tiles::run(tape, context, stretch, inputs)?
            }
            ChunkOp::Compute(tensor) => {
                let inputs = inputs.into_iter().map(|input| input.load(tape.device));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                values.keep_loaded(item, &inputs);
                let output = ops::apply(tape, context, node(tensor), None, inputs)?;
                tape.tap(tensor, &output.primal)?;
                vec![output.save()]
            }
            ChunkOp::Part(part, recompute) => {
                values.shrink_idle(item, tape)?;
                match (recompute, tape.offloads_activations) {
                    (Recompute::Always, _) => tape.checkpoint(inputs, body(context, part))?,
                    (Recompute::ByPlan, _) | (Recompute::WhenOffloading, true) => {
                        tape.checkpoint_by_plan(inputs, body(context, part))?
                    }
                    _ => run_chunk(tape, context, part, inputs)?,
                }
            }
        };
        values.put_outputs(item, outputs);
    }
    Ok(values.get(&segment.outputs))
}
