//! Computes one update of a training step.

use std::cell::Cell;

use gantrain_device::{DeviceError, Result, SavedTensor};
use gantrain_graph::ir::{Exchange, Op, node};
use gantrain_graph::{Buffers, PENALTY, Step, Tensor, Update, trace_step};
use gantrain_host::HostMemory;

use super::reuse::Reused;
use super::segments::run_program;
use super::{Context, GRAPH_BYTES, penalty, spectral};
use crate::buckets::Buckets;
use crate::chunked::{ChunkedTensor, SavedDual};
use crate::schedule::{Group, Purpose, Root, Schedule};
use crate::state::STASH_PREFIX;
use crate::tape::Tape;
use crate::{Attempt, Pass};

impl Attempt<'_> {
    /// Computes the gradients of the update called `name`, in the step that `describe` writes.
    pub fn train(
        &mut self,
        updates: &[Update],
        name: &'static str,
        describe: &dyn Fn(&mut Step),
    ) -> Result<()> {
        let index = updates.iter().position(|update| update.name == name);
        let index = index.unwrap_or_else(|| panic!("the step has no update called `{name}`"));
        let selection = self.selection;
        self.begin(&updates[index]);
        let penalty_pass = if name.ends_with(PENALTY) { name } else { PENALTY };
        let context = Context::default();
        let reuses_results = self.reuses_results && !self.device.is_on_gpu();
        if index == 0 {
            self.device.forget_results();
        }
        let schedule = self.pass(name, |Pass { tape, .. }| {
            tape.device.reserve_on_host(GRAPH_BYTES)?;
            let buffers = StateBuffers { tape, failure: Cell::new(None) };
            let graph = trace_step(updates, &buffers, describe);
            buffers.failure.take().map_or(Ok(()), Err)?;
            let schedule = Schedule::new(&graph, updates, index, selection);
            for (tensor, name) in &schedule.stashed {
                context.held.borrow_mut().insert(node(tensor).id, stashed(tape, tensor, name)?);
            }
            let reused =
                Reused { first_id: graph.first_id, later: Default::default(), repeats_all: false };
            context.reused.replace(reuses_results.then_some(reused));
            spectral::iterate(tape, &context, &schedule.power_iterations)?;
            if tape.has_other_ranks() {
                tape.produced.buckets = Some(Buckets::new(tape, name, &schedule.groups)?);
            }
            Ok(schedule)
        })?;

        let completions = spectral::completions(&context, &schedule.groups);
        for (index, (group, completed)) in schedule.groups.iter().zip(completions).enumerate() {
            if let Some(reused) = &mut *context.reused.borrow_mut() {
                let in_groups = schedule.groups[index + 1..].iter().flat_map(|group| &group.convs);
                reused.later = in_groups.chain(&schedule.later_convs).copied().collect();
            }
            self.pass(if group.is_penalty { penalty_pass } else { name }, |pass| {
                match group.has_loss() {
                    true => run_group(pass, &context, index, group)?,
                    false => pass.frozen(|pass| run_group(pass, &context, index, group))?,
                }
                context.held.borrow_mut().retain(|id, _| !group.releases.contains(id));
                let tape = &mut pass.tape;
                completed
                    .into_iter()
                    .try_for_each(|own| spectral::complete(tape, &context, own))?;
                tape.end_group(index)
            })?;
        }
        if schedule.later_convs.is_empty() {
            self.device.forget_results();
        }
        if schedule.running_means.is_empty() {
            return Ok(());
        }
        self.pass(name, |Pass { tape, .. }| {
            let mut effects = schedule.running_means.iter();
            effects.try_for_each(|effect| update_running_mean(tape, &context, effect))
        })
    }
}

struct StateBuffers<'t, 'a> {
    tape: &'t Tape<'a>,
    /// A recipe cannot handle a device's error, so it is kept for afterwards.
    failure: Cell<Option<DeviceError>>,
}

impl Buffers for StateBuffers<'_, '_> {
    fn shape(&self, name: &str) -> [usize; 3] {
        <[usize; 3]>::try_from(&self.tape.state.entry(name).shape[..]).expect("it holds an image")
    }

    fn number(&self, name: &str) -> f64 {
        let fetched = self.tape.state.weight(name).item(self.tape.device);
        fetched.map_err(|error| self.failure.set(Some(error))).unwrap_or(0.0)
    }
}

fn run_group<'a>(
    pass: &mut Pass<'a>,
    context: &'a Context<'a>,
    number: usize,
    group: &Group,
) -> Result<()> {
    let mut results = vec![ChunkedTensor::default(); group.roots.len()];
    let mut on_root = |tape: &mut Tape<'a>, index: usize, value: SavedDual| {
        take_root(tape, &group.roots[index], value, &mut results[index].chunks)
    };
    if group.is_penalty {
        penalty::run(pass, context, group, &mut on_root)?;
    } else {
        let roots = Vec::from_iter(group.roots.iter().map(|root| &root.tensor));
        let program = context.compile(&pass.tape, &roots, &[], group.size)?;
        let samples = pass.tape.own_samples().len();
        if let Some(buckets) = &mut pass.tape.produced.buckets {
            buckets.expect(number, &program, samples);
        }
        run_program(pass, context, &program, Vec::new(), &mut on_root)?;
    }

    let tape = &mut pass.tape;
    for (Root { tensor, purpose }, result) in group.roots.iter().zip(results) {
        let (held, result) = match purpose {
            Purpose::Hold => (tensor, result),
            Purpose::Pool(pool) => {
                let images = exchange(tape, pool, whole_batch(tape, tensor, result)?);
                let own = images[tape.own_samples()].iter().cloned().map(SavedDual::of);
                (pool, ChunkedTensor::of(own.collect()))
            }
            Purpose::Stash(name) => {
                let [rows, channels, height, width] = node(tensor).dims;
                for (sample, value) in whole_batch(tape, tensor, result)?.into_iter().enumerate() {
                    let shape = [rows * channels, height, width];
                    tape.set_buffer(&stash_name(name, sample), &shape, value);
                }
                continue;
            }
            Purpose::Statistic => {
                let value = result.chunks[0].primal.tensor.load(tape.device)?;
                context.statistics.borrow_mut().entry(node(tensor).id).or_insert(value);
                continue;
            }
            Purpose::Loss { .. } | Purpose::Compute => continue,
        };
        context.held.borrow_mut().insert(node(held).id, result);
    }
    Ok(())
}

