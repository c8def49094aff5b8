//! Finds the stretches of a program that are computed one tile at a time.
//!
//! A stretch is some cheap operations, the convolutions that they feed, and what is linear in
//! those. Backward therefore needs no convolution's result again, and no halo is computed twice
//! by more than one layer.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use gantrain_graph::Tensor;
use gantrain_graph::ir::{Dims, Node, Op, node};

use super::halo::{is_reduction, tiled_inputs};
use super::lower::{Action, Instruction};
use super::program::{ChunkOp, Segment};

/// The most elements of one image in a tile, apart from its halo. A tile is as wide as the image.
#[derive(Clone, Copy)]
pub struct TileSize(pub usize);

impl TileSize {
    pub fn count(self, [_, channels, height, width]: Dims) -> usize {
        let elements = channels.saturating_mul(height).saturating_mul(width);
        if width == 1 { 1 } else { elements.div_ceil(self.0).min(height) }
    }

    pub fn splits(self, dims: Dims) -> bool {
        self.count(dims) > 1
    }

    pub fn splits_node(self, own: &Node) -> bool {
        !own.is_shared && self.splits(own.dims)
    }
}

/// Its values have numbers of their own: first the sources, and then the steps.
pub struct Stretch {
    pub inputs: Vec<usize>,
    /// Makes the weights and constants, once for all tiles. They are not saved for backward.
    pub prelude: Segment<ChunkOp>,
    pub sources: Vec<Source>,
    pub steps: Vec<TileStep>,
    /// The steps whose values the program goes on with.
    pub outputs: Vec<usize>,
}

/// A value from before the stretch, or from its prelude.
#[derive(Clone, Copy, PartialEq)]
pub struct Source {
    pub value: usize,
    pub is_tiled: bool,
}

pub struct TileStep {
    pub tensor: Tensor,
    pub inputs: Vec<usize>,
    pub tiled_inputs: usize,
    /// The inputs that no later step needs.
    pub last_uses: Vec<usize>,
    /// The whole value is put together from the tiles.
    pub is_kept: bool,
    /// The value follows from a convolution and backward needs it, so there it is read back.
    pub is_restored: bool,
    /// For a variance, the step that is finding its mean at the same time.
    pub own_mean: Option<usize>,
}

pub struct Stretches<'p> {
    pub instructions: &'p [Instruction],
    pub last_uses: &'p [usize],
    pub tile: TileSize,
}

