//! Sorts an update's losses into groups that share no activation that needs a gradient. Each group
//! goes forward and backward before the next begins.

use foldhash::HashMap;
use gantrain_graph::Tensor;
use gantrain_graph::ir::{Node, Op, ancestors, node};

/// A tensor that has to be computed, and why.
pub struct Root {
    pub tensor: Tensor,
    pub purpose: Purpose,
}

pub enum Purpose {
    Loss {
        name: &'static str,
        factor: f64,
        weight: f64,
    },
    /// A later update needs the tensor, under this name.
    Stash(String),
    /// A later group needs the tensor.
    Hold,
    /// The tensor goes into this image pool, whose output later groups need.
    Pool(Tensor),
    /// The tensor has no batch axis, and a buffer takes its value.
    Statistic,
    /// The tensor only has to be computed.
    Compute,
}

impl Root {
    pub fn is_loss(&self) -> bool {
        matches!(self.purpose, Purpose::Loss { .. })
    }
}

#[derive(Default)]
pub struct Group {
    pub roots: Vec<Root>,
    pub is_penalty: bool,
    /// The ids of a penalty's points that depend on weights that the update trains.
    pub trained_points: Vec<u64>,
    /// The number of tensors in the group.
    pub size: usize,
    pub spectral_norms: Vec<Tensor>,
    /// The ids of the convolutions that it computes.
    pub convs: Vec<u64>,
    /// The held and stashed tensors that no later group needs.
    pub releases: Vec<u64>,
}

impl Group {
    pub fn has_loss(&self) -> bool {
        self.roots.iter().any(Root::is_loss)
    }
}

pub struct Rules<'r> {
    pub is_stashed: &'r dyn Fn(&Node) -> bool,
    pub is_differentiated: &'r dyn Fn(&Node) -> bool,
    /// Whether a node depends on a weight that the update trains.
    pub is_trained: &'r dyn Fn(&Node) -> bool,
    pub is_penalty: &'r dyn Fn(&Node) -> bool,
}

pub fn form(roots: Vec<Root>, rules: &Rules) -> Vec<Group> {
    let mut groups = Vec::new();
    for tensor in ancestors(roots.iter().map(|root| &root.tensor), rules.is_stashed) {
        if let (Op::ImagePool(_), [images]) = (&node(tensor).op, &node(tensor).inputs[..])
            && !(rules.is_stashed)(node(tensor))
        {
            let root = Root { tensor: images.clone(), purpose: Purpose::Pool(tensor.clone()) };
            groups.push(Group { roots: vec![root], ..Group::default() });
        }
    }
    groups.extend(merge(roots, rules));
    connect(&mut groups, rules);
    groups
}

fn is_given(node: &Node, rules: &Rules) -> bool {
    (rules.is_stashed)(node) || matches!(node.op, Op::ImagePool(_))
}

/// A penalty is always a group of its own, since it has its own plan.
fn merge(roots: Vec<Root>, rules: &Rules) -> Vec<Group> {
    let stops = |node: &Node| is_given(node, rules);
    // Each root starts with its own label, and takes the lowest of those that it meets.
    let mut labels = Vec::from_iter(0..roots.len());
    let mut first_users = HashMap::default();
    for (index, root) in roots.iter().enumerate() {
        if (rules.is_penalty)(node(&root.tensor)) {
            continue;
        }
        for node in ancestors([&root.tensor], &stops).into_iter().map(node) {
            if node.is_leaf || !(rules.is_differentiated)(node) {
                continue;
            }
            let ours = labels[index];
            let theirs = labels[*first_users.entry(node.id).or_insert(index)];
            for label in labels.iter_mut().filter(|label| **label == ours.max(theirs)) {
                *label = ours.min(theirs);
            }
        }
    }
    let mut groups = Vec::from_iter(roots.iter().map(|_| Group::default()));
    for (root, label) in roots.into_iter().zip(labels) {
        groups[label].is_penalty = (rules.is_penalty)(node(&root.tensor));
        groups[label].roots.push(root);
    }
    groups.retain(|group| !group.roots.is_empty());
    groups
}

/// A constant that is costly to compute is held from the first group that needs it to the last.
fn connect(groups: &mut [Group], rules: &Rules) {
    let mut producers = HashMap::<u64, usize>::default();
    let mut last_users = HashMap::<u64, usize>::default();
    for index in 0..groups.len() {
        let stops = |node: &Node| is_given(node, rules) || producers.contains_key(&node.id);
        let roots = Vec::from_iter(groups[index].roots.iter().map(|root| root.tensor.clone()));
        let tensors = ancestors(&roots, &stops);
        groups[index].size = tensors.len();
        let (given, computed): (Vec<&Tensor>, Vec<_>) =
            tensors.into_iter().partition(|tensor| stops(node(tensor)));
        for tensor in given {
            let is_first_use = last_users.insert(node(tensor).id, index).is_none();
            if let Some(&producer) = producers.get(&node(tensor).id).filter(|_| is_first_use) {
                groups[producer]
                    .roots
                    .push(Root { tensor: tensor.clone(), purpose: Purpose::Hold });
            }
        }
        let group = &mut groups[index];
        for tensor in computed {
            let node = node(tensor);
            if matches!(node.op, Op::SpectralNorm(_)) {
                group.spectral_norms.push(tensor.clone());
            }
            if matches!(node.op, Op::Conv { .. }) {
                group.convs.push(node.id);
            }
            if let (Op::Grad, [_, points]) = (&node.op, &node.inputs[..]) {
                let points = self::node(points);
                group.trained_points.extend((rules.is_trained)(points).then_some(points.id));
            }
            let is_constant = !node.is_leaf && !(rules.is_differentiated)(node);
            if node.is_costly && is_constant && !group.is_penalty {
                producers.insert(node.id, index);
            }
        }
    }
    for (id, index) in last_users {
        groups[index].releases.push(id);
    }
}
