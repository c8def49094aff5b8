//! The bytes of pictures. Large ones are kept on the scratch disk, and read a few rows at a time.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{DeviceError, HostMemory, meter, os, pixel_value};

/// Pictures of this many bytes go to disk under any budget, so that a larger budget never leaves
/// less for training.
pub const LARGE_PICTURE: usize = 8 << 20;
const WRITTEN_AT_ONCE: usize = 64 << 10;

/// An anonymous file for some pictures. It is gone when they are.
pub struct PixelFile {
    file: File,
    end: AtomicU64,
}

/// Bytes that are appended, and then read.
pub struct PixelBuffer {
    /// All of them, or those that have yet to be written.
    bytes: Vec<u8>,
    on_disk: Option<OnDisk>,
}

struct OnDisk {
    file: Arc<PixelFile>,
    start: u64,
    len: usize,
    failure: Option<DeviceError>,
}

fn failure(error: io::Error) -> DeviceError {
    DeviceError::Scratch(format!(
        "cannot keep a large picture on the scratch disk: {error}. Make room there, or set `fit.scratch_dir` to another disk"
    ))
}

impl PixelFile {
    /// A file for pictures of `bytes` each, if they are large and there is a scratch disk.
    pub fn for_pictures_of(bytes: usize, host: &dyn HostMemory) -> Option<Arc<Self>> {
        let file = (bytes >= LARGE_PICTURE).then(|| host.temporary_file())??;
        Some(Arc::new(Self { file, end: AtomicU64::new(0) }))
    }

    /// Any thread may call this. It allocates nothing.
    pub fn store(self: &Arc<Self>, bytes: &[u8]) -> Result<PixelBuffer, DeviceError> {
        let start = self.end.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        os::write_at(&self.file, start, bytes).map_err(failure)?;
        let on_disk = OnDisk { file: self.clone(), start, len: bytes.len(), failure: None };
        Ok(PixelBuffer { bytes: Vec::new(), on_disk: Some(on_disk) })
    }
}

impl From<Vec<u8>> for PixelBuffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, on_disk: None }
    }
}

impl PixelBuffer {
    pub fn with_capacity(len: usize, host: &dyn HostMemory) -> Result<Self, DeviceError> {
        let file = PixelFile::for_pictures_of(len, host);
        let on_disk = file.map(|file| OnDisk { file, start: 0, len: 0, failure: None });
        let held = if on_disk.is_some() { WRITTEN_AT_ONCE } else { len };
        host.reserve_on_host(meter::footprint(held))?;
        Ok(Self { bytes: Vec::with_capacity(held), on_disk })
    }

    /// Moves the bytes to disk if they are many.
    pub fn adopt(bytes: Vec<u8>, host: &dyn HostMemory) -> Result<Self, DeviceError> {
        match PixelFile::for_pictures_of(bytes.len(), host) {
            Some(file) => file.store(&bytes),
            None => Ok(bytes.into()),
        }
    }

    #[expect(clippy::len_without_is_empty, reason = "nothing asks")]
    pub fn len(&self) -> usize {
        self.bytes.len() + self.on_disk.as_ref().map_or(0, |own| own.len)
    }

    /// If writing fails, [`Self::flush`] and [`Self::read`] say so.
    #[inline]
    pub fn push(&mut self, byte: u8) {
        self.bytes.push(byte);
        if self.bytes.len() == WRITTEN_AT_ONCE {
            self.write_out();
        }
    }

    pub fn extend(&mut self, bytes: impl IntoIterator<Item = u8>) {
        bytes.into_iter().for_each(|byte| self.push(byte))
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        if let Some(own) = &mut self.on_disk {
            (own.len, own.failure) = (0, None);
        }
    }

    /// Call it between appending and reading.
    pub fn flush(&mut self) -> Result<(), DeviceError> {
        self.write_out();
        self.on_disk.as_ref().and_then(|own| own.failure.clone()).map_or(Ok(()), Err)
    }

    /// These values, which are floats or shades. A copy of them is reserved first, if one is needed.
    pub fn values(
        &self,
        range: Range<usize>,
        is_float: bool,
        host: &dyn HostMemory,
    ) -> Result<PixelValues<'_>, DeviceError> {
        let size = if is_float { size_of::<f32>() } else { 1 };
        if self.on_disk.is_some() {
            host.reserve_on_host(meter::footprint(size * range.len()))?;
        }
        Ok(PixelValues { bytes: self.read(size * range.start..size * range.end)?, is_float })
    }

    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>, DeviceError> {
        let Some(own) = &self.on_disk else { return Ok(self.bytes[range].into()) };
        assert!(range.end <= own.len, "only what has been flushed can be read");
        own.failure.clone().map_or(Ok(()), Err)?;
        let mut bytes = vec![0; range.len()];
        os::read_at(&own.file.file, own.start + range.start as u64, &mut bytes).map_err(failure)?;
        Ok(bytes.into())
    }

    /// Cuts so many bytes into pieces that are too small to need reserving.
    pub fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
        (0..len).step_by(WRITTEN_AT_ONCE).map(move |start| start..len.min(start + WRITTEN_AT_ONCE))
    }

    fn write_out(&mut self) {
        let Some(own) = &mut self.on_disk else { return };
        if own.failure.is_none() {
            let offset = own.start + own.len as u64;
            own.failure = os::write_at(&own.file.file, offset, &self.bytes).err().map(failure);
        }
        own.len += self.bytes.len();
        self.bytes.clear();
    }
}

/// Some of a picture's values, in memory.
pub struct PixelValues<'p> {
    pub bytes: Cow<'p, [u8]>,
    /// Whether each value is an f32 from −1 to 1, and not a shade.
    pub is_float: bool,
}

impl PixelValues<'_> {
    /// From −1 to 1.
    #[inline]
    pub fn at(&self, index: usize) -> f64 {
        match self.is_float {
            true => f32::from_ne_bytes(self.bytes.as_chunks().0[index]).into(),
            false => pixel_value(self.bytes[index]),
        }
    }

    #[inline]
    pub fn shade_at(&self, index: usize) -> u8 {
        if self.is_float { shade(self.at(index)) } else { self.bytes[index] }
    }
}

/// Maps [−1, 1] to a byte.
#[inline]
pub fn shade(value: f64) -> u8 {
    ((value + 1.0) * 127.5).round() as u8
}
