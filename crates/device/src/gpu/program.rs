//! Expressions as a list of steps, which decides the kernel, and the arguments of one launch.

use std::rc::Rc;

use super::buffers::Buffer;
use super::expr::{Expr, Node, Op, Repeat, Window};

/// A thread takes this many neighbouring elements, where the sizes allow it.
pub const WIDTH: usize = 4;

/// Each step gives one value. Its numbers are places in a [`Job`]'s lists, or earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Step {
    Constant(usize),
    Load(usize),
    /// A buffer, and how it is repeated.
    LoadRepeated(usize, usize),
    /// A whole buffer of maps, and their sizes.
    LoadMaps(usize, usize),
    /// A buffer, its window, and how that is repeated.
    Window(usize, usize, Option<usize>),
    Apply(Op, [usize; 4]),
}

/// What a kernel is compiled for. It holds no size and no constant, so few kernels serve all.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Program {
    pub steps: Vec<Step>,
    /// The steps whose values are stored.
    pub results: Vec<usize>,
    pub width: usize,
}

/// A program with its arguments, for tensors of `len` elements.
#[derive(Default)]
pub struct Job {
    pub program: Program,
    pub len: usize,
    pub constants: Vec<f32>,
    pub whole: Vec<Rc<Buffer>>,
    pub repeated: Vec<Rc<Buffer>>,
    pub repeats: Vec<Repeat>,
    pub windows: Vec<Window>,
    pub outputs: Vec<Rc<Buffer>>,
}

/// The step that gives each node's value, under each repetition.
type Seen = Vec<((*const Node, Option<Repeat>), usize)>;

fn place_of<T>(list: &mut Vec<T>, item: T, same: impl Fn(&T, &T) -> bool) -> usize {
    list.iter().position(|own| same(own, &item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

impl Job {
    pub fn new(values: &[Expr], len: usize, outputs: Vec<Rc<Buffer>>) -> Self {
        let mut job = Self { len, outputs, ..Self::default() };
        let mut seen = Seen::new();
        job.program.results = values.iter().map(|value| job.add(value, None, &mut seen)).collect();
        let is_wide = len.is_multiple_of(WIDTH)
            && job.program.steps.iter().all(|step| match *step {
                Step::Window(.., repeat) => repeat.is_some(),
                Step::LoadMaps(_, sizes) => job.repeats[sizes].len.is_multiple_of(WIDTH),
                _ => true,
            })
            && job.repeats.iter().all(|own| own.len == 1 || own.times.is_multiple_of(WIDTH));
        job.program.width = if is_wide { WIDTH } else { 1 };
        job
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Rc<Buffer>> {
        self.whole.iter().chain(&self.repeated).chain(&self.outputs)
    }

    /// Whether the job alone keeps a large buffer alive, which the budget takes to be free.
    pub fn holds_freed_memory(&self) -> bool {
        self.buffers().filter(|buffer| buffer.is_large()).any(|buffer| {
            Rc::strong_count(buffer) == self.buffers().filter(|own| Rc::ptr_eq(own, buffer)).count()
        })
    }

    fn add(&mut self, value: &Expr, repeat: Option<Repeat>, seen: &mut Seen) -> usize {
        let key = (Rc::as_ptr(&value.0), repeat);
        if let Some(&(_, step)) = seen.iter().find(|(own, _)| *own == key) {
            return step;
        }
        let step = match (&*value.0, repeat) {
            (&Node::Constant(constant), _) => {
                self.constants.push(constant);
                Step::Constant(self.constants.len() - 1)
            }
            (Node::Load(buffer), None) => {
                Step::Load(place_of(&mut self.whole, buffer.clone(), Rc::ptr_eq))
            }
            (Node::Load(buffer), Some(repeat)) => Step::LoadRepeated(
                place_of(&mut self.repeated, buffer.clone(), Rc::ptr_eq),
                place_of(&mut self.repeats, repeat, Repeat::eq),
            ),
            (Node::Maps(sizes, buffer), _) => Step::LoadMaps(
                place_of(&mut self.whole, buffer.clone(), Rc::ptr_eq),
                place_of(&mut self.repeats, *sizes, Repeat::eq),
            ),
            (Node::Window(window, buffer), _) => {
                self.windows.push(*window);
                Step::Window(
                    place_of(&mut self.repeated, buffer.clone(), Rc::ptr_eq),
                    self.windows.len() - 1,
                    repeat.map(|own| place_of(&mut self.repeats, own, Repeat::eq)),
                )
            }
            (Node::Repeat(inner, value), outer) => {
                let times = inner.times * outer.map_or(1, |outer| outer.times);
                return self.add(value, Some(Repeat { times, len: inner.len }), seen);
            }
            (Node::Apply(op, operands), _) => {
                let mut steps = [0; 4];
                for (step, operand) in steps.iter_mut().zip(operands) {
                    *step = self.add(operand, repeat, seen);
                }
                Step::Apply(*op, steps)
            }
        };
        self.program.steps.push(step);
        seen.push((key, self.program.steps.len() - 1));
        self.program.steps.len() - 1
    }
}