/// What goes into the state is the same on every rank, so each needs all samples.
fn whole_batch(tape: &Tape, tensor: &Tensor, own: ChunkedTensor) -> Result<Vec<SavedTensor>> {
    let own = own.chunks.into_iter().map(|sample| sample.primal.tensor).collect();
    if node(tensor).is_shared { Ok(own) } else { tape.all_samples(own) }
}

/// Seeds a loss, or adds the chunk to `kept`. What goes into the state is kept sample by sample,
/// so that it does not depend on the plan.
fn take_root(
    tape: &mut Tape,
    root: &Root,
    value: SavedDual,
    kept: &mut Vec<SavedDual>,
) -> Result<()> {
    let own = node(&root.tensor);
    match root.purpose {
        Purpose::Loss { name, factor, weight } => {
            tape.minimize(name, &value.load(tape.device)?.primal, factor, weight)?
        }
        _ if own.is_shared && !kept.is_empty() => {}
        Purpose::Compute => {}
        Purpose::Statistic => kept.push(value.detached()),
        Purpose::Hold => {
            kept.push(value.detached());
            tape.shrink(&kept[kept.len() - 1])?;
        }
        Purpose::Stash(_) | Purpose::Pool(_) => {
            let rows = value.primal.tensor.dims()[0];
            let whole = value.primal.tensor;
            // Each sample would load the chunk again.
            let whole = if tape.is_tiled(whole.dims()) {
                whole
            } else {
                { whole }.load(tape.device)?.into()
            };
            let chunk = ChunkedTensor::of(vec![SavedDual::of(whole)]);
            for start in (0..rows).step_by(own.dims[0]) {
                let sample = chunk.rows(&(start..start + own.dims[0]), tape)?;
                if tape.offloads_activations {
                    sample.offload(tape.device)?;
                }
                kept.push(SavedDual::of(sample));
            }
        }
    }
    Ok(())
}

fn stash_name(name: &str, sample: usize) -> String {
    format!("{STASH_PREFIX}{name}.{sample}")
}

/// An update that is only being tried for its memory, before the earlier ones have run, gets zeros.
/// Its outcome says so, and must not be committed.
fn stashed(tape: &mut Tape, tensor: &Tensor, name: &str) -> Result<ChunkedTensor> {
    let own = node(tensor);
    let samples = if own.is_shared { 0..1 } else { tape.own_samples() };
    let sample = |sample| {
        let name = stash_name(name, sample);
        match tape
            .latest(&name)
            .filter(|entry| entry.shape.iter().product::<usize>() == own.elements())
        {
            Some(entry) => Ok(SavedDual::of(entry.tensor.clone().reshape(own.dims))),
            None => {
                tape.produced.missing_stash.get_or_insert(name);
                Ok(SavedDual::of(tape.saved_full(own.dims, 0.0)?))
            }
        }
    };
    samples.map(sample).collect::<Result<_>>().map(ChunkedTensor::of)
}

fn exchange(tape: &mut Tape, pool: &Tensor, mut images: Vec<SavedTensor>) -> Vec<SavedTensor> {
    let pool = node(pool);
    let Op::ImagePool(exchanges) = &pool.op else { unreachable!("only a pool exchanges") };
    for (image, exchange) in images.iter_mut().zip(exchanges) {
        let (Exchange::Store(slot) | Exchange::Swap(slot)) = exchange else { continue };
        let old = tape.latest(slot).filter(|_| matches!(exchange, Exchange::Swap(_))).cloned();
        let new = image.clone();
        tape.set_buffer(slot, &new.dims()[1..], new);
        // Images of different sizes cannot share a batch.
        if let Some(old) = old.filter(|old| old.shape == pool.dims[1..]) {
            *image = old.tensor.reshape(pool.dims);
        }
    }
    images
}

fn update_running_mean(tape: &mut Tape, context: &Context, effect: &Tensor) -> Result<()> {
    let effect = node(effect);
    let Op::RunningMean { buffer, decay, variance_over } = &effect.op else {
        unreachable!("the schedule lists only running means here")
    };
    let statistics = context.statistics.borrow();
    // A dropped penalty has not computed its statistics.
    let Some(value) = statistics.get(&node(&effect.inputs[0]).id) else { return Ok(()) };
    let correction = variance_over.map_or(1.0, |each| {
        let count = (each * tape.batch_size) as f64;
        count / (count - 1.0).max(1.0)
    });
    let old = tape.read(buffer)?;
    let new = tape.device.weighted_sum((&old, *decay), (value, (1.0 - decay) * correction))?;
    tape.set_buffer(&buffer.name, &buffer.shape, new.into());
    Ok(())
}
