//! Sums and broadcasts of tensors across ranks.
//!
//! Each does all that can fail before its vote. What NCCL does not carry goes through the host.

use std::rc::Rc;

use gantrain_host::Rank;
use gantrain_ranks::{Ranks, Transfer, tag};

use super::backend::{CardCall, CardCollectives};
use super::tensor::with_element;
use super::{Axis, Device, Dims, HostTensor, Precision, RawTensor, Result, SavedTensor};

/// A tensor that a broadcast has brought, which may still be on the host.
pub struct Received {
    tensor: RawTensor,
    is_on_device: bool,
}

impl Device {
    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    pub fn rank(&self) -> Rank {
        self.ranks.rank()
    }

    pub fn with_ranks(self, ranks: Rc<Ranks>) -> Self {
        Self { ranks, ..self }
    }

    /// A copy of the device for work that this rank does by itself.
    pub fn alone(&self) -> Self {
        self.clone().with_ranks(Ranks::alone())
    }

    /// The sum of `x` over the ranks that have a share of a batch of `samples`.
    ///
    /// This never uses NCCL. Gradients may be travelling through that meanwhile, and all ranks
    /// must call it in the same order.
    pub fn all_reduce(&self, x: RawTensor, samples: usize) -> Result<RawTensor> {
        let mut term = self.term_on_host(x, samples)?;
        self.ranks.count(self.precision.bytes(term.dims()));
        if !self.is_dry_run() {
            self.ranks.all_reduce(self.bytes_of(&mut term), self.precision == Precision::F64)?;
        }
        self.bring_to_device(term)
    }

    /// Sends each tensor from the rank beside it to all others, where it gives only the dimensions.
    /// NCCL may be used only outside an attempt. The result has `None` for a rank's own.
    pub fn broadcast(
        &self,
        items: &[(usize, &SavedTensor)],
        may_use_nccl: bool,
    ) -> Result<Vec<Option<Received>>> {
        let own = self.rank().index;
        let is_on_device = may_use_nccl && self.uses_nccl();
        let prepare = |&(owner, tensor): &(usize, &SavedTensor)| match (owner == own, is_on_device)
        {
            (true, false) if self.is_on_gpu() => Ok(tensor.fetch(self)?.0),
            (true, _) => tensor.load(self),
            (false, true) => self.full(tensor.dims(), 0.0),
            (false, false) => Ok(self.zeros_on_host(tensor.dims())?.0),
        };
        let mut tensors = items.iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let owners = || items.iter().map(|&(owner, _)| owner);
        let tag = tag("broadcast", owners().chain(tensors.iter().map(RawTensor::elements)));
        self.ranks.count(tensors.iter().map(|own| self.precision.bytes(own.dims())).sum());
        match self.nccl().filter(|_| is_on_device) {
            _ if self.is_dry_run() => {}
            Some(nccl) => {
                let addresses = nccl.addresses(&Vec::from_iter(&tensors))?;
                let calls = owners().zip(addresses).zip(&tensors).map(|((root, at), tensor)| {
                    CardCall { root: Some(root), source: at, target: at, len: tensor.elements() }
                });
                self.ranks.vote(tag, &[])?;
                self.enqueue(nccl, calls.collect());
                self.ranks.wait_until(|| self.has_finished(nccl));
            }
            None => {
                let transfers =
                    owners().zip(&mut tensors).map(|(owner, tensor)| match owner == own {
                        true => Transfer::Send(None, tensor.host().bytes()),
                        false => Transfer::Receive(owner, self.bytes_of(tensor)),
                    });
                self.ranks.transfer(tag, transfers.collect())?;
            }
        }
        let received =
            |(owner, tensor)| (owner != own).then_some(Received { tensor, is_on_device });
        Ok(owners().zip(tensors).map(received).collect())
    }

    /// The tensor on the device, verified. This needs no other rank, so it can be retried.
    pub fn take_in(&self, Received { tensor, is_on_device }: &Received) -> Result<RawTensor> {
        let tensor =
            if *is_on_device { tensor.clone() } else { self.bring_to_device(tensor.clone())? };
        self.verify(&[&tensor]).map(|()| tensor)
    }

    /// Room for a tensor that another rank will send.
    pub fn zeros_on_host(&self, dims: Dims) -> Result<HostTensor> {
        self.reserve_staging(dims)?;
        Ok(HostTensor(match (self.is_on_gpu(), self.is_dry_run()) {
            (false, _) => self.full(dims, 0.0)?,
            (true, true) => RawTensor::meta(dims),
            (true, false) => RawTensor::from_vec(vec![0f32; dims.iter().product()], dims),
        }))
    }

    /// Fills what [`Self::zeros_on_host`] gave with what `owner` sends to the leader.
    pub fn receive_on_leader(
        &self,
        owner: usize,
        HostTensor(tensor): &mut HostTensor,
    ) -> Result<()> {
        self.ranks.receive_from(owner, self.bytes_of(tensor))
    }

    /// This rank's term of a sum, in host memory that nothing else holds.
    pub(super) fn term_on_host(&self, mut x: RawTensor, samples: usize) -> Result<RawTensor> {
        let dims = x.dims();
        if self.rank().share(samples).is_empty() {
            drop(x);
            Ok(self.zeros_on_host(dims)?.0)
        } else if self.is_on_gpu() {
            Ok(self.fetch_one(&x)?.0)
        } else if x.claim() {
            Ok(x)
        } else {
            self.cat(Axis::Samples, &[(&x, 0..dims[0])])
        }
    }

    pub(super) fn bring_to_device(&self, tensor: RawTensor) -> Result<RawTensor> {
        if !self.is_on_gpu() {
            return Ok(tensor);
        }
        self.reserve_staging(tensor.dims())?;
        self.produce(tensor.dims(), 0, |backend| backend.upload(tensor))
    }

    pub(super) fn bytes_of<'t>(&self, tensor: &'t mut RawTensor) -> &'t mut [u8] {
        with_element!(self.precision, T => bytemuck::cast_slice_mut(tensor.slice_mut::<T>()))
    }

    pub(super) fn nccl(&self) -> Option<&dyn CardCollectives> {
        self.backend.nccl().filter(|_| self.ranks.is_connected())
    }

    /// A dry run takes any GPU to have NCCL, which needs a little more of its memory.
    pub(super) fn uses_nccl(&self) -> bool {
        self.nccl().is_some() || (self.is_dry_run() && self.is_on_gpu())
    }

    pub(super) fn has_finished(&self, nccl: &dyn CardCollectives) -> bool {
        nccl.has_finished().unwrap_or_else(|cause| self.ranks.give_up(&cause))
    }

    /// The other ranks have voted for these calls and wait for them, so a failure ends the job.
    pub(super) fn enqueue(&self, nccl: &dyn CardCollectives, calls: Vec<CardCall>) {
        nccl.enqueue(calls).unwrap_or_else(|cause| self.ranks.give_up(&cause))
    }
}
