//! Tensors that may be offloaded: a GPU's to host memory, and the CPU's to disk.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::OnceLock;

use gantrain_host::scratch::{Block, FILES, Scratch};
use gantrain_kernels::each_task;

use super::tensor::{ByteCounter, Charge, Contents};
use super::{Device, DeviceError, Dims, Half, HostTensor, RawTensor, Result, TileSum};

/// Tensors with fewer elements than this are not worth offloading.
const SMALLEST_OFFLOADED: usize = 256;
/// How much of the scratch file a thread reads at once. It fits a core's cache.
const READ_BYTES: usize = 256 << 10;

/// A tensor that is on the device or offloaded. Moving it changes no value, and so needs no `&mut`.
#[derive(Clone)]
pub struct SavedTensor {
    dims: Dims,
    place: RefCell<Place>,
}

#[derive(Clone)]
enum Place {
    OnDevice(RawTensor),
    /// The offloaded copy, and the original for as long as something else keeps that alive.
    Offloaded(Rc<Offloaded>, Weak<Contents>),
    /// The state is sharded, and only this other rank holds the tensor.
    Elsewhere(usize),
}

pub(super) enum Offloaded {
    OnHost(RawTensor),
    OnDisk(Block),
    /// Still on the device, in half the space.
    Packed(RawTensor, Half),
    Meta(#[expect(dead_code, reason = "it counts until it is dropped")] Charge),
}

#[derive(Default)]
pub(super) struct OffloadCount {
    written: Cell<u64>,
    /// On a dry run, the bytes that are offloaded now, and the most that were.
    held: ByteCounter,
    peak: Cell<u64>,
}

impl From<RawTensor> for SavedTensor {
    fn from(tensor: RawTensor) -> Self {
        Self { dims: tensor.dims(), place: RefCell::new(Place::OnDevice(tensor)) }
    }
}

impl SavedTensor {
    pub(super) fn from_offloaded(dims: Dims, offloaded: Offloaded) -> Self {
        Self { dims, place: Place::Offloaded(offloaded.into(), Weak::new()).into() }
    }

    pub fn dims(&self) -> Dims {
        self.dims
    }

    pub fn reshape(self, dims: Dims) -> Self {
        match self.place.into_inner() {
            Place::OnDevice(tensor) => tensor.reshape(dims).into(),
            offloaded => Self { dims, place: offloaded.into() },
        }
    }

    pub fn is_worth_offloading(&self) -> bool {
        self.dims.iter().product::<usize>() >= SMALLEST_OFFLOADED
    }

    /// The tensor, unless it is offloaded.
    pub fn on_device(&self) -> Option<RawTensor> {
        match &*self.place.borrow() {
            Place::OnDevice(tensor) => Some(tensor.clone()),
            Place::Offloaded(..) | Place::Elsewhere(_) => None,
        }
    }

    /// The other rank that holds the tensor, if this one does not.
    pub fn owner(&self) -> Option<usize> {
        if let Place::Elsewhere(owner) = *self.place.borrow() { Some(owner) } else { None }
    }

    pub fn leave_to(&self, owner: usize) {
        self.place.replace(Place::Elsewhere(owner));
    }

    /// Takes the value that the tensor has on its owner.
    pub fn replace(&self, tensor: RawTensor) {
        self.place.replace(Place::OnDevice(tensor.reshape(self.dims)));
    }

    /// The tensor, if it is on the device and nothing else holds it.
    pub(super) fn claimed(&mut self) -> Option<&mut RawTensor> {
        match self.place.get_mut() {
            Place::OnDevice(tensor) => tensor.claim().then_some(tensor),
            Place::Offloaded(..) | Place::Elsewhere(_) => None,
        }
    }

    /// The tensor on the device. An offloaded one stays offloaded, and this is a copy.
    pub fn load(&self, device: &Device) -> Result<RawTensor> {
        let (offloaded, original) = match &mut *self.place.borrow_mut() {
            Place::OnDevice(tensor) => return Ok(tensor.clone()),
            Place::Offloaded(offloaded, original) => (offloaded.clone(), original.upgrade()),
            Place::Elsewhere(owner) => unreachable!("only rank {owner} holds this tensor"),
        };
        if let Some(contents) = original {
            return Ok(RawTensor::sharing(contents, self.dims));
        }
        let tensor = device.read_back(&offloaded, self.dims)?;
        let copy = match *offloaded {
            Offloaded::Packed(_, half) => {
                tensor.contents.rounded_to.set(Some(half));
                &tensor.contents.packed
            }
            _ => &tensor.contents.offloaded,
        };
        copy.get_or_init(|| offloaded);
        Ok(tensor)
    }

