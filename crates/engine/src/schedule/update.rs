//! Decides what one update of a step computes.
//!
//! Only values cross from one update to the next, since the process may stop between them. So a
//! tensor that a later update uses is computed again there. If its weights have changed by then,
//! the last update that can still compute it stashes it in the state instead.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use gantrain_graph::ir::{Input, Node, Op, ancestors, gradient_path, node};
use gantrain_graph::{Param, StepGraph, Tensor, Update};

use super::groups::{self, Group, Purpose, Root};

/// Changes to what an update computes. All but the first are for tests.
#[derive(Clone, Copy, Default)]
pub struct Selection {
    pub drops_penalties: bool,
    pub only_penalties: bool,
    /// Takes the weights to be those that the step began with, so that nothing needs a stash.
    pub is_isolated: bool,
    /// Also computes the named tensors that no loss depends on.
    pub computes_named: bool,
}

pub struct Schedule {
    /// What earlier updates have stashed, with its name.
    pub stashed: Vec<(Tensor, String)>,
    /// The power iterations in order, each with whether this update stores its result.
    pub power_iterations: Vec<(Tensor, bool)>,
    pub groups: Vec<Group>,
    pub running_means: Vec<Tensor>,
    /// The ids of the convolutions that later updates compute, as far as they have been described by now.
    pub later_convs: Vec<u64>,
}

/// What the analysis knows about a tensor. A set of updates has one bit for each.
#[derive(Clone, Copy)]
struct Facts {
    /// The updates that give the tensor a gradient.
    trained_by: u64,
    /// For a leaf, the updates that change it.
    changed_by: u64,
    /// The last update before which its own weights are still those that it was made with.
    own_valid_until: usize,
    /// The same limit for everything that the tensor is computed from.
    valid_until: usize,
    is_penalty: bool,
    /// The updates that give it a gradient other than through a penalty.
    trained_directly_by: u64,
}

struct Analysis<'g> {
    graph: &'g StepGraph,
    facts: HashMap<u64, Facts>,
    /// The tensors between a penalty's points and its scores, and the updates that may compute it.
    inside_penalty: HashMap<u64, u64>,
}

impl<'g> Analysis<'g> {
    fn new(graph: &'g StepGraph, updates: &[Update]) -> Self {
        let mut analysis =
            Self { graph, facts: HashMap::default(), inside_penalty: HashMap::default() };
        let losses = graph.updates.iter().flat_map(|update| &update.losses);
        let roots = losses.map(|loss| &loss.values).chain(&graph.effects).chain(&graph.named);
        for node in ancestors(roots, &|_| false).into_iter().map(node) {
            let facts = analysis.facts_of(node, updates);
            analysis.facts.insert(node.id, facts);
            if let (Op::Grad, [scores, points]) = (&node.op, &node.inputs[..]) {
                let computing = (0..updates.len()).filter(|&at| !analysis.is_stashed(node, at));
                let computing = computing.fold(0, |set, at| set | 1 << at);
                for inside in gradient_path(scores, points).into_iter().map(self::node) {
                    *analysis.inside_penalty.entry(inside.id).or_default() |= computing;
                }
            }
        }
        analysis
    }

    /// The update that was being described when the node was made.
    fn time(&self, node: &Node) -> usize {
        let updates = &self.graph.updates;
        updates.partition_point(|update| update.last_id < node.id).min(updates.len() - 1)
    }

    fn facts_of(&self, own: &Node, updates: &[Update]) -> Facts {
        let mut facts = Facts {
            trained_by: 0,
            changed_by: 0,
            own_valid_until: usize::MAX,
            valid_until: usize::MAX,
            is_penalty: matches!(own.op, Op::Grad),
            trained_directly_by: 0,
        };
        if let Op::Param(param) = &own.op {
            let trainers = (0..updates.len()).filter(|&index| updates[index].trains(param));
            facts.trained_by = trainers.fold(0, |set, index| set | 1 << index);
            facts.changed_by = if param.is_buffer { self.writers(param) } else { facts.trained_by };
            facts.trained_directly_by = facts.trained_by;
            return facts;
        }
        let time = self.time(own);
        own.inputs.iter().for_each(|input| self.check_derived_weight(node(input), time, updates));
        for input in own.inputs.iter().map(|input| self.facts[&node(input).id]) {
            if own.op.passes_gradient() {
                facts.trained_by |= input.trained_by;
                facts.trained_directly_by |=
                    if matches!(own.op, Op::Grad) { 0 } else { input.trained_directly_by };
            }
            facts.changed_by |= input.changed_by;
            facts.is_penalty |= input.is_penalty;
            // An input that was already out of date comes from a stash, which stays as it is.
            if input.valid_until >= time {
                facts.valid_until = facts.valid_until.min(input.valid_until);
            }
        }
        if !own.is_leaf {
            // A pool changes itself.
            let changes = std::mem::take(&mut facts.changed_by) >> time
                | u64::from(matches!(own.op, Op::ImagePool(_)));
            if changes != 0 {
                facts.own_valid_until = time + changes.trailing_zeros() as usize;
                facts.valid_until = facts.valid_until.min(facts.own_valid_until);
            }
        }
        facts
    }

