//! Votes: each rank says that it goes on, that its attempt has failed, or that it is ending.

use gantrain_host::random::{RngKey, bits_of};
use gantrain_host::{DeviceError, Ending};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Channel, Ranks, Result};

/// A ballot is a kind, a tag and a length, and then the payload if it fits.
const HEADER: usize = 24;
const BALLOT: usize = 256;

const PROCEED: u64 = 0;
const FAILED: u64 = 1;
const LEAVE: u64 = 2;

/// Why the job ends: the gravest cause that any rank gave.
#[derive(Clone, Debug)]
pub struct Departure {
    pub rank: usize,
    pub ending: Ending,
    pub message: String,
    /// The rank and its host, unless every rank ends for such a cause.
    pub name: Option<String>,
}

impl Departure {
    pub fn error(&self) -> DeviceError {
        let prefix = self.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        match self.ending {
            Ending::Stopped => DeviceError::Stopped,
            ending => DeviceError::RankEnded(ending, format!("{prefix}{}", self.message)),
        }
    }
}

/// Tells one collective from another, so that ranks that are out of step notice it.
pub fn tag(purpose: &str, sizes: impl IntoIterator<Item = usize>) -> u64 {
    bits_of(sizes.into_iter().fold(RngKey::new(0).named(purpose), RngKey::at))
}

impl Ranks {
    /// Waits for all ranks to come to the same point.
    pub fn barrier(&self, purpose: &str) -> Result<()> {
        self.vote(tag(purpose, []), &[]).map(drop)
    }

    /// Whether this is true on any rank.
    pub fn any(&self, purpose: &str, own: bool) -> Result<bool> {
        Ok(self.vote(tag(purpose, []), &[own.into()])?.iter().any(|payload| payload[0] == 1))
    }

    /// Every rank's value, in their order. A rank that is not connected gets only its own.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        let payload = serde_json::to_vec(own).expect("what ranks share is plain data");
        let read = |payload: &Vec<u8>| {
            serde_json::from_slice(payload).map_err(|_| self.out_of_step().error())
        };
        self.vote(tag(purpose, []), &payload)?.iter().map(read).collect()
    }

    /// Votes to go on with the collective of this tag, and gives every rank's payload.
    pub fn vote(&self, tag: u64, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.cast(PROCEED, tag, payload)
    }

    /// Every rank calls this once it has dropped a failed attempt, whether it failed itself or
    /// heard of another's failure. It fails only if the job is ending.
    pub fn abandon(&self) -> Result<()> {
        let voted = match self.has_seen_failure.get() {
            true => Ok(Vec::new()),
            false => self.cast(FAILED, 0, &[]),
        };
        self.has_seen_failure.set(false);
        self.drain();
        match voted {
            Ok(_) | Err(DeviceError::Abandoned) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Every rank calls this when it has come to the end of some work, with its error if it has
    /// one. All then know whether any had, and collectives can run again.
    pub fn conclude(&self, error: Option<(Ending, String)>) -> Option<Departure> {
        let _ = match error {
            Some(error) => self.cast(LEAVE, 0, &serde_json::to_vec(&error).unwrap_or_default()),
            None => self.cast(PROCEED, tag("conclude", []), &[]),
        };
        self.departure.take()
    }

    /// A vote of the background work. It gives whether all ranks go on with this tag.
    pub async fn agree_in_background(&self, tag: Option<u64>) -> bool {
        let kind = if tag.is_some() { PROCEED } else { FAILED };
        let ballots = self.poll_ranks(Channel::Gradients, kind, tag.unwrap_or(0), &[]).await;
        ballots.iter().all(|ballot| (ballot.0, Some(ballot.1)) == (PROCEED, tag))
    }

    fn cast(&self, kind: u64, tag: u64, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        if !self.is_connected() {
            return Ok(vec![payload.to_vec()]);
        }
        if let Some(departure) = &*self.departure.borrow() {
            return Err(departure.error());
        }
        let ballots = self.wait(self.poll_ranks(Channel::Main, kind, tag, payload));
        let leaving = Vec::from_iter((0..).zip(&ballots).filter_map(|(rank, ballot)| {
            let (ending, message): (Ending, String) =
                serde_json::from_slice(&ballot.2).ok().filter(|_| ballot.0 == LEAVE)?;
            Some(Departure { rank, ending, message, name: Some(self.name(rank)) })
        }));
        let departure = match leaving.iter().rev().max_by_key(|own| own.ending).cloned() {
            Some(gravest) => {
                let alike = leaving.iter().filter(|own| own.ending == gravest.ending).count();
                Departure { name: gravest.name.filter(|_| alike < ballots.len()), ..gravest }
            }
            None if ballots.iter().any(|ballot| ballot.0 == FAILED) => {
                self.has_seen_failure.set(true);
                return Err(DeviceError::Abandoned);
            }
            None if ballots.iter().any(|ballot| ballot.1 != tag) => self.out_of_step(),
            None => return Ok(ballots.into_iter().map(|ballot| ballot.2).collect()),
        };
        Err(self.departure.borrow_mut().insert(departure).error())
    }

    fn out_of_step(&self) -> Departure {
        let message = "the ranks have come to different collectives. They must all run the same build of gantrain with the same arguments, and a recipe must describe the same step on each";
        let rank = self.rank.count;
        Departure { rank, ending: Ending::Failed, message: message.to_owned(), name: None }
    }

    /// Each rank's kind, tag and payload. They are sent one by one, so that it is known whose is late.
    async fn poll_ranks(
        &self,
        channel: Channel,
        kind: u64,
        tag: u64,
        payload: &[u8],
    ) -> Vec<(u64, u64, Vec<u8>)> {
        let is_inline = |len: usize| len <= BALLOT - HEADER;
        let mut own = [kind, tag, payload.len() as u64].map(u64::to_le_bytes).concat();
        own.extend(payload.iter().filter(|_| is_inline(payload.len())));
        own.resize(BALLOT, 0);
        let mut ballots = vec![own.clone(); self.rank.count];
        let to_all = |bytes| Vec::from_iter(self.peers().map(|peer| (peer, bytes)));
        let from_all = ballots.iter_mut().map(Vec::as_mut_slice).enumerate();
        let from_all = from_all.filter(|(peer, _)| *peer != self.rank.index);
        self.exchange(channel, to_all(&own[..]), from_all.collect()).await;

        let mut read = Vec::from_iter(ballots.iter().map(|ballot| {
            let [kind, tag, len] = [0, 1, 2].map(|at| u64::from_le_bytes(ballot.as_chunks().0[at]));
            let mut payload = ballot[HEADER..].to_vec();
            payload.resize(len as usize, 0);
            (kind, tag, payload)
        }));
        read[self.rank.index].2.copy_from_slice(payload);
        let long = read.iter_mut().map(|ballot| ballot.2.as_mut_slice()).enumerate();
        let long = long.filter(|(peer, bytes)| *peer != self.rank.index && !is_inline(bytes.len()));
        let sends = if is_inline(payload.len()) { Vec::new() } else { to_all(payload) };
        self.exchange(channel, sends, long.collect()).await;
        read
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank.index;
        (0..self.rank.count).filter(move |&peer| peer != own)
    }
}
