//! Puts a group's operations in the order that they run in.
//!
//! That is the recipe's order, except where another saves memory: leaves are made again for each
//! use, and an operation that enlarges its input waits for its first use.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use gantrain_graph::ir::{Node, Op, ancestors, node, spatial_variance};
use gantrain_graph::{Param, Tensor};

use super::partition::Partition;
use super::program::Program;
use super::stretches::TileSize;

/// Where a program's values come from, if not from computing them.
#[derive(Clone, Copy)]
pub struct Sources<'s> {
    /// The caller passes these, and wants their gradients or gives them tangents.
    pub given: &'s [&'s Tensor],
    pub is_held: &'s dyn Fn(&Node) -> bool,
    pub is_trained: &'s dyn Fn(&Param) -> bool,
    pub tile: Option<TileSize>,
}

pub enum Action {
    Given,
    Load,
    Compute,
    /// Hands a root's value to the caller.
    Root,
}

/// One step of a program. Its value is numbered by its index in the list.
pub struct Instruction {
    pub action: Action,
    pub tensor: Tensor,
    pub inputs: Vec<usize>,
    pub needs_gradient: bool,
    pub network: Option<u64>,
    pub block: Option<u64>,
}

impl Instruction {
    pub fn op(&self) -> Option<&Op> {
        matches!(self.action, Action::Compute).then(|| &node(&self.tensor).op)
    }
}

struct Lowering<'s> {
    sources: Sources<'s>,
    instructions: Vec<Instruction>,
    values: HashMap<u64, usize>,
    repeated_norms: HashSet<u64>,
    /// By the id of a tiled tensor's mean, its variance about that mean.
    own_variances: HashMap<u64, Tensor>,
    /// What is computed in place of the tensor of this id.
    substitutes: HashMap<u64, Tensor>,
}

impl Program {
    pub fn new(roots: &[&Tensor], sources: Sources) -> Self {
        let is_given = |own: &Node| sources.given.iter().any(|given| node(given).id == own.id);
        let stops = |node: &Node| is_given(node) || (sources.is_held)(node);
        let mut computed = ancestors(roots.iter().copied(), &stops);
        computed.retain(|tensor| !stops(node(tensor)));

        let mut lowering = Lowering {
            sources,
            instructions: Vec::new(),
            values: HashMap::default(),
            repeated_norms: repeated_norms(&computed),
            own_variances: HashMap::default(),
            substitutes: HashMap::default(),
        };
        computed.iter().for_each(|tensor| lowering.split_variance(node(tensor), &stops));
        for &tensor in sources.given {
            let value = lowering.push(Action::Given, tensor, Vec::new(), true, node(tensor));
            lowering.values.insert(node(tensor).id, value);
        }

        let couplings = computed.iter().copied().filter(|tensor| node(tensor).op.couples_samples());
        let head = lowering.section(&ancestors(couplings, &stops));

        let needs = Vec::from_iter(roots.iter().map(|&root| ancestors([root], &stops)));
        let last_roots =
            HashMap::<u64, usize>::from_iter((0..).zip(&needs).flat_map(|(index, needs)| {
                needs.iter().map(move |tensor| (node(tensor).id, index))
            }));
        let mut branches = Vec::new();
        for (index, (&root, needs)) in roots.iter().zip(needs).enumerate() {
            let (own, shared): (Vec<_>, Vec<_>) =
                needs.into_iter().partition(|tensor| last_roots[&node(tensor).id] == index);
            let shared = lowering.section(&shared);
            let own = lowering.section(&own);
            let value = lowering.value(root, node(root));
            let needs_gradient = lowering.instructions[value].needs_gradient;
            let end =
                1 + lowering.push(Action::Root, root, vec![value], needs_gradient, node(root));
            branches.push([shared, own.start..end]);
        }
        Partition::new(&lowering.instructions, sources.tile).program(head, &branches)
    }
}

