//! A model's weights, and the optimizers that train them.

use std::rc::Rc;

use crate::Param;
use crate::nn::VarBuilder;

/// The name of the pass that computes gradient penalties.
pub const PENALTY: &str = "penalty";
/// Plans are stored under an update's name, beside those of these passes.
const RESERVED: [&str; 4] = [PENALTY, "sample", "eval", "inception"];
/// The engine keeps a set of updates as the bits of a `u64`.
const MOST_UPDATES: usize = 64;

/// The weights of a stage of training, and the updates that each step makes to them.
#[non_exhaustive]
pub struct ModelSpec {
    #[doc(hidden)]
    pub params: Vec<Rc<Param>>,
    #[doc(hidden)]
    pub updates: Vec<Update>,
    #[doc(hidden)]
    pub optimizer_resets: u64,
}

impl ModelSpec {
    /// Takes every weight that was made through `vb`. `updates` are in the order that a step makes
    /// them. Each weight must belong to one, or to several that name the same network. Those share
    /// their optimizer state.
    #[track_caller]
    pub fn new(vb: &VarBuilder, updates: &[Update]) -> Self {
        let params = vb.params();
        assert!(updates.len() <= MOST_UPDATES, "a step has at most {MOST_UPDATES} updates");
        for (index, update) in updates.iter().enumerate() {
            let name = update.name;
            assert!(
                !RESERVED.contains(&name),
                "`{name}` is reserved; give the update another name"
            );
            let is_repeated = updates[..index].iter().any(|earlier| earlier.name == name);
            assert!(!is_repeated, "two updates are called `{name}`");
            let others = [update.ema.map(|ema| ema.network), update.own_rate.map(|own| own.0)];
            for prefix in others.into_iter().flatten().chain([update.network]) {
                assert!(
                    params.iter().any(|param| param.name.starts_with(prefix)),
                    "the update `{name}` names `{prefix}`, and no weight's name starts with that"
                );
            }
        }
        for param in params.iter().filter(|param| !param.is_buffer) {
            let own = Vec::from_iter(updates.iter().filter(|update| update.trains(param)));
            let optimizer = |update: &Update| (update.network, update.adam.beta1 > 0.0);
            assert!(
                !own.is_empty() && own.iter().all(|other| optimizer(other) == optimizer(own[0])),
                "{} updates train `{}`. One must, or several with the same network and kind of optimizer",
                own.len(),
                param.name
            );
        }
        assert!(
            updates.is_empty() || updates.iter().any(|update| update.every == 1),
            "some update must come in every step"
        );
        Self { params, updates: updates.to_vec(), optimizer_resets: 0 }
    }

    /// The optimizers start afresh whenever this number differs from the previous stage's.
    pub fn optimizer_resets(self, count: u64) -> Self {
        Self { optimizer_resets: count, ..self }
    }

    /// The updates of the step that follows so many. The first step has them all.
    #[doc(hidden)]
    pub fn due_after(&self, steps_taken: u64) -> Vec<Update> {
        self.updates.iter().copied().filter(|own| steps_taken.is_multiple_of(own.every)).collect()
    }

    /// The first parts of the weights' names.
    #[doc(hidden)]
    pub fn networks(&self) -> Vec<&str> {
        let weights = self.params.iter().filter(|param| !param.is_buffer);
        let mut networks = Vec::from_iter(weights.filter_map(|param| param.name.split('.').next()));
        networks.sort_unstable();
        networks.dedup();
        networks
    }

    #[doc(hidden)]
    pub fn has_ema(&self, param: &Param) -> bool {
        self.averages(&param.name)
    }

    /// Whether a weight of this name has an EMA.
    #[doc(hidden)]
    pub fn averages(&self, name: &str) -> bool {
        self.updates.iter().filter_map(|update| update.ema).any(|ema| name.starts_with(ema.network))
    }
}

