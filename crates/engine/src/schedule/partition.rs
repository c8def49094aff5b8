//! Cuts a list of instructions into networks, blocks and layers, which are what a plan checkpoints.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashSet;
use gantrain_graph::ir::{Op, UnaryOp, node};

use super::lower::{Action, Instruction};
use super::program::{BatchOp, ChunkOp, Item, Program, Recompute, Segment, TailOp};
use super::stretches::{Stretches, TileSize};

pub struct Partition<'p> {
    instructions: &'p [Instruction],
    last_uses: Vec<usize>,
    /// The elements that each sample has alive before each instruction.
    live: Vec<i128>,
    tile: Option<TileSize>,
}

impl<'p> Partition<'p> {
    pub fn new(instructions: &'p [Instruction], tile: Option<TileSize>) -> Self {
        let mut last_uses = Vec::from_iter(0..instructions.len());
        for (place, instruction) in instructions.iter().enumerate() {
            instruction.inputs.iter().for_each(|&input| last_uses[input] = place);
        }
        let mut live = vec![0; instructions.len() + 1];
        for (value, instruction) in instructions.iter().enumerate() {
            let elements = node(&instruction.tensor).elements() as i128;
            live[value + 1] += elements;
            live[last_uses[value] + 1] -= elements;
            if matches!(instruction.action, Action::Root) {
                last_uses[value] = usize::MAX;
            }
        }
        (1..live.len()).for_each(|place| live[place] += live[place - 1]);
        Self { instructions, last_uses, live, tile }
    }

    /// Each branch is what its root shares with later ones, and then what it has to itself.
    pub fn program(&self, head: Range<usize>, branches: &[[Range<usize>; 2]]) -> Program {
        let chunk_segment =
            |range: &Range<usize>| self.segment(range, self.chunk_items(range.clone(), true));
        let mut items = Vec::new();
        for (index, [shared, own]) in branches.iter().enumerate() {
            items.push(self.item(shared, TailOp::Shared(chunk_segment(shared))));
            items.push(self.item(own, TailOp::Branch(chunk_segment(own), index)));
        }
        let tail = self.segment(&(head.end..self.instructions.len()), items);
        let mut head = self.batch_items(head, true);
        mark_last_uses(&mut head, &tail.inputs);
        let trained = self.instructions.iter().filter(|own| own.needs_gradient);
        let weight_uses = trained.filter_map(|own| match own.op() {
            Some(Op::Param(param)) => Some(param.name.clone()),
            _ => None,
        });
        Program { head, tail, weight_uses: weight_uses.collect() }
    }

    fn batch_items(&self, range: Range<usize>, has_blocks: bool) -> Vec<Item<BatchOp>> {
        let couples = |place: usize| self.op(place).is_some_and(Op::couples_samples);
        let couplings = range.clone().filter(|&place| has_blocks && couples(place));
        let coupled =
            HashSet::<u64>::from_iter(couplings.filter_map(|at| self.instructions[at].block));
        let key = |place: usize| {
            let Instruction { network, block, .. } = self.instructions[place];
            let block = block.filter(|block| coupled.contains(block));
            (network, block, (block.is_none() && couples(place)).then_some(place))
        };
        let item = |run: Range<usize>| {
            let kind = match key(run.start) {
                (_, Some(_), _) => {
                    BatchOp::Block(self.segment(&run, self.batch_items(run.clone(), false)).into())
                }
                (.., Some(place)) => BatchOp::Couple(self.instructions[place].tensor.clone()),
                _ => BatchOp::PerChunk {
                    segment: self.segment(&run, self.chunk_items(run.clone(), has_blocks)).into(),
                    needs_gradient: self.needs_gradient(&run),
                    shared_outputs: Vec::from_iter(
                        self.outputs(&run)
                            .iter()
                            .map(|&at| node(&self.instructions[at].tensor).is_shared),
                    ),
                },
            };
            self.item(&run, kind)
        };
        runs(range, key).into_iter().map(item).collect()
    }

    fn chunk_items(&self, range: Range<usize>, has_blocks: bool) -> Vec<Item<ChunkOp>> {
        let key = |place: usize| {
            let Instruction { network, block, .. } = self.instructions[place];
            (network, block.filter(|_| has_blocks))
        };
        let mut items = Vec::new();
        for run in runs(range, key) {
            let layers = self.layers_and_stretches(run.clone());
            match key(run.start) {
                (_, Some(_)) => items.push(self.part(&run, layers, Recompute::ByPlan)),
                _ => items.extend(layers),
            }
        }
        items
    }

