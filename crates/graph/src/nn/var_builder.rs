//! Names and lists a model's weights.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;

use crate::ir::{Dims, Op};
use crate::{Init, Param, Tensor};

/// Makes weights under a prefix, and remembers them for [`ModelSpec`](crate::ModelSpec).
///
/// A weight's first value depends only on `train.seed` and its name.
#[derive(Clone)]
pub struct VarBuilder {
    prefix: String,
    params: Rc<RefCell<BTreeMap<Rc<str>, Rc<Param>>>>,
    pub(super) weight_init: Init,
    pub(super) bias_init: Init,
    is_frozen: bool,
}

impl Default for VarBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl VarBuilder {
    /// A builder with no weights yet.
    pub fn new() -> Self {
        let params = Rc::default();
        Self {
            prefix: String::new(),
            params,
            weight_init: Init::Default,
            bias_init: Init::Default,
            is_frozen: false,
        }
    }

    /// Pushes a prefix: `vb.pp("gen").pp(0)` names its weights `gen.0.weight` and so on.
    pub fn pp(&self, name: impl Display) -> Self {
        Self { prefix: self.path(name), ..self.clone() }
    }

    /// Sets how the convolutions and linear layers that are made through it start.
    pub fn with_init(&self, weight: Init, bias: Init) -> Self {
        Self { weight_init: weight, bias_init: bias, ..self.clone() }
    }

    /// Sets whether the weights that are made through it stay as they are, as with
    /// `requires_grad_(False)`.
    pub fn frozen(&self, is_frozen: bool) -> Self {
        Self { is_frozen, ..self.clone() }
    }

    /// A trainable weight. One of shape `[n]` has a number for each of `n` channels. Any other
    /// broadcasts as in PyTorch, from its last dimension.
    #[track_caller]
    pub fn get(&self, shape: &[usize], name: &str, init: Init) -> Tensor {
        tensor(self.declare(shape, dims_of(shape), name, init, false))
    }

    /// Like [`Self::get`], for state that no optimizer trains.
    #[track_caller]
    pub fn buffer(&self, shape: &[usize], name: &str, init: Init) -> Tensor {
        tensor(self.declare(shape, dims_of(shape), name, init, true))
    }

    #[track_caller]
    pub(super) fn declare(
        &self,
        shape: &[usize],
        dims: Dims,
        name: &str,
        init: Init,
        is_buffer: bool,
    ) -> Param {
        let name: Rc<str> = self.path(name).into();
        let is_reserved = ["ema.", "carried."].iter().any(|prefix| name.starts_with(prefix));
        assert!(!is_reserved, "`{name}` starts with a prefix that checkpoints reserve");
        assert!(!shape.contains(&0), "`{name}` has the empty shape {shape:?}");
        let init = init.for_weight(match *shape {
            [rows, columns] if dims == [1, 1, rows, columns] => [rows, columns, 1, 1],
            [rows, columns, taps] if dims[0] == 1 => [rows, columns, taps, 1],
            _ => dims,
        });
        let is_buffer = is_buffer || self.is_frozen;
        let param = Param { name: name.clone(), shape: shape.to_vec(), dims, init, is_buffer };
        let earlier = self.params.borrow_mut().insert(name.clone(), param.clone().into());
        assert!(earlier.is_none(), "two weights are called `{name}`; give each layer its own `pp`");
        param
    }

    pub(crate) fn params(&self) -> Vec<Rc<Param>> {
        self.params.borrow().values().cloned().collect()
    }

    pub(super) fn root(&self) -> Self {
        Self { prefix: String::new(), ..self.clone() }
    }

    fn path(&self, name: impl Display) -> String {
        if self.prefix.is_empty() { name.to_string() } else { format!("{}.{name}", self.prefix) }
    }
}

#[track_caller]
fn dims_of(shape: &[usize]) -> Dims {
    assert!(shape.len() <= 4, "a weight has at most four dimensions");
    match *shape {
        [channels] => [1, channels, 1, 1],
        _ => {
            std::array::from_fn(|dim| (dim + shape.len()).checked_sub(4).map_or(1, |at| shape[at]))
        }
    }
}

pub(super) fn tensor(param: Param) -> Tensor {
    let dims = param.dims;
    Tensor::record(Op::Param(param), Vec::new(), dims, true)
}