    /// A tensor of weights alone is made again for each use, so it cannot keep its value.
    fn check_derived_weight(&self, input: &Node, used_at: usize, updates: &[Update]) {
        if !input.is_leaf || input.inputs.is_empty() || input.id < self.graph.first_id {
            return;
        }
        let changed_by = self.facts[&input.id].changed_by;
        if let Some(at) = (self.time(input)..used_at).find(|at| changed_by >> at & 1 == 1) {
            panic!(
                "a tensor of weights alone was made before the update `{}`, which changes them, \
                 and is used after it. Make it again after `optimize`",
                updates[at].name
            );
        }
    }

    fn writers(&self, param: &Param) -> u64 {
        let writes = |effect: &&Node| matches!(&effect.op, Op::RunningMean { buffer, .. } if buffer.name == param.name);
        let effects = self.graph.effects.iter().map(node).filter(writes);
        effects.fold(0, |set, effect| set | 1 << self.time(effect))
    }

    /// Whether the update differentiates through the node, which then cannot be taken as a constant.
    fn is_differentiated(&self, node: &Node, update: usize) -> bool {
        let by_penalty = self.inside_penalty.get(&node.id).unwrap_or(&0);
        (self.facts[&node.id].trained_by | by_penalty) >> update & 1 == 1
    }

    fn is_stashed(&self, node: &Node, update: usize) -> bool {
        self.facts[&node.id].valid_until < update && !self.is_differentiated(node, update)
    }

    fn losses(&self, update: usize) -> Vec<Root> {
        let losses = self.graph.updates[update].losses.iter();
        Vec::from_iter(losses.map(|loss| Root {
            tensor: loss.values.clone(),
            purpose: Purpose::Loss { name: loss.name, factor: loss.factor, weight: loss.weight },
        }))
    }
}

/// What an update needs, as far as the updates after it have shown.
struct Needs<'g> {
    roots: Vec<Root>,
    stashed: Vec<(Tensor, String)>,
    /// The effects that it stores, and whether nothing depends on them.
    effects: Vec<(&'g Tensor, bool)>,
    later_convs: Vec<u64>,
}

/// A buffer advances once for each forward that the recipe describes, in the last update that
/// computes that forward. So this goes through the updates from the last to `index`.
fn needs<'g>(
    analysis: &Analysis<'g>,
    updates: &[Update],
    index: usize,
    is_isolated: bool,
) -> Needs<'g> {
    let mut stashes = BTreeMap::<String, Tensor>::new();
    let mut waiting = Vec::from_iter(&analysis.graph.effects);
    let mut later_convs = Vec::new();
    let mut update = updates.len();
    loop {
        update -= 1;
        let is_fresh = is_isolated && update == index;
        let stops = |node: &Node| !is_fresh && analysis.is_stashed(node, update);
        let computed = |roots: &[Root]| {
            let nodes = ancestors(roots.iter().map(|root| &root.tensor), &stops).into_iter();
            HashSet::<u64>::from_iter(
                nodes.map(node).filter(|node| !stops(node)).map(|node| node.id),
            )
        };

        let mut roots = analysis.losses(update);
        for (name, tensor) in &stashes {
            if analysis.facts[&node(tensor).id].valid_until == update {
                roots.push(Root { tensor: tensor.clone(), purpose: Purpose::Stash(name.clone()) });
            }
        }
        let for_losses = computed(&roots);
        let is_own = |effect: &&Tensor| analysis.time(node(effect)) == update;
        for value in
            waiting.iter().copied().filter(is_own).filter(|own| is_running_mean(own)).map(source)
        {
            // A batch mean keeps its value wherever it is computed.
            if !(matches!(node(value).op, Op::BatchMean) && for_losses.contains(&node(value).id)) {
                roots.push(Root { tensor: value.clone(), purpose: Purpose::Statistic });
            }
        }
        let all = computed(&roots);
        let is_used = |effect: &Tensor| all.contains(&node(source(effect)).id);
        let follows_forward = |effect: &Tensor| {
            !is_running_mean(effect) || matches!(node(source(effect)).op, Op::BatchMean)
        };
        let due = waiting.extract_if(.., |effect| {
            is_own(effect) || (is_used(effect) && follows_forward(effect))
        });
        let effects = Vec::from_iter(due.map(|effect| (effect, !is_used(effect))));

        let mut stashed = Vec::new();
        for tensor in ancestors(roots.iter().map(|root| &root.tensor), &stops) {
            let own = node(tensor);
            if stops(own) {
                let name = stash_name(own, &stashes);
                let namesake = stashes.entry(name.clone()).or_insert_with(|| tensor.clone());
                assert!(node(namesake).id == own.id, "two tensors of the step are named `{name}`");
                stashed.push((tensor.clone(), name));
            } else if update > index && analysis.time(own) <= index {
                later_convs.extend(matches!(own.op, Op::Conv { .. }).then_some(own.id));
            }
            assert!(
                is_fresh || stops(own) || analysis.facts[&own.id].own_valid_until >= update,
                "the update `{}` needs a gradient through weights that `{}` has changed since that \
                 forward. Run the forward again after `optimize`, or detach its result",
                updates[update].name,
                updates[analysis.facts[&own.id].own_valid_until].name,
            );
        }
        if update == index {
            return Needs { roots, stashed, effects, later_convs };
        }
    }
}