/// One optimizer step within a training step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update {
    #[doc(hidden)]
    pub name: &'static str,
    #[doc(hidden)]
    pub network: &'static str,
    #[doc(hidden)]
    pub adam: Adam,
    #[doc(hidden)]
    pub ema: Option<Ema>,
    #[doc(hidden)]
    pub clip: Option<f64>,
    #[doc(hidden)]
    pub own_rate: Option<(&'static str, f64)>,
    #[doc(hidden)]
    pub every: u64,
    #[doc(hidden)]
    pub batch_shrink: usize,
    #[doc(hidden)]
    pub steps_all: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Ema {
    pub network: &'static str,
    pub decay: f64,
    pub copies_buffers: bool,
}

impl Update {
    /// Trains the weights whose names start with `network`, such as `"gen."`. Logs and `fit.toml`
    /// call the update `name`. Gradient penalties share one plan, unless the name ends in `penalty`.
    pub fn new(name: &'static str, network: &'static str, adam: Adam) -> Self {
        Self {
            name,
            network,
            adam,
            ema: None,
            clip: None,
            own_rate: None,
            every: 1,
            batch_shrink: 1,
            steps_all: false,
        }
    }

    /// Makes the update only in the first step of every so many, as lazy regularization does. See
    /// [`Step::makes`](crate::Step::makes).
    #[track_caller]
    pub fn every(self, steps: u64) -> Self {
        assert!(steps > 0, "the update `{}` cannot come every 0 steps", self.name);
        Self { every: steps, ..self }
    }

    /// Computes only the first `batch / divisor` samples, and at least one. Such an update may use
    /// neither the batch's images, nor tensors that another update changes.
    #[track_caller]
    pub fn batch_shrink(self, divisor: usize) -> Self {
        assert!(divisor > 0, "the update `{}` cannot divide its batch by 0", self.name);
        Self { batch_shrink: divisor, ..self }
    }

    /// Gives a gradient of zeros to the weights that no loss depends on, as
    /// `zero_grad(set_to_none=False)` does. Adam then steps them too.
    pub fn zero_missing_grads(self) -> Self {
        Self { steps_all: true, ..self }
    }

    /// Keeps an exponential moving average (EMA) of `network`, which moves after this update and
    /// which sampling uses. A decay of 1 leaves the EMA as it is, and `None` keeps none.
    #[track_caller]
    pub fn ema(self, network: &'static str, decay: impl Into<Option<f64>>) -> Self {
        assert!(self.ema.is_none(), "the update `{}` already has an EMA", self.name);
        Self {
            ema: decay.into().map(|decay| Ema { network, decay, copies_buffers: false }),
            ..self
        }
    }

    /// Like [`Self::ema`], but the network's buffers are copied instead of averaged.
    #[track_caller]
    pub fn ema_of_weights(self, network: &'static str, decay: f64) -> Self {
        let ema = self.ema(network, decay).ema;
        Self { ema: ema.map(|ema| Ema { copies_buffers: true, ..ema }), ..self }
    }

    /// Clips the gradient, as `clip_grad_norm_` does. A limit of 0 clips nothing.
    pub fn clip_grad_norm(self, max_norm: f64) -> Self {
        Self { clip: (max_norm > 0.0).then_some(max_norm), ..self }
    }

    /// Gives the weights whose names start with `prefix` another learning rate.
    #[track_caller]
    pub fn lr_for(self, prefix: &'static str, lr: f64) -> Self {
        let Self { name, network, own_rate, .. } = self;
        assert!(own_rate.is_none(), "the update `{name}` already has a second learning rate");
        assert!(prefix.starts_with(network), "the update `{name}` does not train `{prefix}`");
        Self { own_rate: Some((prefix, lr)), ..self }
    }

    #[doc(hidden)]
    pub fn trains(&self, param: &Param) -> bool {
        !param.is_buffer && param.name.starts_with(self.network)
    }
}

/// The settings of `torch.optim.Adam`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Adam {
    #[doc(hidden)]
    pub rate: f64,
    #[doc(hidden)]
    pub beta1: f64,
    #[doc(hidden)]
    pub beta2: f64,
    #[doc(hidden)]
    pub epsilon: f64,
    #[doc(hidden)]
    pub placement: EpsilonPlacement,
    #[doc(hidden)]
    pub weight_decay: f64,
}

/// Where epsilon meets the root of the second moment.
#[derive(Clone, Copy, Debug)]
pub enum EpsilonPlacement {
    /// TensorFlow's placement.
    BeforeBiasCorrection,
    /// PyTorch's placement.
    AfterBiasCorrection,
}

impl Adam {
    /// Adam with an epsilon of 1e-8 and no weight decay.
    pub fn new(lr: f64, beta1: f64, beta2: f64) -> Self {
        let placement = EpsilonPlacement::AfterBiasCorrection;
        Self { rate: lr, beta1, beta2, epsilon: 1e-8, placement, weight_decay: 0.0 }
    }

    /// Sets the number that is added to the root of the second moment.
    pub fn eps(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Adds this much of each weight to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Adds epsilon before the bias correction, as TensorFlow does.
    pub fn like_tensorflow(self) -> Self {
        Self { placement: EpsilonPlacement::BeforeBiasCorrection, ..self }
    }
}