impl Stretches<'_> {
    /// The stretches within `range`, in order. Each ends with a tiled operation.
    pub fn find(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        let mut open = range.start..range.start;
        // What comes after the last convolution or sum belongs to the next stretch.
        let mut settled = range.start;
        let mut after_conv = HashSet::default();
        let mut reduced = HashSet::default();
        for place in range {
            let Instruction { inputs, .. } = &self.instructions[place];
            let Some(op) = self.tiled_op(place) else {
                if !self.is_constant(place) {
                    found.push(std::mem::replace(&mut open, place + 1..place + 1));
                    after_conv.clear();
                    reduced.clear();
                }
                continue;
            };
            let follows_conv = inputs.iter().any(|input| after_conv.contains(input));
            let needs_sum = inputs.iter().any(|input| reduced.contains(input));
            let is_cut = (needs_sum && !self.is_about_own_mean(place))
                || (follows_conv && !saves_nothing(op) && !is_reduction(op));
            if is_cut {
                found.push(std::mem::replace(&mut open.start, settled)..settled);
                after_conv.clear();
                reduced.clear();
            }
            open.end = place + 1;
            if is_reduction(op) {
                reduced.insert(place);
            } else if matches!(op, Op::Conv { .. }) || (follows_conv && !is_cut) {
                after_conv.insert(place);
            } else {
                continue;
            }
            settled = place + 1;
        }
        found.push(open);
        found.retain(|stretch| !stretch.is_empty());
        found
    }

    /// Whether a stretch's instruction is a constant for one of its steps, and so in its prelude.
    pub fn is_in_prelude(&self, place: usize, stretch: &Range<usize>) -> bool {
        let user = self.last_uses[place];
        self.is_constant(place)
            && stretch.contains(&user)
            && (self.tiled_op(user).is_some() || self.is_in_prelude(user, stretch))
    }

    pub fn tiled_op(&self, place: usize) -> Option<&Op> {
        let op = self.instructions[place].op()?;
        let own = node(&self.instructions[place].tensor);
        let inputs = own.inputs.get(..tiled_inputs(own)?)?.iter().map(node);
        let is_large = inputs.chain([own]).any(|node| self.tile.splits_node(node));
        (is_large && !own.is_shared).then_some(op)
    }

    /// Also gives the program's numbers for the outputs.
    pub fn build(&self, range: &Range<usize>, prelude: Segment<ChunkOp>) -> (Stretch, Vec<usize>) {
        let places = Vec::from_iter(range.clone().filter(|&place| self.tiled_op(place).is_some()));
        let uses = |place: usize| {
            let tiled = tiled_inputs(node(&self.instructions[place].tensor)).unwrap_or(0);
            let inputs = self.instructions[place].inputs.iter().enumerate();
            inputs.map(move |(index, &value)| Source { value, is_tiled: index < tiled })
        };
        let mut sources = Vec::<Source>::new();
        for source in places.iter().flat_map(|&place| uses(place)) {
            if !places.contains(&source.value) && !sources.contains(&source) {
                sources.push(source);
            }
        }
        let step_of = HashMap::<usize, usize>::from_iter(places.iter().copied().zip(0..));
        let number = |source: Source| match step_of.get(&source.value) {
            Some(step) => sources.len() + step,
            None => sources.iter().position(|&own| own == source).expect("it is listed"),
        };

        let is_output = |place: usize| self.last_uses[place] >= range.end;
        let mut after_conv = HashSet::default();
        let mut steps = Vec::<TileStep>::new();
        for &place in &places {
            let Instruction { tensor, inputs, .. } = &self.instructions[place];
            let op = &node(tensor).op;
            if matches!(op, Op::Conv { .. }) || inputs.iter().any(|own| after_conv.contains(own)) {
                after_conv.insert(place);
            }
            if is_reduction(op) && !matches!(op, Op::SpatialMean) && after_conv.contains(&inputs[0])
            {
                let input = &mut steps[step_of[&inputs[0]]];
                (input.is_kept, input.is_restored) = (true, true);
            }
            let mean = self.is_about_own_mean(place).then(|| step_of.get(&inputs[1]));
            steps.push(TileStep {
                tensor: tensor.clone(),
                inputs: uses(place).map(number).collect(),
                tiled_inputs: uses(place).filter(|source| source.is_tiled).count(),
                last_uses: Vec::new(),
                is_kept: is_output(place) || is_reduction(op) || node(tensor).name.get().is_some(),
                is_restored: false,
                own_mean: mean.flatten().copied(),
            });
        }
        let mut needed = HashSet::default();
        for step in steps.iter_mut().rev() {
            step.last_uses =
                step.inputs.iter().copied().filter(|&own| needed.insert(own)).collect();
        }

        let mut inputs = Vec::from_iter(sources.iter().map(|source| source.value));
        inputs.retain(|value| !prelude.outputs.contains(value));
        inputs.sort_unstable();
        inputs.dedup();
        let values = Vec::from_iter(places.iter().copied().filter(|&place| is_output(place)));
        let outputs = values.iter().map(|value| step_of[value]).collect();
        (Stretch { inputs, prelude, sources, steps, outputs }, values)
    }

    /// Whether the instruction is made again for each use, from nothing else in the program.
    fn is_constant(&self, place: usize) -> bool {
        let Instruction { action, tensor, .. } = &self.instructions[place];
        match action {
            Action::Load => true,
            Action::Compute => node(tensor).is_leaf && self.tiled_op(place).is_none(),
            Action::Given | Action::Root => false,
        }
    }

    fn is_about_own_mean(&self, place: usize) -> bool {
        let own = &self.instructions[place];
        matches!(own.op(), Some(Op::SpatialVariance)) && {
            let mean = &self.instructions[own.inputs[1]];
            let is_of_same =
                || node(&node(&mean.tensor).inputs[0]).id == node(&node(&own.tensor).inputs[0]).id;
            matches!(mean.op(), Some(Op::SpatialMean)) && is_of_same()
        }
    }
}

/// Whether the operation's backward needs none of its values, and its result is no larger.
fn saves_nothing(op: &Op) -> bool {
    match op {
        Op::Filter(fir) => fir.up <= fir.down,
        Op::WeightedSum(..) | Op::Scale(_) | Op::Shift(_) | Op::AvgPool2x | Op::Narrow(..) => true,
        _ => false,
    }
}
