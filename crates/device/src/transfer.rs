//! Copies to and from the device.

use std::io;
use std::sync::OnceLock;

use gantrain_host::HostMemory;
use gantrain_kernels::filled_in_runs;

use super::tensor::with_element;
use super::{Device, Dims, HostTensor, RawTensor, Result, meter};

impl Device {
    /// The inverse of [`HostTensor::bytes`]. The tensor is verified.
    pub fn read_from(
        &self,
        dims: Dims,
        source: &mut (impl io::Read + ?Sized),
    ) -> Result<io::Result<RawTensor>> {
        let mut read = Ok(());
        let tensor = self.upload_verified(dims, &mut || {
            with_element!(self.precision, T => {
                let mut values = vec![T::default(); dims.iter().product()];
                read = source.read_exact(bytemuck::cast_slice_mut(&mut values));
                RawTensor::from_vec(values, dims)
            })
        })?;
        Ok(read.map(|()| tensor))
    }

    /// Like [`Self::read_from`], on all threads. `read` fills each run of `run_bytes`, given its number.
    pub(super) fn read_runs(
        &self,
        dims: Dims,
        run_bytes: usize,
        read: &(dyn Fn(usize, &mut [u8]) -> io::Result<()> + Sync),
    ) -> Result<io::Result<RawTensor>> {
        let failure = OnceLock::new();
        let tensor = self.upload_verified(dims, &mut || {
            with_element!(self.precision, T => {
                let lens = [dims.iter().product(), run_bytes / size_of::<T>()];
                let values = filled_in_runs(lens, T::default(), &|index, run| {
                    if let Err(error) = read(index, bytemuck::cast_slice_mut(run)) {
                        failure.get_or_init(|| error);
                    }
                });
                RawTensor::from_vec(values, dims)
            })
        })?;
        Ok(failure.into_inner().map_or(Ok(tensor), Err))
    }

    /// `make` runs only once there is room for its result.
    fn upload_verified(
        &self,
        dims: Dims,
        make: &mut dyn FnMut() -> RawTensor,
    ) -> Result<RawTensor> {
        self.reserve_staging(dims)?;
        let tensor = self.produce(dims, 0, |backend| backend.upload(make()))?;
        self.verify(&[&tensor])?;
        Ok(tensor)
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