    fn layers_and_stretches(&self, range: Range<usize>) -> Vec<Item<ChunkOp>> {
        let whole = |range: Range<usize>| {
            let layers = if range.is_empty() { Vec::new() } else { self.layers(range) };
            layers.into_iter().map(|layer| {
                self.part(&layer, self.operations(layer.clone()), self.recompute_for(&layer))
            })
        };
        let Some(tile) = self.tile else { return whole(range).collect() };
        let finder =
            Stretches { instructions: self.instructions, last_uses: &self.last_uses, tile };
        let mut items = Vec::new();
        let mut next = range.start;
        for own in finder.find(range.clone()) {
            items.extend(whole(next..own.start));
            let constants = own.clone().filter(|&place| finder.tiled_op(place).is_none());
            let (prelude, for_others): (Vec<_>, Vec<_>) =
                constants.partition(|&place| finder.is_in_prelude(place, &own));
            items.extend(for_others.into_iter().map(|place| self.single(place)));

            let is_for_a_step = |&place: &usize| finder.tiled_op(self.last_uses[place]).is_some();
            let outputs = Vec::from_iter(prelude.iter().copied().filter(is_for_a_step));
            let mut prelude = Vec::from_iter(prelude.into_iter().map(|place| self.single(place)));
            mark_last_uses(&mut prelude, &outputs);
            let (stretch, outputs) =
                finder.build(&own, Segment { inputs: Vec::new(), outputs, items: prelude });
            let inputs = stretch.inputs.clone();
            let kind = ChunkOp::Tiled(stretch.into());
            items.push(Item { kind, inputs, outputs, last_uses: Vec::new() });
            next = own.end;
        }
        items.extend(whole(next..range.end));
        items
    }

    /// Cuts between each convolution and the next one that depends on it, where least is alive.
    fn layers(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let is_conv = |place: usize| matches!(self.op(place), Some(Op::Conv { .. }));
        let uncut = self.always_recomputed(range.clone());
        let mut layers = Vec::new();
        let mut start = range.start;
        let mut last_conv = start;
        let mut after_conv = HashSet::default();
        for place in range.clone() {
            let follows = self.instructions[place].inputs.iter().any(|at| after_conv.contains(at));
            if follows && is_conv(place) {
                let is_free = |&at: &usize| !uncut.iter().any(|own| own.start < at && at < own.end);
                let cuts = (last_conv + 1..=place).filter(is_free);
                let mut cut = cuts.min_by_key(|&at| self.live[at]).unwrap_or(place);
                // A ReLU saves its output, which the next layer has as its input anyway.
                if matches!(self.op(cut), Some(Op::LeakyRelu(_) | Op::BiasAct { .. }))
                    && self.live[cut + 1] == self.live[cut]
                {
                    cut += 1;
                }
                layers.push(std::mem::replace(&mut start, cut)..cut);
                after_conv.clear();
            }
            if is_conv(place) {
                last_conv = place;
            }
            if follows || is_conv(place) {
                after_conv.insert(place);
            }
        }
        layers.push(start..range.end);
        layers.into_iter().flat_map(|layer| self.without_shortcut(layer)).collect()
    }

    /// Cuts off a residual block's shortcut, so that running the layer again does not run it too.
    /// That is free if the shortcut saves only its inputs.
    fn without_shortcut(&self, layer: Range<usize>) -> Vec<Range<usize>> {
        let mut convs = layer.clone().filter(|&at| matches!(self.op(at), Some(Op::Conv { .. })));
        let cut = convs.nth(1).and_then(|conv| {
            (layer.start..conv).rfind(|&at| !node(&self.instructions[at].tensor).is_leaf)
        });
        match cut.map(|last| last + 1) {
            Some(cut) if self.recompute_for(&(cut..layer.end)) == Recompute::WhenOffloading => {
                vec![layer.start..cut, cut..layer.end]
            }
            _ => vec![layer],
        }
    }

    /// An RMS norm and its SiLU would keep half of a block's memory, for a twentieth of its time.
    fn always_recomputed(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let source = |place: usize| self.instructions[place].inputs[0];
        let found = range.clone().filter_map(|silu| {
            let is_silu = matches!(self.op(silu), Some(Op::Unary(UnaryOp::Silu)));
            let scaled = is_silu.then(|| source(silu))?;
            let norm =
                matches!(self.op(scaled), Some(Op::ScaleShift { .. })).then(|| source(scaled))?;
            let is_plain =
                |place| !matches!(self.op(place), Some(Op::Conv { .. } | Op::PixelNorm { .. }));
            let matches = matches!(self.op(norm), Some(Op::PixelNorm { .. }));
            (matches && norm >= range.start && (norm + 1..silu).all(is_plain))
                .then_some(norm..silu + 1)
        });
        let mut found = Vec::from_iter(found);
        found.dedup_by_key(|own| own.start);
        found
    }

