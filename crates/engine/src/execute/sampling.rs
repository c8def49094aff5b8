//! Computes tensors for their values, without gradients.

use std::cell::Cell;

use gantrain_device::Result;
use gantrain_graph::Tensor;
use gantrain_graph::ir::{LoopBody, Node, ancestors, node, placeholder};
use gantrain_host::HostMemory;

use super::segments::{run_chunk, run_program};
use super::{Context, GRAPH_BYTES};
use crate::Attempt;
use crate::schedule::TailOp;
use crate::tape::{DualTensor, Tape};

/// A loop needs the same memory in every iteration after the first.
const ITERATIONS_FOR_MEMORY: usize = 2;

impl Attempt<'_> {
    /// `write` gets the number of an output and its next value. Each output's values come in
    /// order, for the samples that this rank computes. `on_progress` receives how much of a long loop is done, from 0 to 1.
    pub fn infer(
        &mut self,
        pass: &'static str,
        outputs: &[Tensor],
        write: &mut dyn FnMut(usize, f64),
        on_progress: &dyn Fn(f64),
    ) -> Result<()> {
        for output in outputs {
            let is_batch = !node(output).is_shared && node(output).dims[0] == 1;
            assert!(is_batch, "sampling needs one image for each sample, and got {output:?}");
        }
        let done = Cell::new(0.0);
        let advance = |share: f64| {
            done.set(done.get() + share);
            on_progress(done.get().min(1.0))
        };
        let context = Context { on_progress: Some(&advance), ..Context::default() };
        self.pass(pass, |pass| {
            pass.tape.device.reserve_on_host(GRAPH_BYTES)?;
            let size = ancestors(outputs, &|_| false).len();
            let program = context.compile(&pass.tape, &Vec::from_iter(outputs), &[], size)?;
            run_program(pass, &context, &program, Vec::new(), &mut |tape, output, value| {
                tape.saved_to_host(&value.primal.tensor, &mut |value| write(output, value))
            })
        })
    }
}

pub fn iterate<'a>(
    tape: &mut Tape<'a>,
    context: &'a Context<'a>,
    own: &Node,
    start: DualTensor,
    count: usize,
    body: &LoopBody,
) -> Result<DualTensor> {
    let is_dry_run = tape.device.is_dry_run();
    let is_cut_short = tape.produced.memory_only || is_dry_run;
    let share = tape.mode.samples as f64 / (tape.own_samples().len() * count) as f64;
    let mut state = vec![start.save()];
    for iteration in 0..if is_cut_short { count.min(ITERATIONS_FOR_MEMORY) } else { count } {
        tape.device.reserve_on_host(GRAPH_BYTES)?;
        let before = placeholder(&own.inputs[0]);
        let after = body(iteration, &before);
        assert!(after.shape() == before.shape(), "a loop turns {before:?} into {after:?}");
        let size = ancestors([&after], &|_| false).len();
        let program = context.compile(tape, &[&after], &[&before], size)?;
        assert!(program.head.is_empty(), "the body of `iterate` cannot look across samples");
        for item in &program.tail.items {
            if let TailOp::Branch(segment, _) = &item.kind {
                state = run_chunk(tape, context, segment, state)?;
            }
        }
        context.singular.borrow_mut().clear();
        if !is_dry_run {
            context.on_progress.inspect(|advance| advance(share));
        }
    }
    state.remove(0).load(tape.device)
}