/// Checkpoints hold these names, so they must not depend on how many operations a layer records.
fn stash_name(own: &Node, stashes: &BTreeMap<String, Tensor>) -> String {
    let known = stashes.iter().find(|(_, tensor)| node(tensor).id == own.id);
    let known = known.map(|(name, _)| name.as_str()).or(own.name.get());
    known.map_or_else(|| stashes.len().to_string(), str::to_owned)
}

/// The tensor that has to be computed for an effect to take place.
fn source(effect: &Tensor) -> &Tensor {
    if is_running_mean(effect) { &node(effect).inputs[0] } else { effect }
}

fn is_running_mean(effect: &Tensor) -> bool {
    matches!(node(effect).op, Op::RunningMean { .. })
}

/// Ranks load their share of the whole batch, and stashes hold all of it.
fn check_shrunken(update: &Update, roots: &[Root], has_stashed: bool) {
    let tensors = ancestors(roots.iter().map(|root| &root.tensor), &|_| false);
    let has_images = tensors.iter().any(|own| matches!(node(own).op, Op::Input(Input::Pixels(_))));
    assert!(
        !(has_images
            || has_stashed
            || roots.iter().any(|own| matches!(own.purpose, Purpose::Stash(_)))),
        "the update `{}` shrinks its batch, so it can use no images, and share no tensors with others",
        update.name
    );
}

impl Schedule {
    pub fn new(graph: &StepGraph, updates: &[Update], index: usize, selection: Selection) -> Self {
        let analysis = Analysis::new(graph, updates);
        let Needs { mut roots, stashed, effects, later_convs } =
            needs(&analysis, updates, index, selection.is_isolated);
        let facts = |tensor: &Tensor| analysis.facts[&node(tensor).id];
        assert!(
            roots
                .iter()
                .any(|root| root.is_loss() && facts(&root.tensor).trained_by >> index & 1 == 1),
            "no loss of the update `{}` has a gradient for the weights `{}`",
            updates[index].name,
            updates[index].network
        );

        if updates[index].batch_shrink > 1 {
            check_shrunken(&updates[index], &roots, !stashed.is_empty());
        }

        roots.retain(|root| match facts(&root.tensor) {
            Facts { is_penalty: false, .. } => !selection.only_penalties,
            // A term that holds an ordinary loss too cannot be dropped.
            Facts { trained_directly_by: 0, .. } => !selection.drops_penalties,
            _ => true,
        });
        for tensor in graph.named.iter().filter(|_| selection.computes_named) {
            if analysis.time(node(tensor)) == index && !facts(tensor).is_penalty {
                roots.push(Root { tensor: tensor.clone(), purpose: Purpose::Compute });
            }
        }
        let stashed_ids = HashSet::<u64>::from_iter(stashed.iter().map(|(own, _)| node(own).id));
        let groups = groups::form(
            roots,
            &groups::Rules {
                is_stashed: &|node| stashed_ids.contains(&node.id),
                is_differentiated: &|node| analysis.is_differentiated(node, index),
                is_trained: &|node| analysis.facts[&node.id].trained_by >> index & 1 == 1,
                is_penalty: &|node| analysis.facts[&node.id].is_penalty,
            },
        );

        let (iterations, running_means): (Vec<_>, Vec<_>) =
            effects.into_iter().partition(|(effect, _)| !is_running_mean(effect));
        let stores = HashSet::<u64>::from_iter(iterations.iter().map(|(own, _)| node(own).id));
        let unused =
            iterations.iter().filter(|(_, is_unused)| *is_unused && !selection.only_penalties);
        let used = groups.iter().flat_map(|group| &group.spectral_norms);
        let power_iterations = BTreeMap::from_iter(
            unused.map(|&(own, _)| own).chain(used).map(|own| (node(own).id, own.clone())),
        );
        Self {
            stashed,
            power_iterations: Vec::from_iter(
                power_iterations.into_iter().map(|(id, own)| (own, stores.contains(&id))),
            ),
            running_means: running_means.into_iter().map(|(effect, _)| effect.clone()).collect(),
            groups,
            later_convs,
        }
    }
}
