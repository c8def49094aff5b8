//! Sums buckets of gradients across ranks, while the backward pass goes on.
//!
//! Each bucket has a vote of its own. A rank whose attempt fails votes against the next one, so the
//! others stop there too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use gantrain_ranks::{Channel, tag};

use super::backend::CardCall;
use super::gpu_memory::SMALL;
use super::{Device, DeviceError, Precision, RawTensor, Result, SavedTensor};

/// Dropping it withdraws this rank. [`Ranks::abandon`](gantrain_ranks::Ranks::abandon) must follow.
pub struct GradientSums {
    device: Device,
    samples: usize,
    queue: Rc<RefCell<Queue>>,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Bucket>,
    summed: Vec<Bucket>,
    is_complete: bool,
    is_withdrawn: bool,
    /// Every rank has summed every bucket.
    has_succeeded: bool,
    /// A vote has failed, or there was nothing left to sum.
    has_ended: bool,
}

#[derive(Default)]
struct Bucket {
    names: Vec<Rc<str>>,
    /// On the host these begin as this rank's terms.
    sums: Vec<RawTensor>,
    /// For NCCL, the terms that are not summed in place.
    sources: Vec<RawTensor>,
    calls: Vec<CardCall>,
}

impl GradientSums {
    /// `samples` is the size of the whole batch.
    pub fn begin(device: &Device, update: &str, samples: usize) -> Result<Self> {
        let queue = Rc::<RefCell<Queue>>::default();
        device.ranks.vote(tag(update, [samples]), &[])?;
        if device.ranks.is_connected() {
            device.ranks.in_background(sum_all(device.clone(), queue.clone()));
        }
        Ok(Self { device: device.clone(), samples, queue })
    }

    /// Starts on the next bucket. All ranks must give the same ones in the same order.
    pub fn push(&mut self, gradients: Vec<(Rc<str>, SavedTensor)>) -> Result<()> {
        let device = &self.device;
        let (names, terms): (_, Vec<_>) = gradients.into_iter().unzip();
        let terms = terms.into_iter().map(|term| term.load(device)).collect::<Result<Vec<_>>>()?;
        let mut bucket = Bucket { names, ..Bucket::default() };
        device.ranks.count(terms.iter().map(|own| device.precision.bytes(own.dims())).sum());
        if device.uses_nccl() {
            self.prepare_on_card(&mut bucket, terms)?;
        } else {
            let on_host = terms.into_iter().map(|term| device.term_on_host(term, self.samples));
            bucket.sums = on_host.collect::<Result<_>>()?;
        }
        self.queue.borrow_mut().waiting.push_back(bucket);
        device.ranks.advance();
        Ok(())
    }

    fn prepare_on_card(&self, bucket: &mut Bucket, terms: Vec<RawTensor>) -> Result<()> {
        let device = &self.device;
        let mut is_in_place = Vec::new();
        for mut term in terms {
            if device.rank().share(self.samples).is_empty() {
                term = device.full(term.dims(), 0.0)?;
            }
            // A small tensor's buffer may be part of others that wait to be computed.
            is_in_place.push(term.elements() > SMALL && term.claim());
            if is_in_place.ends_with(&[true]) {
                bucket.sums.push(term);
            } else {
                bucket.sums.push(device.full(term.dims(), 0.0)?);
                bucket.sources.push(term);
            }
        }
        let Some(nccl) = device.nccl() else { return Ok(()) };
        let mut targets =
            nccl.addresses(&Vec::from_iter(bucket.sums.iter().chain(&bucket.sources)))?;
        let mut sources = targets.split_off(bucket.sums.len()).into_iter();
        for ((sum, target), is_in_place) in bucket.sums.iter().zip(targets).zip(is_in_place) {
            let source = if is_in_place { target } else { sources.next().expect("it has one") };
            bucket.calls.push(CardCall { root: None, source, target, len: sum.elements() });
        }
        Ok(())
    }

    /// Waits for the only bucket that is under way, and gives its sums.
    pub fn wait_for_bucket(&mut self) -> Result<Vec<(Rc<str>, SavedTensor)>> {
        let device = &self.device;
        if device.ranks.is_connected() {
            device.ranks.wait_until(|| {
                let Queue { summed, has_ended, .. } = &*self.queue.borrow();
                let has_arrived = || device.nccl().is_none_or(|nccl| device.has_finished(nccl));
                *has_ended || (!summed.is_empty() && has_arrived())
            });
        }
        if self.queue.borrow().has_ended { Err(DeviceError::Abandoned) } else { self.take_sums() }
    }

    /// Waits for the last bucket, and gives the sums that have not been taken.
    pub fn finish(self) -> Result<Vec<(Rc<str>, SavedTensor)>> {
        self.queue.borrow_mut().is_complete = true;
        self.device.ranks.drain();
        if self.device.ranks.is_connected() && !self.queue.borrow().has_succeeded {
            return Err(DeviceError::Abandoned);
        }
        self.take_sums()
    }

    fn take_sums(&self) -> Result<Vec<(Rc<str>, SavedTensor)>> {
        let device = &self.device;
        let Queue { waiting, summed, .. } = &mut *self.queue.borrow_mut();
        let buckets = summed.drain(..).chain(waiting.drain(..));
        let sums = buckets.flat_map(|own| own.names.into_iter().zip(own.sums));
        let on_device =
            |sum| if device.uses_nccl() { Ok(sum) } else { device.bring_to_device(sum) };
        sums.map(|(name, sum)| Ok((name, on_device(sum)?.into()))).collect()
    }
}

impl Drop for GradientSums {
    fn drop(&mut self) {
        self.queue.borrow_mut().is_withdrawn = true;
    }
}

async fn sum_all(device: Device, queue: Rc<RefCell<Queue>>) {
    let ranks = &device.ranks;
    loop {
        let has_news = |own: &Queue| own.is_withdrawn || own.is_complete || !own.waiting.is_empty();
        until(|| has_news(&queue.borrow())).await;
        let next = queue.borrow_mut().waiting.pop_front();
        let sizes = next.iter().flat_map(|bucket| bucket.sums.iter().map(RawTensor::elements));
        let ballot = Some(tag("bucket", sizes)).filter(|_| !queue.borrow().is_withdrawn);
        if !ranks.agree_in_background(ballot).await {
            break;
        }
        let Some(mut bucket) = next else {
            queue.borrow_mut().has_succeeded = true;
            break;
        };
        if let Some(nccl) = device.nccl() {
            device.enqueue(nccl, std::mem::take(&mut bucket.calls));
        } else {
            let parts = bucket.sums.iter_mut().map(|term| device.bytes_of(term)).collect();
            ranks.sum(Channel::Gradients, parts, device.precision == Precision::F64).await;
        }
        queue.borrow_mut().summed.push(bucket);
    }
    // The buffers stay alive until NCCL's stream is done with them.
    until(|| device.nccl().is_none_or(|nccl| device.has_finished(nccl))).await;
    queue.borrow_mut().has_ended = true;
}

async fn until(is_so: impl Fn() -> bool) {
    poll_fn(|_| if is_so() { Poll::Ready(()) } else { Poll::Pending }).await
}
