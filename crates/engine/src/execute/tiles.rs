//! Computes a stretch one tile at a time, forward and backward. Its large inputs, its results and
//! their gradients stay offloaded.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use gantrain_device::{Dims, Result, SavedTensor, TileSum};
use gantrain_graph::ir::{Op, node};

use super::segments::run_chunk;
use super::{Context, ops};
use crate::Pass;
use crate::chunked::SavedDual;
use crate::schedule::{Reach, Stretch, TileStep, is_reduction, reach};
use crate::tape::{DualTensor, Mode, Slot, Tape, Variable};

/// A dry run computes this many tiles of each shape: the first, and one that adds to its sums.
const ALIKE_IN_A_DRY_RUN: usize = 2;

/// The rows that one tile has of each value. A sum has those of its input.
struct Tile {
    /// With the halo, by the stretch's numbers.
    held: Vec<Range<usize>>,
    /// For each step, the rows that no other tile answers for. They are empty unless it is kept.
    owned: Vec<Range<usize>>,
    reaches: Vec<Reach>,
}

/// Something for a value, and for its tangent.
type Pair<T> = [Option<T>; 2];

/// Receives the rows that a tile owns of a kept step.
type OnKept<'k, 'a> = &'k mut dyn FnMut(&mut Tape<'a>, usize, DualTensor) -> Result<()>;

pub fn run<'a>(
    tape: &mut Tape<'a>,
    context: &'a Context<'a>,
    stretch: &Rc<Stretch>,
    inputs: Vec<SavedDual>,
) -> Result<Vec<SavedDual>> {
    let mode = tape.mode;
    let mut kept = tape.in_mode(Mode { recording: false, ..mode }, |tape| {
        Tiling::new(tape, context, stretch, &inputs)?.forward(tape)
    })?;
    for slot in kept.iter_mut().flatten().flat_map(DualTensor::slots) {
        *slot = slot.is_some().then(|| tape.new_slot());
    }
    let output = |&step: &usize| kept[step].clone().expect("an output is kept");
    let outputs = Vec::from_iter(stretch.outputs.iter().map(output));
    for (step, value) in stretch.steps.iter().zip(&kept) {
        value.iter().try_for_each(|value| tape.tap_saved(&step.tensor, value))?;
    }
    if !mode.recording || outputs.iter().flat_map(parts).flatten().all(|own| own.slot.is_none()) {
        return Ok(outputs);
    }

    inputs.iter().try_for_each(|input| tape.shrink(input))?;
    let stretch = stretch.clone();
    tape.nodes.push(Box::new(move |pass| {
        let mut take =
            |part: Option<&Variable<_>>| pass.tape.take_saved_gradient(part?.slot.as_ref()?);
        let upstream = kept.iter().map(|own| own.as_ref().map_or([None; 2], parts).map(&mut take));
        let upstream = Vec::from_iter(upstream);
        if upstream.iter().flatten().all(Option::is_none) {
            return Ok(());
        }
        pass.tape.offload_gradients()?;
        pass.backward_scope(|pass| {
            pass.in_mode(mode, |pass| {
                let tiling = Tiling::new(&mut pass.tape, context, &stretch, &inputs)?;
                tiling.backward(pass, &kept, &upstream)
            })
        })
    }));
    Ok(outputs)
}

fn parts<A>(value: &DualTensor<A>) -> Pair<&Variable<A>> {
    [Some(&value.primal), value.tangent.as_ref()]
}

fn height(step: &TileStep) -> usize {
    let own = node(&step.tensor);
    if is_reduction(&own.op) { node(&own.inputs[0]).dims[2] } else { own.dims[2] }
}

/// What a sum over these rows counts for in the whole.
fn share(step: &TileStep, rows: &Range<usize>) -> f64 {
    match node(&step.tensor).op {
        Op::SquaredNorm => 1.0,
        _ => rows.len() as f64 / height(step) as f64,
    }
}

/// A stretch with its sources, for one chunk.
struct Tiling<'t, 'a> {
    context: &'a Context<'a>,
    stretch: &'t Stretch,
    sources: Vec<SavedDual>,
}

