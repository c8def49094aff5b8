//! Ranks that are threads of one process, so that tests need no MPI.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use gantrain_host::Rank;

use crate::exchange::Link;
use crate::{Channel, Ranks};

/// What a rank unwinds with when another has died or stalled, as a launcher would kill it.
pub struct RankLost(pub String);

/// The sender, the receiver, the channel, and the message's number among those.
type Key = (usize, usize, Channel, u64);
type Receive = (Key, *mut [u8]);

#[derive(Default)]
struct Shared {
    messages: Mutex<HashMap<Key, Vec<u8>>>,
    has_lost_a_rank: AtomicBool,
}

struct ThreadLink {
    index: usize,
    shared: Arc<Shared>,
    numbers: RefCell<HashMap<(usize, usize, Channel), u64>>,
    receives: RefCell<Vec<Option<Receive>>>,
}

const SENT: usize = usize::MAX;

impl ThreadLink {
    fn next_key(&self, from: usize, to: usize, channel: Channel) -> Key {
        let mut numbers = self.numbers.borrow_mut();
        (
            from,
            to,
            channel,
            *numbers.entry((from, to, channel)).and_modify(|own| *own += 1).or_default(),
        )
    }
}

impl Link for ThreadLink {
    unsafe fn send(&self, to: usize, channel: Channel, bytes: *const [u8]) -> usize {
        // SAFETY: the caller vouches for the bytes.
        let copy = unsafe { &*bytes }.to_vec();
        self.shared.messages.lock().unwrap().insert(self.next_key(self.index, to, channel), copy);
        SENT
    }

    unsafe fn receive(&self, from: usize, channel: Channel, bytes: *mut [u8]) -> usize {
        let mut receives = self.receives.borrow_mut();
        while receives.pop_if(|last| last.is_none()).is_some() {}
        receives.push(Some((self.next_key(from, self.index, channel), bytes)));
        receives.len() - 1
    }

    fn is_complete(&self, request: usize) -> bool {
        let Some(&Some((key, bytes))) = self.receives.borrow().get(request) else { return true };
        if self.shared.has_lost_a_rank.load(Ordering::Relaxed) {
            self.give_up("another rank has died");
        }
        let Some(message) = self.shared.messages.lock().unwrap().remove(&key) else { return false };
        // SAFETY: the request is neither complete nor cancelled, so the bytes are still its own.
        unsafe { &mut *bytes }.copy_from_slice(&message);
        self.receives.borrow_mut()[request] = None;
        true
    }

    fn cancel_all(&self) {
        self.receives.take();
    }

    fn give_up(&self, message: &str) -> ! {
        resume_unwind(Box::new(RankLost(message.to_owned())))
    }
}

/// Runs `work` as each of `count` ranks. If one panics, those that wait for it unwind too.
pub fn on_threads<T: Send>(
    count: usize,
    work: impl Fn(Rc<Ranks>) -> T + Sync,
) -> Vec<std::thread::Result<T>> {
    let shared = Arc::<Shared>::default();
    let run = |index| {
        let (numbers, receives) = Default::default();
        let link = ThreadLink { index, shared: shared.clone(), numbers, receives };
        let mut ranks = Ranks::new(Rank { index, count }, Some(Box::new(link)));
        ranks.places.iter_mut().for_each(|place| place.host = "localhost".to_owned());
        let ranks = Rc::new(ranks);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(ranks.clone())));
        shared.has_lost_a_rank.fetch_or(result.is_err(), Ordering::Relaxed);
        // Background work holds the ranks that hold it.
        drop(ranks.background.take());
        result
    };
    std::thread::scope(|scope| {
        let run = &run;
        let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || run(index))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