    /// [`Self::load`] for a part of the state, which a dry run leaves where it is. That counts the
    /// copy if the plan offloads the tensor, and only then.
    pub fn load_as_planned(&self, device: &Device, is_offloaded: bool) -> Result<RawTensor> {
        match device.is_dry_run() && self.is_worth_offloading() {
            true if is_offloaded => device.full(self.dims, 0.0),
            true if self.on_device().is_none() => Ok(RawTensor::meta(self.dims)),
            _ => self.load(device),
        }
    }

    /// These rows of each feature map. Of an offloaded tensor, no others are read.
    pub fn rows(&self, device: &Device, rows: Range<usize>) -> Result<RawTensor> {
        if let Place::Offloaded(offloaded, original) = &*self.place.borrow()
            && original.strong_count() == 0
            && !matches!(**offloaded, Offloaded::Packed(..))
        {
            return device.read_rows(offloaded, self.dims, rows);
        }
        device.narrow_rows(&self.load(device)?, rows)
    }

    /// Lets tiles be added to an offloaded tensor that nothing else holds. Any other is given back.
    pub fn into_sum(self) -> std::result::Result<TileSum, Self> {
        let dims = self.dims;
        let place = match self.place.into_inner() {
            Place::Offloaded(offloaded, original) => match Rc::try_unwrap(offloaded) {
                Ok(mut offloaded) => match offloaded.claim() {
                    true => return Ok(TileSum { dims, offloaded, written: dims[2] }),
                    false => Place::Offloaded(offloaded.into(), original),
                },
                Err(shared) => Place::Offloaded(shared, original),
            },
            place => place,
        };
        Err(Self { dims, place: place.into() })
    }

    /// Like [`Device::fetch_one`], without going through a GPU.
    pub fn fetch(&self, device: &Device) -> Result<HostTensor> {
        if let Place::Offloaded(offloaded, _) = &*self.place.borrow()
            && let Offloaded::OnHost(tensor) = &**offloaded
        {
            return Ok(HostTensor(tensor.clone()));
        }
        device.fetch_one(&self.load(device)?)
    }

    /// The value of a tensor of one element. A GPU is waited for only the first time.
    pub fn item(&self, device: &Device) -> Result<f64> {
        let tensor = self.on_device().filter(|_| !device.is_dry_run());
        let known = tensor.as_ref().map(|tensor| &tensor.contents.item);
        let value = match known.and_then(Cell::get) {
            Some(value) => value,
            None => self.fetch(device)?.sum(),
        };
        known.inspect(|known| known.set(Some(value)));
        Ok(value)
    }

    pub fn offload(&self, device: &Device) -> Result<()> {
        let Some(tensor) = self.on_device().filter(|_| self.is_worth_offloading()) else {
            return Ok(());
        };
        let offloaded = match tensor.contents.offloaded.get() {
            Some(offloaded) => offloaded.clone(),
            None => Rc::new(device.offload(&tensor)?),
        };
        // A dry run leaves no trace on a real tensor.
        if tensor.is_meta() == device.is_dry_run() {
            tensor.contents.offloaded.get_or_init(|| offloaded.clone());
        }
        self.place.replace(Place::Offloaded(offloaded, Rc::downgrade(&tensor.contents)));
        Ok(())
    }

    /// Offloads a tensor that has just been made, if the device now holds more than `room`.
    pub fn offload_beyond(&self, device: &Device, room: u64) -> Result<()> {
        if device.occupied() > room { self.offload(device) } else { Ok(()) }
    }

    /// Halves the memory of a tensor that has been [rounded](Device::round), which loses nothing.
    pub fn pack(&self, device: &Device) -> Result<()> {
        let Some(tensor) = self.on_device() else { return Ok(()) };
        let Some(half) = tensor.contents.rounded_to.get() else { return Ok(()) };
        let packed = match tensor.contents.packed.get() {
            Some(packed) => packed.clone(),
            None => {
                let dims = [1, 1, 1, tensor.elements().div_ceil(2)];
                Rc::new(Offloaded::Packed(
                    device.produce(dims, 0, |backend| backend.pack(&tensor, dims, half))?,
                    half,
                ))
            }
        };
        if tensor.is_meta() == device.is_dry_run() {
            tensor.contents.packed.get_or_init(|| packed.clone());
        }
        self.place.replace(Place::Offloaded(packed, Rc::downgrade(&tensor.contents)));
        Ok(())
    }