impl<'t, 'a> Tiling<'t, 'a> {
    fn new(
        tape: &mut Tape<'a>,
        context: &'a Context<'a>,
        stretch: &'t Stretch,
        inputs: &[SavedDual],
    ) -> Result<Self> {
        let constants = run_chunk(tape, context, &stretch.prelude, Vec::new())?;
        let all = stretch.inputs.iter().zip(inputs);
        let all = all.chain(stretch.prelude.outputs.iter().zip(&constants));
        let sources = stretch.sources.iter().map(|source| {
            let (_, value) = all.clone().find(|(id, _)| **id == source.value).expect("it is alive");
            let value = value.clone();
            if source.is_tiled { Ok(value) } else { value.load(tape.device).map(DualTensor::save) }
        });
        Ok(Self { context, stretch, sources: sources.collect::<Result<_>>()? })
    }

    /// Gives the kept steps' values. A slot only says that there is a gradient.
    fn forward(&self, tape: &mut Tape<'a>) -> Result<Vec<Option<SavedDual>>> {
        let device = tape.device;
        let steps = &self.stretch.steps;
        let mut pictures = Vec::from_iter(steps.iter().map(|_| None::<DualTensor<TileSum>>));
        let mut sums = vec![None; steps.len()];
        let mut latest = vec![None; steps.len()];
        for tile in self.tiles(tape) {
            let values = self.read_sources(tape, &tile)?;
            self.compute(tape, &tile, values, None, &mut |tape, index, value| {
                let (step, rows) = (&steps[index], &tile.owned[index]);
                let own = node(&step.tensor);
                if is_reduction(&own.op) {
                    let means = step
                        .own_mean
                        .map(|mean| [&latest, &sums].map(|own: &Vec<_>| own[mean].clone()));
                    latest[index] = Some(value.clone());
                    let total = add_share(tape, sums[index].take(), value, share(step, rows))?;
                    sums[index] = Some(match means {
                        Some([Some(own), Some(all)]) if rows.start > 0 => {
                            add_spread(tape, total, [own, all], rows, height(step))?
                        }
                        _ => total,
                    });
                    return Ok(());
                }
                if pictures[index].is_none() {
                    let dims = [value.dims()[0], own.dims[1], own.dims[2], own.dims[3]];
                    pictures[index] = Some(value.clone().convert(|_| TileSum::new(device, dims))?);
                }
                let DualTensor { primal, tangent } = pictures[index].as_mut().expect("it was made");
                let whole = [primal].into_iter().chain(tangent);
                let mut pairs = whole.zip(parts(&value).into_iter().flatten());
                pairs.try_for_each(|(sum, part)| sum.tensor.add(device, rows.start, &part.tensor))
            })?;
        }
        let finish = |(picture, sum): (Option<DualTensor<TileSum>>, Option<DualTensor>)| {
            let picture = picture.map(|own| own.convert(|sum| sum.finish(device))).transpose()?;
            Ok(picture.or(sum.map(DualTensor::save)))
        };
        pictures.into_iter().zip(sums).map(finish).collect()
    }

