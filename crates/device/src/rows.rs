//! Reading and writing some rows of an offloaded tensor, so that it never has to be on the device.
//!
//! It keeps the usual layout. So it can be reshaped for free, and read in tiles of any height.

use std::io;
use std::ops::Range;

use gantrain_host::HostMemory;

use super::stored::{Offloaded, write_runs};
use super::tensor::with_element;
use super::{Axis, Device, Dims, HostTensor, RawTensor, Result, SavedTensor, meter};

static ZEROS: [u8; 16 << 10] = [0; _];
/// The most elements of an offloaded tensor that saving and restoring hold at once.
const PIECE: usize = 1 << 20;

/// An offloaded tensor that starts as zeros, and to which tiles are added.
pub struct TileSum {
    pub(super) dims: Dims,
    pub(super) offloaded: Offloaded,
    /// The rows from this one on hold nothing yet.
    pub(super) written: usize,
}

/// Where some rows of each feature map are in a tensor's bytes.
#[derive(Clone, Copy)]
struct Runs {
    start: usize,
    len: usize,
    stride: usize,
    count: usize,
}

impl Runs {
    fn of(device: &Device, [samples, channels, height, width]: Dims, rows: &Range<usize>) -> Self {
        let row = device.precision.bytes([1, 1, 1, width]);
        let count = samples * channels;
        Self { start: rows.start * row, len: rows.len() * row, stride: height * row, count }
    }

    fn get(self, map: usize) -> Range<usize> {
        let start = self.start + map * self.stride;
        start..start + self.len
    }
}

impl TileSum {
    pub fn new(device: &Device, dims: Dims) -> Result<Self> {
        let bytes = device.precision.bytes(dims);
        let offloaded = if device.is_dry_run() {
            device.offload_meta(dims)
        } else if device.has_own_memory() {
            device.reserve_on_host(meter::footprint(bytes))?;
            Offloaded::OnHost(with_element!(device.precision, T => {
                RawTensor::from_vec(vec![T::default(); dims.iter().product()], dims)
            }))
        } else {
            Offloaded::OnDisk(device.scratch()?.allocate(bytes as u64))
        };
        device.count_offloaded(dims);
        Ok(Self { dims, offloaded, written: 0 })
    }

    /// Adds `tile` to the rows from `first` on.
    pub fn add(&mut self, device: &Device, first: usize, tile: &RawTensor) -> Result<()> {
        let height = tile.dims()[2];
        self.zero_until(device, first)?;
        let overlap = height.min(self.written - first);
        if overlap > 0 {
            let old = device.read_rows(&self.offloaded, self.dims, first..first + overlap)?;
            let sum = device.add(old, &device.narrow_rows(tile, 0..overlap)?, 1.0)?;
            self.write(device, first, &sum, 0..overlap)?;
        }
        if overlap < height {
            self.write(device, first + overlap, tile, overlap..height)?;
            self.written = first + height;
        }
        Ok(())
    }

    pub fn finish(mut self, device: &Device) -> Result<SavedTensor> {
        self.zero_until(device, self.dims[2])?;
        Ok(SavedTensor::from_offloaded(self.dims, self.offloaded))
    }

    fn write(
        &mut self,
        device: &Device,
        first: usize,
        tile: &RawTensor,
        rows: Range<usize>,
    ) -> Result<()> {
        let from = Runs::of(device, tile.dims(), &rows);
        let to = Runs::of(device, self.dims, &(first..first + rows.len()));
        let tile = device.fetch_one(tile)?;
        if device.is_dry_run() {
            return Ok(());
        }
        let bytes = tile.bytes();
        let runs = (0..to.count).map(|map| (to.get(map).start, &bytes[from.get(map)]));
        match &mut self.offloaded {
            Offloaded::OnHost(whole) => {
                let whole = device.bytes_of(whole);
                runs.for_each(|(start, run)| whole[start..][..run.len()].copy_from_slice(run));
                Ok(())
            }
            Offloaded::OnDisk(block) => write_runs(block, runs),
            Offloaded::Packed(..) | Offloaded::Meta(_) => unreachable!("it has no rows"),
        }
    }

    /// A block of the scratch file still holds what was there before.
    fn zero_until(&mut self, device: &Device, end: usize) -> Result<()> {
        if let (Offloaded::OnDisk(block), true) = (&self.offloaded, self.written < end) {
            let runs = Runs::of(device, self.dims, &(self.written..end));
            let zeros = (0..runs.count).flat_map(|map| {
                let run = runs.get(map);
                let starts = run.clone().step_by(ZEROS.len());
                starts.map(move |start| (start, &ZEROS[..ZEROS.len().min(run.end - start)]))
            });
            write_runs(block, zeros)?;
        }
        self.written = self.written.max(end);
        Ok(())
    }
}

fn pieces(elements: usize) -> impl Iterator<Item = Range<usize>> {
    (0..elements).step_by(PIECE).map(move |start| start..elements.min(start + PIECE))
}

impl SavedTensor {
    /// Like [`Self::fetch`], but a large offloaded tensor comes in pieces.
    pub fn fetch_in_pieces(&self, device: &Device) -> impl Iterator<Item = Result<HostTensor>> {
        let elements = self.dims().iter().product();
        let is_whole = elements <= PIECE || self.on_device().is_some() || device.has_own_memory();
        let column = self.clone().reshape([1, 1, elements, 1]);
        pieces(elements).take(if is_whole { 1 } else { usize::MAX }).map(move |rows| match is_whole
        {
            true => self.fetch(device),
            false => device.fetch_one(&column.rows(device, rows)?),
        })
    }
}

impl Device {
    /// Like [`Self::read_from`], but the tensor is offloaded piece by piece.
    pub fn read_offloaded(
        &self,
        dims: Dims,
        source: &mut dyn io::Read,
    ) -> Result<io::Result<SavedTensor>> {
        let elements = dims.iter().product();
        let mut sum = TileSum::new(self, [1, 1, elements, 1])?;
        for rows in pieces(elements) {
            match self.read_from([1, 1, rows.len(), 1], source)? {
                Ok(piece) => sum.add(self, rows.start, &piece)?,
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(sum.finish(self)?.reshape(dims)))
    }

    /// These rows of each feature map.
    pub(super) fn narrow_rows(&self, x: &RawTensor, rows: Range<usize>) -> Result<RawTensor> {
        if rows.len() == x.dims()[2] { Ok(x.clone()) } else { self.cat(Axis::Rows, &[(x, rows)]) }
    }

    pub(super) fn read_rows(
        &self,
        offloaded: &Offloaded,
        whole: Dims,
        rows: Range<usize>,
    ) -> Result<RawTensor> {
        let dims = [whole[0], whole[1], rows.len(), whole[3]];
        let runs = Runs::of(self, whole, &rows);
        match offloaded {
            _ if self.is_dry_run() => self.full(dims, 0.0),
            Offloaded::OnHost(tensor) => {
                let source = tensor.host().bytes();
                let copy = |map, run: &mut [u8]| {
                    run.copy_from_slice(&source[runs.get(map)]);
                    Ok(())
                };
                Ok(self.read_runs(dims, runs.len, &copy)?.expect("a copy cannot fail"))
            }
            Offloaded::OnDisk(block) => {
                let view = block.view();
                let read = |map, run: &mut [u8]| view.read_at(runs.get(map).start, run);
                self.read_runs(dims, runs.len, &read)?.map_err(|error| block.failure(&error))
            }
            Offloaded::Packed(..) | Offloaded::Meta(_) => unreachable!("it has no rows"),
        }
    }
}
