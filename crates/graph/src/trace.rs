//! The thread's tracing state: which modules it is inside, and whether it is in a training step.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::Tensor;
use crate::ir::Scope;

/// What a step holds besides its losses.
#[derive(Default)]
pub struct Recorded {
    /// Operations that change a buffer, whether or not a loss depends on them.
    pub effects: Vec<Tensor>,
    pub named: Vec<Tensor>,
    /// Tensors with a lower id were made before the latest update.
    pub updated_at: u64,
}

thread_local! {
    static LAST_ID: Cell<u64> = const { Cell::new(0) };
    static SCOPE: RefCell<Option<Rc<Scope>>> = const { RefCell::new(None) };
    static STEP: RefCell<Option<Recorded>> = const { RefCell::new(None) };
    static IS_FOR_ANY_SIZE: Cell<bool> = const { Cell::new(false) };
}

/// Runs when it is dropped, so that a panic in a recipe leaves the thread clean.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0()
    }
}

pub fn next_id() -> u64 {
    LAST_ID.set(LAST_ID.get() + 1);
    LAST_ID.get()
}

pub fn scope() -> Option<Rc<Scope>> {
    SCOPE.with_borrow(Clone::clone)
}

pub fn in_module(forward: &dyn Fn() -> Tensor) -> Tensor {
    let own = Rc::new(Scope {
        id: next_id(),
        parent: scope(),
        convs: Cell::new(0),
        holds_block: Cell::new(false),
        is_block: Cell::new(false),
    });
    SCOPE.set(Some(own.clone()));
    let _leave = Finally(|| SCOPE.set(own.parent.clone()));
    let output = forward();
    if let Some(parent) = &own.parent {
        own.is_block.set(own.convs.get() > 1 && !own.holds_block.get());
        parent.convs.set(parent.convs.get() + own.convs.get());
        parent.holds_block.set(parent.holds_block.get() || own.convs.get() > 1);
    }
    output
}

pub fn count_conv() {
    scope().inspect(|scope| scope.convs.set(scope.convs.get() + 1));
}

pub fn in_step(describe: &mut dyn FnMut()) -> Recorded {
    STEP.set(Some(Recorded::default()));
    let _leave = Finally(|| STEP.set(None));
    describe();
    STEP.take().unwrap_or_default()
}

/// Inside `describe`, no layer chooses its operations by the size of its input.
pub fn for_any_size<T>(describe: impl FnOnce() -> T) -> T {
    IS_FOR_ANY_SIZE.set(true);
    let _leave = Finally(|| IS_FOR_ANY_SIZE.set(false));
    describe()
}

pub fn is_for_any_size() -> bool {
    IS_FOR_ANY_SIZE.get()
}

pub fn is_training() -> bool {
    STEP.with_borrow(Option::is_some)
}

/// Whether no update has been made since this tensor was.
pub fn is_current(tensor: &Tensor) -> bool {
    STEP.with_borrow(|step| step.as_ref().is_none_or(|step| tensor.0.id > step.updated_at))
}

/// Changes the record of the step being traced. Outside a step, it does nothing.
pub fn note(change: impl FnOnce(&mut Recorded)) {
    STEP.with_borrow_mut(|step| step.as_mut().map(change));
}
