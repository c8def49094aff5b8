//! Copies to and from the device.

use std::io;

use gantrain_host::HostMemory;

use super::tensor::with_element;
use super::{Device, Dims, HostTensor, RawTensor, Result, meter};

impl Device {
    /// The inverse of [`HostTensor::bytes`]. The tensor is verified.
    pub fn read_from(
        &self,
        dims: Dims,
        source: &mut impl io::Read,
    ) -> Result<io::Result<RawTensor>> {
        self.read_with(dims, &mut |bytes| source.read_exact(bytes))
    }

    pub(super) fn read_with(
        &self,
        dims: Dims,
        fill: &mut dyn FnMut(&mut [u8]) -> io::Result<()>,
    ) -> Result<io::Result<RawTensor>> {
        let mut read = Ok(());
        self.reserve_staging(dims)?;
        let tensor = self.produce(dims, 0, |backend| {
            backend.upload(with_element!(self.precision, T => {
                let mut values = vec![T::default(); dims.iter().product()];
                read = fill(bytemuck::cast_slice_mut(&mut values));
                RawTensor::from_vec(values, dims)
            }))
        })?;
        self.verify(&[&tensor])?;
        Ok(read.map(|()| tensor))
    }

    /// A GPU fails silently, so nothing may be kept until this or [`Self::fetch`] has checked it.
    pub fn verify(&self, tensors: &[&RawTensor]) -> Result<()> {
        if self.is_dry_run() { Ok(()) } else { self.backend.verify(tensors) }
    }

    /// Verifies the tensors and brings them to the host, in one wait.
    pub fn fetch(&self, tensors: &[&RawTensor]) -> Result<Vec<HostTensor>> {
        tensors.iter().try_for_each(|tensor| self.reserve_staging(tensor.dims()))?;
        match self.is_dry_run() {
            true => Ok(tensors
                .iter()
                .map(|tensor| HostTensor(RawTensor::meta(tensor.dims())))
                .collect()),
            false => Ok(self.backend.download(tensors)?.into_iter().map(HostTensor).collect()),
        }
    }

    pub fn fetch_one(&self, tensor: &RawTensor) -> Result<HostTensor> {
        Ok(self.fetch(&[tensor])?.remove(0))
    }

    /// On its way to or from a GPU, a tensor is on the host twice: in our memory and the driver's.
    pub(super) fn reserve_staging(&self, dims: Dims) -> Result<()> {
        match self.is_on_gpu() && !self.is_dry_run() {
            true => {
                self.reserve_on_host(meter::footprint(self.precision.bytes(dims)).saturating_mul(2))
            }
            false => Ok(()),
        }
    }
}

#[cfg(any(test, feature = "testing"))]
impl Device {
    pub fn to_vec(&self, tensor: &RawTensor) -> Vec<f64> {
        let mut values = Vec::new();
        self.fetch_one(tensor).unwrap().for_each(|value| values.push(value));
        values
    }
}
