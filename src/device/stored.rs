//! Arrays that may be parked off the device: a card's in host memory, and the CPU's on disk.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use super::array::Contents;
use super::scratch::Block;
use super::{Array, Device, Dims, Fetched, Halt, Result};

/// Fewer elements than this are not worth the trip.
const SMALLEST_PARKED: usize = 256;

/// An array, wherever it is. Moving it changes no value, and so needs no `&mut`.
#[derive(Clone)]
pub struct Stored {
    dims: Dims,
    place: RefCell<Place>,
}

#[derive(Clone)]
enum Place {
    OnDevice(Array),
    /// With the original, for as long as something else keeps that.
    Parked(Rc<Parked>, Weak<Contents>),
}

pub(super) enum Parked {
    OnHost(Array),
    OnDisk(Block),
    /// Still on the device, in half the space.
    Packed(Array),
    Pretended,
}

impl From<Array> for Stored {
    fn from(array: Array) -> Self {
        Self { dims: array.dims(), place: RefCell::new(Place::OnDevice(array)) }
    }
}

impl Stored {
    pub fn dims(&self) -> Dims {
        self.dims
    }

    pub fn reshape(self, dims: Dims) -> Self {
        match self.place.into_inner() {
            Place::OnDevice(array) => array.reshape(dims).into(),
            parked => Self { dims, place: parked.into() },
        }
    }

    pub fn is_worth_parking(&self) -> bool {
        self.dims.iter().product::<usize>() >= SMALLEST_PARKED
    }

    /// The array, unless it is parked.
    pub fn on_device(&self) -> Option<Array> {
        match &*self.place.borrow() {
            Place::OnDevice(array) => Some(array.clone()),
            Place::Parked(..) => None,
        }
    }

    /// The array, if it is on the device and nothing else holds it.
    pub(super) fn claimed(&mut self) -> Option<&mut Array> {
        match self.place.get_mut() {
            Place::OnDevice(array) => array.claim().then_some(array),
            Place::Parked(..) => None,
        }
    }

    /// The array on the device. A parked one stays parked, and this is a copy.
    pub fn load(&self, device: &Device) -> Result<Array> {
        let (parked, original) = match &mut *self.place.borrow_mut() {
            Place::OnDevice(array) => return Ok(array.clone()),
            Place::Parked(parked, original) => (parked.clone(), original.upgrade()),
        };
        if let Some(contents) = original {
            return Ok(Array::sharing(contents, self.dims));
        }
        let array = device.unpark(&parked, self.dims)?;
        let is_packed = matches!(*parked, Parked::Packed(_));
        array.contents.is_rounded.set(is_packed);
        if is_packed { &array.contents.packed } else { &array.contents.parked }
            .get_or_init(|| parked);
        Ok(array)
    }

    /// Like [`Device::fetch_one`], without going through a card.
    pub fn fetch(&self, device: &Device) -> Result<Fetched> {
        if let Place::Parked(parked, _) = &*self.place.borrow()
            && let Parked::OnHost(array) = &**parked
        {
            return Ok(Fetched(array.clone()));
        }
        device.fetch_one(&self.load(device)?)
    }

    pub fn park(&self, device: &Device) -> Result<()> {
        let Some(array) = self.on_device().filter(|_| self.is_worth_parking()) else {
            return Ok(());
        };
        let parked = match array.contents.parked.get() {
            Some(parked) => parked.clone(),
            None => Rc::new(device.park(&array)?),
        };
        // A dry run leaves no trace on a real array.
        if array.is_pretended() == device.is_dry_run() {
            array.contents.parked.get_or_init(|| parked.clone());
        }
        self.place.replace(Place::Parked(parked, Rc::downgrade(&array.contents)));
        Ok(())
    }

    /// Halves the memory of an array that has been [rounded](Device::round), which loses nothing.
    pub fn pack(&self, device: &Device) -> Result<()> {
        let Some(array) = self.on_device().filter(|array| array.contents.is_rounded.get()) else {
            return Ok(());
        };
        let packed = match array.contents.packed.get() {
            Some(packed) => packed.clone(),
            None => {
                let dims = [1, 1, 1, array.elements().div_ceil(2)];
                Rc::new(Parked::Packed(
                    device.produce(dims, 0, |backend| backend.pack(&array, dims))?,
                ))
            }
        };
        if array.is_pretended() == device.is_dry_run() {
            array.contents.packed.get_or_init(|| packed.clone());
        }
        self.place.replace(Place::Parked(packed, Rc::downgrade(&array.contents)));
        Ok(())
    }

    pub fn bring_back(&self, device: &Device) -> Result<()> {
        if self.on_device().is_none() {
            let array = self.load(device)?;
            device.verify(&[&array])?;
            self.place.replace(Place::OnDevice(array));
        }
        Ok(())
    }
}

impl Device {
    /// Everything that has been written off the device so far.
    pub fn parked_bytes(&self) -> u64 {
        self.parked_bytes.get()
    }

    fn park(&self, array: &Array) -> Result<Parked> {
        let fetched = self.fetch_one(array)?;
        self.parked_bytes.set(self.parked_bytes() + self.precision.bytes(array.dims()) as u64);
        match &self.scratch {
            _ if self.is_dry_run() => Ok(Parked::Pretended),
            _ if self.is_on_card() => Ok(Parked::OnHost(fetched.0)),
            Some(scratch) => scratch.write(fetched.bytes()).map(Parked::OnDisk),
            None => Err(Halt::Scratch("the plan offloads, but there is nowhere to offload to. List \"offload\" in `fit.remedies`, and set `fit.scratch_dir` to a folder on a local disk".to_owned())),
        }
    }

    fn unpark(&self, parked: &Parked, dims: Dims) -> Result<Array> {
        match parked {
            _ if self.is_dry_run() => self.full(dims, 0.0),
            Parked::Packed(packed) => self.produce(dims, 0, |backend| backend.unpack(packed, dims)),
            Parked::OnHost(array) => {
                self.reserve_staging(dims)?;
                self.produce(dims, 0, |backend| backend.upload(array.clone().reshape(dims)))
            }
            Parked::OnDisk(block) => {
                let read = match block.reader() {
                    Ok(mut reader) => self.read_from(dims, &mut reader)?,
                    Err(error) => Err(error),
                };
                read.map_err(|error| block.failure(&error))
            }
            Parked::Pretended => unreachable!("a dry run's arrays do not outlive it"),
        }
    }
}

#[cfg(test)]
impl Stored {
    pub fn to_vec(&self, device: &Device) -> Vec<f64> {
        device.to_vec(&self.load(device).unwrap())
    }
}