    pub fn reload(&self, device: &Device) -> Result<()> {
        if self.on_device().is_none() {
            let tensor = self.load(device)?;
            device.verify(&[&tensor])?;
            self.place.replace(Place::OnDevice(tensor));
        }
        Ok(())
    }
}

/// Writes each run of bytes at its place in the block, on several threads.
pub(super) fn write_runs<'b>(
    block: &Block,
    runs: impl Iterator<Item = (usize, &'b [u8])> + Clone + Sync,
) -> Result<()> {
    let (view, failure) = (block.view(), OnceLock::new());
    let total: usize = runs.clone().map(|(_, bytes)| bytes.len()).sum();
    each_task(FILES, total / size_of::<f32>() / FILES, |file| {
        let written =
            runs.clone().try_for_each(|(start, bytes)| view.write_part(file, start, bytes));
        if let Err(error) = written {
            failure.get_or_init(|| error);
        }
    });
    failure.get().map_or(Ok(()), |error| Err(block.failure(error)))
}

impl Offloaded {
    /// Whether its rows may be overwritten.
    fn claim(&mut self) -> bool {
        match self {
            Self::OnHost(tensor) => tensor.claim(),
            Self::OnDisk(_) | Self::Meta(_) => true,
            Self::Packed(..) => false,
        }
    }
}

impl Device {
    /// The total bytes offloaded so far.
    pub fn offloaded_bytes(&self) -> u64 {
        self.offloaded.written.get()
    }

    /// The most bytes that this dry run has had offloaded at once.
    pub fn offloaded_peak(&self) -> u64 {
        self.offloaded.peak.get()
    }

    /// The most that can be offloaded, if that goes to a disk whose size is known.
    pub fn scratch_capacity(&self) -> Option<u64> {
        self.scratch.as_ref().filter(|_| !self.has_own_memory())?.capacity()
    }

    pub(super) fn count_offloaded(&self, dims: Dims) {
        self.offloaded
            .written
            .update(|bytes| bytes.saturating_add(self.precision.bytes(dims) as u64));
    }

    pub(super) fn offload_meta(&self, dims: Dims) -> Offloaded {
        let OffloadCount { held, peak, .. } = &*self.offloaded;
        let charge = held.hold(self.precision.bytes(dims) as u64);
        peak.update(|peak| peak.max(held.total()));
        Offloaded::Meta(charge)
    }

    pub(super) fn scratch(&self) -> Result<&Rc<Scratch>> {
        self.scratch.as_ref().ok_or_else(|| DeviceError::Scratch("the plan offloads, but there is nowhere to offload to. List \"offload\" in `fit.remedies`, and set `fit.scratch_dir` to a folder on a local disk".to_owned()))
    }

    fn offload(&self, tensor: &RawTensor) -> Result<Offloaded> {
        let fetched = self.fetch_one(tensor)?;
        self.count_offloaded(tensor.dims());
        if self.is_dry_run() {
            Ok(self.offload_meta(tensor.dims()))
        } else if self.has_own_memory() {
            Ok(Offloaded::OnHost(fetched.0))
        } else {
            let bytes = fetched.bytes();
            let block = self.scratch()?.allocate(bytes.len() as u64);
            write_runs(&block, [(0, bytes)].into_iter()).map(|()| Offloaded::OnDisk(block))
        }
    }

    fn read_back(&self, offloaded: &Offloaded, dims: Dims) -> Result<RawTensor> {
        match offloaded {
            _ if self.is_dry_run() => self.full(dims, 0.0),
            Offloaded::Packed(packed, half) => {
                self.produce(dims, 0, |backend| backend.unpack(packed, dims, *half))
            }
            Offloaded::OnHost(tensor) => {
                self.reserve_staging(dims)?;
                self.produce(dims, 0, |backend| backend.upload(tensor.clone().reshape(dims)))
            }
            Offloaded::OnDisk(block) => {
                let view = block.view();
                let read = |index, run: &mut [u8]| view.read_at(index * READ_BYTES, run);
                self.read_runs(dims, READ_BYTES, &read)?.map_err(|error| block.failure(&error))
            }
            Offloaded::Meta(_) => unreachable!("a dry run's tensors do not outlive it"),
        }
    }
}

#[cfg(any(test, feature = "testing"))]
impl SavedTensor {
    pub fn to_vec(&self, device: &Device) -> Vec<f64> {
        device.to_vec(&self.load(device).unwrap())
    }
}