    fn single(&self, place: usize) -> Item<ChunkOp> {
        let Instruction { action, tensor, inputs, .. } = &self.instructions[place];
        let kind = match action {
            Action::Compute => ChunkOp::Compute(tensor.clone()),
            Action::Load => ChunkOp::Load(tensor.clone()),
            Action::Root | Action::Given => ChunkOp::Identity,
        };
        Item { kind, inputs: inputs.clone(), outputs: vec![place], last_uses: Vec::new() }
    }

    fn operations(&self, range: Range<usize>) -> Vec<Item<ChunkOp>> {
        let single = |place: usize| self.single(place);
        let mut items = Vec::new();
        let mut next = range.start;
        for own in self.always_recomputed(range.clone()) {
            items.extend((next..own.start).map(single));
            items.push(self.part(&own, own.clone().map(single).collect(), Recompute::Always));
            next = own.end;
        }
        items.extend((next..range.end).map(single));
        items
    }

    fn recompute_for(&self, layer: &Range<usize>) -> Recompute {
        let mut recompute = Recompute::Never;
        for place in layer.clone().filter(|&place| self.instructions[place].needs_gradient) {
            let saved = match self.op(place) {
                Some(Op::Dropout { .. } | Op::BiasAct { has_scale: true, .. }) => {
                    return Recompute::ByPlan;
                }
                Some(
                    Op::LeakyRelu(_)
                    | Op::BiasAct { .. }
                    | Op::Softmax(_)
                    | Op::Unary(UnaryOp::Sigmoid),
                ) => &[place],
                Some(op) if saves_inputs(op) => &self.instructions[place].inputs[..],
                _ => continue,
            };
            let is_internal = |&value: &usize| {
                let is_weight = matches!(self.op(value), Some(Op::Param(_) | Op::SpectralNorm(_)));
                !is_weight && value >= layer.start && self.last_uses[value] < layer.end
            };
            if saved.iter().any(is_internal) {
                return Recompute::ByPlan;
            }
            recompute = Recompute::WhenOffloading;
        }
        recompute
    }

    fn op(&self, place: usize) -> Option<&'p Op> {
        self.instructions[place].op()
    }

    fn needs_gradient(&self, range: &Range<usize>) -> bool {
        self.instructions[range.clone()].iter().any(|instruction| instruction.needs_gradient)
    }

    fn part(
        &self,
        range: &Range<usize>,
        items: Vec<Item<ChunkOp>>,
        when: Recompute,
    ) -> Item<ChunkOp> {
        let when = if self.needs_gradient(range) { when } else { Recompute::Never };
        self.item(range, ChunkOp::Part(Rc::new(self.segment(range, items)), when))
    }

    fn item<K>(&self, range: &Range<usize>, kind: K) -> Item<K> {
        Item {
            kind,
            inputs: self.inputs(range),
            outputs: self.outputs(range),
            last_uses: Vec::new(),
        }
    }

    fn segment<K>(&self, range: &Range<usize>, mut items: Vec<Item<K>>) -> Segment<K> {
        let outputs = self.outputs(range);
        mark_last_uses(&mut items, &outputs);
        Segment { inputs: self.inputs(range), outputs, items }
    }

    fn inputs(&self, range: &Range<usize>) -> Vec<usize> {
        let used = self.instructions[range.clone()].iter().flat_map(|own| &own.inputs);
        let mut inputs = Vec::from_iter(used.copied().filter(|&value| value < range.start));
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }

    fn outputs(&self, range: &Range<usize>) -> Vec<usize> {
        range.clone().filter(|&value| self.last_uses[value] >= range.end).collect()
    }
}

fn saves_inputs(op: &Op) -> bool {
    !matches!(
        op,
        Op::Param(_)
            | Op::SpectralNorm(_)
            | Op::Scale(_)
            | Op::Shift(_)
            | Op::WeightedSum(..)
            | Op::ScaleShift { has_scale: false }
            | Op::Cat(_)
            | Op::Narrow(..)
            | Op::Reshape
            | Op::Upsample2x
            | Op::AvgPool2x
            | Op::Resample(_)
            | Op::Filter(_)
            | Op::SpatialMean
    )
}

fn mark_last_uses<K>(items: &mut [Item<K>], outputs: &[usize]) {
    let mut needed = HashSet::<usize>::from_iter(outputs.iter().copied());
    for item in items.iter_mut().rev() {
        item.last_uses =
            item.inputs.iter().copied().filter(|&value| needed.insert(value)).collect();
    }
}

/// The stretches over which `key` stays the same.
fn runs<K: PartialEq>(range: Range<usize>, key: impl Fn(usize) -> K) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for place in range {
        match runs.last_mut() {
            Some(run) if key(run.start) == key(place) => run.end += 1,
            _ => runs.push(place..place + 1),
        }
    }
    runs
}