    /// Each tile goes forward again, without its convolutions, and then backward.
    fn backward(
        &self,
        pass: &mut Pass<'a>,
        kept: &[Option<SavedDual>],
        upstream: &[Pair<SavedTensor>],
    ) -> Result<()> {
        let device = pass.tape.device;
        let mut sums = Vec::from_iter(self.sources.iter().map(|_| [None::<TileSum>, None]));
        let replaying = Mode { skips_convs: true, ..pass.tape.mode };
        for tile in self.tiles(&mut pass.tape) {
            let mut values = self.read_sources(&pass.tape, &tile)?;
            let mut leaves = Vec::new();
            for (source, value) in values.iter_mut().enumerate() {
                let tiled = value.iter_mut().filter(|_| self.stretch.sources[source].is_tiled);
                for (part, slot) in tiled.flat_map(DualTensor::slots).enumerate() {
                    if let Some(slot) = slot {
                        let leaf = pass.tape.new_slot();
                        leaves.push((source, part, std::mem::replace(slot, leaf.clone()), leaf));
                    }
                }
            }
            let mut seed = |tape: &mut Tape<'a>, index: usize, value: DualTensor| {
                let (step, rows) = (&self.stretch.steps[index], &tile.owned[index]);
                let slots = parts(&value).map(|part| part?.slot.clone());
                drop(value);
                for (slot, whole) in slots.iter().zip(&upstream[index]) {
                    let Some((slot, whole)) = slot.as_ref().zip(whole.as_ref()) else { continue };
                    let gradient = match is_reduction(&node(&step.tensor).op) {
                        true => device.scale(whole.load(device)?, share(step, rows))?,
                        false => whole.rows(device, rows.clone())?,
                    };
                    tape.add_gradient(slot, gradient)?;
                }
                Ok(())
            };
            pass.backward_scope(|pass| {
                pass.tape.in_mode(replaying, |tape| {
                    self.compute(tape, &tile, values, Some(kept), &mut seed)
                })
            })?;
            for (source, part, slot, leaf) in leaves {
                let Some(gradient) = pass.tape.take_gradient(&leaf)? else { continue };
                let sum = match &mut sums[source][part] {
                    Some(sum) => sum,
                    unopened => unopened.insert(pass.tape.open_gradient(&slot, self.dims(source))?),
                };
                sum.add(device, tile.held[source].start, &gradient)?;
            }
        }
        for (source, sums) in self.sources.iter().zip(sums) {
            let slots = parts(source).map(|part| part?.slot.as_ref());
            for (slot, sum) in
                slots.into_iter().zip(sums).filter_map(|(a, b): (Option<&Slot>, _)| a.zip(b))
            {
                pass.tape.add_saved_gradient(slot, sum.finish(device)?)?;
            }
        }
        Ok(())
    }

    fn dims(&self, source: usize) -> Dims {
        self.sources[source].primal.tensor.dims()
    }

    /// The tiles from top to bottom: as many as the largest tensor needs.
    fn tiles(&self, tape: &mut Tape) -> impl Iterator<Item = Tile> + use<'_, 't, 'a> {
        let Stretch { sources, steps, .. } = self.stretch;
        let tiled = (0..sources.len()).filter(|&source| sources[source].is_tiled);
        let all = tiled.map(|source| self.dims(source));
        let all = all.chain(steps.iter().map(|step| node(&step.tensor).dims));
        let count = all.map(|dims| tape.tiles(dims).count()).max().unwrap_or(1);
        // Tiles of whole rows of the shortest result are equally high in the others too.
        let shortest = steps.iter().filter(|step| step.is_kept).map(height).min().unwrap_or(1);
        let parts = if 2 * shortest >= count { shortest } else { count };
        let each = parts.div_ceil(count);
        tape.produced.has_tiled = true;

        let is_dry_run = tape.device.is_dry_run();
        let mut shapes = HashMap::<Vec<usize>, usize>::default();
        let tiles = (0..parts).step_by(each).map(move |start| {
            self.tile(&|height| start * height / parts..parts.min(start + each) * height / parts)
        });
        tiles.filter(move |Tile { held, owned, reaches }| {
            !is_dry_run || {
                let ranges = held.iter().chain(owned).chain(reaches.iter().map(|own| &own.makes));
                let seen = shapes.entry(ranges.map(Range::len).collect()).or_default();
                *seen += 1;
                *seen <= ALIKE_IN_A_DRY_RUN
            }
        })
    }

    /// `rows_of` gives the rows that the tile owns of a value of some height.
    fn tile(&self, rows_of: &dyn Fn(usize) -> Range<usize>) -> Tile {
        let Stretch { sources, steps, .. } = self.stretch;
        let own = |step: &TileStep| if step.is_kept { rows_of(height(step)) } else { 0..0 };
        let owned = Vec::from_iter(steps.iter().map(own));
        let mut held = [vec![0..0; sources.len()], owned.clone()].concat();
        let mut reaches = vec![Reach::default(); steps.len()];
        for (index, step) in steps.iter().enumerate().rev() {
            let wanted = held[sources.len() + index].clone();
            if wanted.is_empty() {
                continue;
            }
            reaches[index] = reach(node(&step.tensor), wanted);
            let reads = &reaches[index].reads;
            for &input in &step.inputs[..step.tiled_inputs] {
                let rows = if held[input].is_empty() { reads } else { &held[input] };
                held[input] = rows.start.min(reads.start)..rows.end.max(reads.end);
            }
        }
        Tile { held, owned, reaches }
    }

    fn read_sources(&self, tape: &Tape, tile: &Tile) -> Result<Vec<Option<DualTensor>>> {
        let sources = self.sources.iter().zip(&self.stretch.sources).zip(&tile.held);
        let read = sources.map(|((value, source), rows)| match source.is_tiled {
            true if rows.is_empty() => None,
            true => Some(value.clone().convert(|whole| whole.rows(tape.device, rows.clone()))),
            false => Some(value.clone().load(tape.device)),
        });
        read.map(Option::transpose).collect()
    }

    /// `values` begins with the tile's sources. Backward passes what forward has `kept`.
    fn compute(
        &self,
        tape: &mut Tape<'a>,
        Tile { held, owned, reaches }: &Tile,
        mut values: Vec<Option<DualTensor>>,
        kept: Option<&[Option<SavedDual>]>,
        on_kept: OnKept<'_, 'a>,
    ) -> Result<()> {
        let device = tape.device;
        for (index, step) in self.stretch.steps.iter().enumerate() {
            let (rows, Reach { reads, makes }) = (&held[values.len()], &reaches[index]);
            if rows.is_empty() {
                values.push(None);
                continue;
            }
            let input = |&input: &usize| values[input].clone().expect("it was computed");
            let inputs = Vec::from_iter(step.inputs.iter().map(input));
            step.last_uses.iter().for_each(|&input| values[input] = None);
            let cropped = inputs.into_iter().enumerate().map(|(place, input)| {
                let held =
                    if place < step.tiled_inputs { &held[step.inputs[place]] } else { reads };
                input.map_linear(|x| tape.crop(x, held, reads))
            });
            let mut inputs = cropped.collect::<Result<Vec<_>>>()?;
            let whole = |step: usize| kept?[step].clone();
            if let Some(mut mean) = step.own_mean.and_then(whole) {
                mean.slots().for_each(|slot| *slot = None);
                inputs[1] = mean.load(device)?;
            }

            let value = ops::apply(tape, self.context, node(&step.tensor), Some(makes), inputs)?;
            let mut value = value.map_linear(|y| tape.crop(y, makes, rows))?;
            if let Some(whole) = whole(index).filter(|_| step.is_restored) {
                let own = [&mut value.primal].into_iter().chain(&mut value.tangent);
                for (part, whole) in own.zip(parts(&whole).into_iter().flatten()) {
                    part.tensor = whole.tensor.rows(device, rows.clone())?;
                }
            }
            let is_used = |later: &TileStep| later.inputs.contains(&values.len());
            let is_used = self.stretch.steps[index..].iter().any(is_used);
            values.push(is_used.then(|| value.clone()));
            if !owned[index].is_empty() {
                let value = value.map_linear(|y| tape.crop(y, rows, &owned[index]))?;
                on_kept(tape, index, value)?;
            }
        }
        Ok(())
    }
}

fn add_share(
    tape: &mut Tape,
    total: Option<DualTensor>,
    term: DualTensor,
    share: f64,
) -> Result<DualTensor> {
    match total {
        Some(total) => ops::weighted_sum(tape, (total, 1.0), (term, share)),
        None => term.map_linear(|term| tape.scale(term, share)),
    }
}

/// A tile's variance is about its own mean. This adds how far that is from the mean so far, as in
/// Chan's parallel algorithm. `all` is the sum of the shares of the means up to this tile's.
fn add_spread(
    tape: &mut Tape,
    variance: DualTensor,
    [own, all]: [DualTensor; 2],
    rows: &Range<usize>,
    height: usize,
) -> Result<DualTensor> {
    let [before, after] = [rows.start, rows.end].map(|row| row as f64 / height as f64);
    let distance = ops::weighted_sum(tape, (own, 1.0), (all, -after.recip()))?;
    let square = ops::bilinear(tape, distance.clone(), distance, &Tape::mul)?;
    add_share(tape, Some(variance), square, (after - before) * after / before)
}