/// The norms whose output only goes into several ReLUs, as at a U-Net's skip. Their input is kept
/// anyway, so they are applied again for each.
fn repeated_norms(tensors: &[&Tensor]) -> HashSet<u64> {
    let mut users = HashMap::<u64, Vec<&Op>>::default();
    for user in tensors.iter().map(|tensor| node(tensor)) {
        for input in user.inputs.iter().map(node) {
            if matches!(input.op, Op::Normalize { .. }) {
                users.entry(input.id).or_default().push(&user.op);
            }
        }
    }
    users.retain(|_, ops| ops.len() > 1 && ops.iter().all(|op| matches!(op, Op::LeakyRelu(_))));
    users.into_keys().collect()
}

fn enlarges(node: &Node) -> bool {
    matches!(node.op, Op::Cat(_) | Op::Upsample2x | Op::Broadcast)
}

impl Lowering<'_> {
    /// Batch norm's variance has to wait for the batch's mean, and would then read a tiled tensor
    /// again. Each sample's variance about its own mean can be found while its tiles are made.
    fn split_variance(&mut self, own: &Node, stops: &dyn Fn(&Node) -> bool) {
        if let (Op::SpatialVariance, [x, center]) = (&own.op, &own.inputs[..])
            && let (Op::BatchMean, [mean]) = (&node(center).op, &node(center).inputs[..])
            && self.sources.tile.is_some_and(|tile| tile.splits_node(node(x)))
            && !stops(node(center))
            && !stops(node(mean))
        {
            let variance = spatial_variance(x, mean);
            self.substitutes.insert(own.id, spatial_variance(mean, center) + &variance);
            self.own_variances.insert(node(mean).id, variance);
        }
    }

    fn is_made_for_each_use(&self, node: &Node) -> bool {
        node.is_leaf || (self.sources.is_held)(node) || self.repeated_norms.contains(&node.id)
    }

    /// Adds those of `tensors` that are not there yet. Nothing of it is put off to a later section,
    /// which might go backward before its other users have run.
    fn section(&mut self, tensors: &[&Tensor]) -> Range<usize> {
        let start = self.instructions.len();
        for takes_all in [false, true] {
            for &tensor in tensors {
                let node = node(tensor);
                if !self.is_made_for_each_use(node) && (takes_all || !enlarges(node)) {
                    self.value(tensor, node);
                }
            }
        }
        start..self.instructions.len()
    }

    /// What is made on the way belongs to the same block as `user`.
    fn value(&mut self, tensor: &Tensor, user: &Node) -> usize {
        let own = node(tensor);
        if let Some(&value) = self.values.get(&own.id) {
            return value;
        }
        let value = match &own.op {
            _ if let Some(substitute) = self.substitutes.remove(&own.id) => {
                self.value(&substitute, user)
            }
            _ if (self.sources.is_held)(own) => {
                self.push(Action::Load, tensor, vec![], false, user)
            }
            Op::Param(param) => self.push_weight(tensor, param, user),
            Op::SpectralNorm(norm) => self.push_weight(tensor, &norm.weight, user),
            op => {
                let inputs = Vec::from_iter(own.inputs.iter().map(|input| self.value(input, user)));
                let needs_gradient = op.passes_gradient()
                    && inputs.iter().any(|&input| self.instructions[input].needs_gradient);
                self.push(Action::Compute, tensor, inputs, needs_gradient, user)
            }
        };
        if !self.is_made_for_each_use(own) {
            self.values.insert(own.id, value);
        }
        if let Some(variance) = self.own_variances.remove(&own.id) {
            self.value(&variance, user);
        }
        value
    }

    fn push_weight(&mut self, tensor: &Tensor, param: &Param, user: &Node) -> usize {
        self.push(Action::Compute, tensor, Vec::new(), (self.sources.is_trained)(param), user)
    }

    fn push(
        &mut self,
        action: Action,
        tensor: &Tensor,
        inputs: Vec<usize>,
        needs_gradient: bool,
        user: &Node,
    ) -> usize {
        self.instructions.push(Instruction {
            action,
            tensor: tensor.clone(),
            inputs,
            needs_gradient,
            network: user.network(),
            block: user.block(),
        });
        self.instructions.len() - 1
    }
}
