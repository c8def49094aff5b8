//! Turns elementwise operations into few launches, in three ways.
//!
//! - A tensor that is made only of small ones stays an expression, and becomes part of the kernels
//!   that read it. A norm's scale and the gradients of its statistics cost no launch.
//! - An operation that overwrites the result of the one before it joins that one's kernel.
//! - Jobs in a row with the same program share a launch, like PyTorch's `foreach` operations.
//!
//! None of this takes more memory than computing each operation at once would.

use std::cell::RefCell;
use std::rc::Rc;

use cubecl::prelude::Client;

use super::buffers::{Buffer, Cache};
use super::cube::fused;
use super::expr::Expr;
use super::program::Job;
use crate::{Dims, RawTensor};

/// CUDA passes up to 4 KiB of arguments.
const MOST_BINDINGS: usize = 112;
/// The size of an expression that may wait, and of one that may grow by another operation.
const WAITING: Bounds = Bounds { nodes: 24, buffers: 6 };
const GROWING: Bounds = Bounds { nodes: 96, buffers: 16 };
/// The most tensors that an operation reads.
const OPERANDS: usize = 4;

#[derive(Clone, Copy)]
struct Bounds {
    nodes: usize,
    buffers: usize,
}

pub struct Queue {
    pub client: Client,
    pub cache: Rc<Cache>,
    /// The most buffers in one launch.
    pub bindings: usize,
    waiting: Bounds,
    growing: Bounds,
    /// Jobs with one program and no buffer in common.
    jobs: RefCell<Vec<Job>>,
    /// The latest operation, which comes after `jobs`, and its output.
    latest: RefCell<Option<(Expr, Rc<Buffer>)>>,
}

impl Queue {
    pub fn new(client: Client) -> Self {
        // cubecl takes one binding for scalars.
        let bindings = MOST_BINDINGS.min(client.properties().hardware.max_bindings as usize - 1);
        let buffers = WAITING.buffers.min((bindings - 3) / OPERANDS);
        let growing = GROWING.buffers.min(bindings - 1 - (OPERANDS - 1) * buffers);
        Self {
            client,
            cache: Rc::default(),
            bindings,
            waiting: Bounds { buffers, ..WAITING },
            growing: Bounds { buffers: growing, ..GROWING },
            jobs: RefCell::default(),
            latest: RefCell::default(),
        }
    }

    pub fn allocate(&self, len: usize) -> Rc<Buffer> {
        self.close_latest();
        if self.jobs.borrow().iter().any(Job::holds_freed_memory) {
            self.flush();
        }
        self.cache.allocate(&self.client, len)
    }

    /// Makes room for what burn or an upload is about to allocate.
    pub fn settle(&self) {
        self.flush();
        self.cache.trim();
    }

    pub fn define(&self, dims: Dims, value: Expr) -> RawTensor {
        self.define_in(None, dims, value)
    }

    /// Like [`Self::define`], in the memory of `x` if nothing else holds it.
    pub fn rewrite(&self, mut x: RawTensor, change: impl FnOnce(Expr) -> Expr) -> RawTensor {
        let mut value = x.gpu().borrow().clone();
        let own = value.buffer().filter(|buffer| buffer.is_large() && x.claim()).cloned();
        let joins = |(latest, output): &mut (Expr, Rc<Buffer>)| {
            let cost = latest.cost();
            own.as_ref().is_some_and(|own| Rc::ptr_eq(own, output))
                && cost.nodes <= self.growing.nodes
                && cost.buffers <= self.growing.buffers
        };
        if let Some((latest, _)) = self.latest.borrow_mut().take_if(joins) {
            value = latest;
        }
        self.define_in(own, x.dims(), change(value))
    }

    fn define_in(&self, output: Option<Rc<Buffer>>, dims: Dims, value: Expr) -> RawTensor {
        let cost = value.cost();
        if !cost.reads_large
            && cost.nodes <= self.waiting.nodes
            && cost.buffers <= self.waiting.buffers
        {
            return RawTensor::on_gpu(value, dims);
        }
        self.close_latest();
        let output = output.unwrap_or_else(|| self.allocate(dims.iter().product()));
        self.latest.replace(Some((value, output.clone())));
        RawTensor::on_gpu(output.into(), dims)
    }

    /// Computes several values of the same operands in one pass.
    pub fn define_together(&self, dims: Dims, values: &[Expr]) -> Vec<RawTensor> {
        let len = dims.iter().product();
        let outputs = Vec::from_iter(values.iter().map(|_| self.allocate(len)));
        self.push(Job::new(values, len, outputs.clone()));
        outputs.into_iter().map(|output| RawTensor::on_gpu(output.into(), dims)).collect()
    }

    /// The tensors' buffers, with everything that they depend on launched.
    pub fn buffers(&self, tensors: &[&RawTensor]) -> Vec<Rc<Buffer>> {
        let mut jobs = Vec::new();
        let buffer_of = |tensor: &&RawTensor| {
            let mut value = tensor.gpu().borrow_mut();
            value.buffer().cloned().unwrap_or_else(|| {
                let output = self.allocate(tensor.elements());
                let value = std::mem::replace(&mut *value, output.clone().into());
                jobs.push(Job::new(&[value], output.len, vec![output.clone()]));
                output
            })
        };
        let buffers = tensors.iter().map(buffer_of).collect();
        // None of these reads another's output, so like ones can be brought together.
        jobs.sort_by(|a, b| a.program.cmp(&b.program));
        jobs.into_iter().for_each(|job| self.push(job));
        self.flush();
        buffers
    }

    pub fn buffer(&self, tensor: &RawTensor) -> Rc<Buffer> {
        self.buffers(&[tensor]).remove(0)
    }

    /// A new tensor, which `launch` fills after all that is queued.
    pub fn produce(&self, dims: Dims, launch: impl FnOnce(&Client, &Buffer)) -> RawTensor {
        self.flush();
        let output = self.allocate(dims.iter().product());
        launch(&self.client, &output);
        RawTensor::on_gpu(output.into(), dims)
    }

    pub fn flush(&self) {
        self.close_latest();
        fused::store(&self.client, &self.jobs.take());
    }

    fn close_latest(&self) {
        if let Some((value, output)) = self.latest.take() {
            self.push(Job::new(&[value], output.len, vec![output]));
        }
    }

    fn push(&self, job: Job) {
        self.close_latest();
        let mut jobs = self.jobs.borrow_mut();
        let is_apart = |other: &Job| {
            other.buffers().all(|theirs| job.buffers().all(|ours| !Rc::ptr_eq(ours, theirs)))
        };
        let joins = jobs.first().is_some_and(|first| first.program == job.program)
            && (jobs.len() + 1) * job.buffers().count() <= self.bindings
            && jobs.len() < fused::MOST_JOBS
            && jobs.iter().all(is_apart);
        if !joins {
            fused::store(&self.client, &std::mem::take(&mut *jobs));
        }
        jobs.push(job);
    }
}
