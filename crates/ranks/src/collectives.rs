//! Sums and broadcasts of host memory.
//!
//! MPI's own reductions round differently from one library, or one call, to the next. Here each
//! rank adds up one part in the order of the ranks, and then the parts are gathered.

use std::ops::{AddAssign, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gantrain_host::PixelBuffer;
use gantrain_host::Rank;

use crate::{Ranks, Result, tag};

/// Collectives on one channel keep their order. The two channels do not wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    Main,
    Gradients,
}

/// Bytes that one rank has, and that the others have room for.
pub enum Transfer<'b> {
    /// To one rank, or else to all.
    Send(Option<usize>, &'b [u8]),
    Receive(usize, &'b mut [u8]),
}

impl Ranks {
    /// Replaces the values by their sum over all ranks.
    pub fn all_reduce(&self, values: &mut [u8], is_f64: bool) -> Result<()> {
        self.vote(tag("sum", [values.len()]), &[])?;
        self.wait(self.sum(Channel::Main, vec![values], is_f64));
        Ok(())
    }

    /// Votes, and then makes all of these transfers at once. Each rank lists its own side of them.
    pub fn transfer(&self, tag: u64, transfers: Vec<Transfer>) -> Result<()> {
        self.vote(tag, &[])?;
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for transfer in transfers {
            match transfer {
                Transfer::Send(Some(to), bytes) => sends.push((to, bytes)),
                Transfer::Send(None, bytes) => sends.extend(self.peers().map(|to| (to, bytes))),
                Transfer::Receive(from, bytes) => receives.push((from, bytes)),
            }
        }
        self.wait(self.exchange(Channel::Main, sends, receives));
        Ok(())
    }

    /// The leader's side of [`Self::send_to_leader`].
    pub fn receive_from(&self, from: usize, bytes: &mut [u8]) -> Result<()> {
        self.transfer(tag("to the leader", [from]), vec![Transfer::Receive(from, bytes)])
    }

    /// Sends `bytes` to the leader if this is the rank `from`. Other ranks only vote.
    pub fn send_to_leader(&self, from: usize, bytes: &[u8]) -> Result<()> {
        let transfer = (self.rank.index == from).then_some(Transfer::Send(Some(0), bytes));
        self.transfer(tag("to the leader", [from]), Vec::from_iter(transfer))
    }

    /// Like [`Self::send_to_leader`], for `len` bytes that may be on disk.
    pub fn send_pixels(&self, from: usize, len: usize, pixels: Option<&PixelBuffer>) -> Result<()> {
        let own = pixels.filter(|_| self.rank.index == from);
        PixelBuffer::pieces(len).try_for_each(|range| {
            let piece = own.map(|own| own.read(range)).transpose()?;
            self.send_to_leader(from, &piece.unwrap_or_default())
        })
    }

    /// The leader's side of [`Self::send_pixels`].
    pub fn receive_pixels(&self, from: usize, len: usize, pixels: &mut PixelBuffer) -> Result<()> {
        PixelBuffer::pieces(len).try_for_each(|range| {
            let mut piece = vec![0; range.len()];
            self.receive_from(from, &mut piece).map(|()| pixels.extend(piece))
        })
    }

    /// Sums the parts as if they lay end to end. All ranks must have voted for it.
    pub async fn sum(&self, channel: Channel, parts: Vec<&mut [u8]>, is_f64: bool) {
        if !self.is_connected() {
            return;
        }
        let mut buffers = self.buffers[channel as usize].take();
        match is_f64 {
            true => self.sum_in::<f64>(channel, parts, cast_slice_mut(&mut buffers)).await,
            false => self.sum_in::<f32>(channel, parts, cast_slice_mut(&mut buffers)).await,
        }
        self.buffers[channel as usize].set(buffers);
    }

    async fn sum_in<T: Pod + AddAssign>(
        &self,
        channel: Channel,
        parts: Vec<&mut [u8]>,
        buffers: &mut [T],
    ) {
        let (staged, incoming) = buffers.split_at_mut(buffers.len() / 2);
        let most = staged.len() - staged.len() % self.rank.count;
        let mut parts = Vec::from_iter(parts.into_iter().rev().map(cast_slice_mut::<u8, T>));
        while !parts.is_empty() {
            let (mut piece, mut len) = (Vec::new(), 0);
            while let Some(part) = parts.pop_if(|_| len < most) {
                let (taken, rest) = part.split_at_mut(part.len().min(most - len));
                parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
                staged[len..][..taken.len()].copy_from_slice(taken);
                len += taken.len();
                piece.push(taken);
            }
            self.sum_piece(channel, &mut staged[..len], incoming).await;
            let mut sums = &*staged;
            for part in piece {
                part.copy_from_slice(&sums[..part.len()]);
                sums = &sums[part.len()..];
            }
        }
    }

    async fn sum_piece<T: Pod + AddAssign>(
        &self,
        channel: Channel,
        values: &mut [T],
        incoming: &mut [T],
    ) {
        let len = values.len();
        let part_of = |index| -> Range<usize> { Rank { index, ..self.rank }.share(len) };
        let own = part_of(self.rank.index);
        let terms = &mut incoming[..own.len() * self.rank.count];
        terms[self.rank.index * own.len()..][..own.len()].copy_from_slice(&values[own.clone()]);
        let sends = self.peers().map(|peer| (peer, cast_slice(&values[part_of(peer)])));
        let receives = terms.chunks_mut(own.len().max(1)).map(cast_slice_mut).enumerate();
        let receives = receives.filter(|(peer, _)| *peer != self.rank.index);
        self.exchange(channel, sends.collect(), receives.collect()).await;

        let (total, others) = terms.split_at_mut(own.len());
        for term in others.chunks(own.len().max(1)) {
            total.iter_mut().zip(term).for_each(|(total, &term)| *total += term);
        }
        values[own].copy_from_slice(total);

        let mut rest = values;
        let receives = (0..self.rank.count).filter_map(|peer| {
            let part = rest.split_off_mut(..part_of(peer).len())?;
            (peer != self.rank.index).then(|| (peer, cast_slice_mut(part)))
        });
        let sends = self.peers().map(|peer| (peer, cast_slice(total)));
        self.exchange(channel, sends.collect(), receives.collect()).await;
    }
}
