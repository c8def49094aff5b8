//! Messages between ranks, and waiting for them without spinning a core.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::{Channel, Ranks};

/// MPI counts a message's bytes in a C `int`.
const LARGEST_MESSAGE: usize = 1 << 30;
/// A wait polls for this long, and then sleeps between polls.
const SPIN: Duration = Duration::from_micros(500);
const SLEEPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(2));
/// A longer gap between two polls means that the whole job was suspended, and does not count.
const LONGEST_GAP: Duration = Duration::from_secs(1);
/// How long a rank that was told to stop waits for any other but rank 0, which may be saving.
const STALL_WHEN_STOPPING: u64 = 30;
/// The limit is multiplied by this for work that is known to be long and uneven.
const PATIENCE: u64 = 10;

/// Point-to-point messages that do not block. Those of one pair and channel arrive in order.
pub trait Link {
    /// # Safety
    /// The bytes must stay as they are until the request is complete or cancelled.
    unsafe fn send(&self, to: usize, channel: Channel, bytes: *const [u8]) -> usize;
    /// # Safety
    /// Nothing else may use the bytes until the request is complete or cancelled.
    unsafe fn receive(&self, from: usize, channel: Channel, bytes: *mut [u8]) -> usize;
    fn is_complete(&self, request: usize) -> bool;
    /// After this, no request touches its bytes again.
    fn cancel_all(&self);
    /// Ends this rank, and so the job.
    fn give_up(&self, message: &str) -> !;
    fn close(&self, _code: u8) {}
}

/// Requests that are under way, each with its peer.
struct Pending<'l>(&'l dyn Link, Vec<(usize, usize)>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if !self.1.is_empty() {
            self.0.cancel_all();
        }
    }
}

impl Ranks {
    pub(crate) async fn exchange(
        &self,
        channel: Channel,
        sends: Vec<(usize, &[u8])>,
        receives: Vec<(usize, &mut [u8])>,
    ) {
        let Some(link) = self.link.as_deref() else { return };
        let mut pending = Pending(link, Vec::new());
        for (from, bytes) in receives {
            for part in bytes.chunks_mut(LARGEST_MESSAGE) {
                // SAFETY: this future borrows the bytes, and `pending` is empty or cancelled at its end.
                pending.1.push((from, unsafe { link.receive(from, channel, part) }));
            }
        }
        for (to, bytes) in sends {
            for part in bytes.chunks(LARGEST_MESSAGE) {
                // SAFETY: as above.
                pending.1.push((to, unsafe { link.send(to, channel, part) }));
            }
        }
        std::future::poll_fn(|_| {
            let before = pending.1.len();
            pending.1.retain(|&(_, request)| !link.is_complete(request));
            self.completions.update(|count| count + (before - pending.1.len()) as u64);
            self.awaited.borrow_mut().extend(pending.1.iter().map(|&(peer, _)| peer));
            if pending.1.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    /// Starts work that must be over before the next [`Self::abandon`] or [`Self::drain`] returns.
    pub fn in_background(&self, work: impl Future<Output = ()> + 'static) {
        let earlier = self.background.replace(Some(Box::pin(work)));
        assert!(earlier.is_none(), "the last attempt was neither finished nor abandoned");
    }

    /// Lets the background work go as far as it can without waiting.
    pub fn advance(&self) {
        self.awaited.borrow_mut().clear();
        let mut context = Context::from_waker(Waker::noop());
        self.background.borrow_mut().take_if(|work| work.as_mut().poll(&mut context).is_ready());
    }

    /// Waits for the background work to end.
    pub fn drain(&self) {
        self.wait_until(|| self.background.borrow().is_none())
    }

    /// Waits for something that depends on all ranks, such as a collective on the card.
    pub fn wait_until(&self, mut is_done: impl FnMut() -> bool) {
        self.wait(std::future::poll_fn(|_| if is_done() { Poll::Ready(()) } else { Poll::Pending }))
    }

    /// Ends this process and so the job, after a failure that no vote can follow.
    pub fn give_up(&self, cause: &str) -> ! {
        let link = self.link.as_ref().expect("only real ranks wait for each other");
        link.give_up(&format!("{}: {cause}", self.name(self.rank.index)))
    }

    /// Allows the waits in `work` to take much longer than a step's.
    pub fn patiently<T>(&self, work: impl FnOnce() -> T) -> T {
        let usual = self.stall_seconds.get();
        self.stall_seconds.set(usual.saturating_mul(PATIENCE));
        let result = work();
        self.stall_seconds.set(usual);
        result
    }

    pub(crate) fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        let mut context = Context::from_waker(Waker::noop());
        let (mut idle, mut polled_at) = (Duration::ZERO, Instant::now());
        loop {
            let completions = self.completions.get();
            self.advance();
            if let Poll::Ready(result) = work.as_mut().poll(&mut context) {
                return result;
            }
            let gap = std::mem::replace(&mut polled_at, Instant::now()).elapsed().min(LONGEST_GAP);
            idle = if self.completions.get() > completions { Duration::ZERO } else { idle + gap };
            if idle < SPIN {
                std::thread::yield_now();
            } else {
                self.check_for_stall(idle.as_secs());
                std::thread::sleep((idle / 32).clamp(SLEEPS.0, SLEEPS.1));
            }
        }
    }

    fn check_for_stall(&self, seconds: u64) {
        let mut awaited = self.awaited.borrow_mut();
        let is_stopping = self.stop.borrow().load(Ordering::Relaxed) && !awaited.contains(&0);
        let has_stalled = (1..=seconds).contains(&self.stall_seconds.get())
            || (is_stopping && seconds >= STALL_WHEN_STOPPING);
        let Some(link) = self.link.as_deref().filter(|_| has_stalled) else { return };
        awaited.sort_unstable();
        awaited.dedup();
        let missing = match &awaited[..] {
            [] => "NCCL".to_owned(),
            ranks => Vec::from_iter(ranks.iter().map(|&rank| self.name(rank))).join(", "),
        };
        link.give_up(&format!(
            "{missing} did not answer {} for {seconds} s. If it was only slow, raise `fit.stall_seconds`",
            self.name(self.rank.index)
        ))
    }
}
