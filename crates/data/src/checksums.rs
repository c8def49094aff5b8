//! Notices an image that changes after a run has read it.
//!
//! Reading everything at the start would take too long, and modification times change when data is
//! copied. So each image's checksum is noted when it is first read. One that changes before that
//! has had no part in training.

use std::io::{self, Read, Write};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::{DeviceError, HostMemory, Rank};

use super::Dataset;
use super::source::Source;

const UNREAD: u32 = 0;
/// Stands for the checksum of an image whose bytes cannot be had, as from a damaged archive.
pub const UNREADABLE: u32 = u32::MAX;

/// A disk error may pass, and says nothing about the image.
pub fn is_transient(error: &io::Error) -> bool {
    error.raw_os_error().is_some() || error.kind() == io::ErrorKind::Interrupted
}

/// Images that are read from the disk again and again.
pub trait OnDisk: Source {
    fn checksums(&self) -> &Checksums;

    /// Reads an image only for its checksum.
    fn checksum_of(&self, index: usize) -> io::Result<u32>;
}

/// A checksum for each image. It stays empty outside training.
#[derive(Default)]
pub struct Checksums {
    noted: OnceLock<Vec<AtomicU32>>,
    /// With several ranks, the images that this one has been the first to read, until it tells the others.
    fresh: OnceLock<Mutex<Vec<(usize, u32)>>>,
}

impl Checksums {
    /// Notes the checksum of an image that has just been read, and fails if it had another.
    pub fn check(
        &self,
        images: &dyn Source,
        index: usize,
        checksum: impl Fn() -> u32,
    ) -> Result<()> {
        if self.all().is_empty() {
            return Ok(());
        }
        let checksum = checksum().max(UNREAD + 1);
        if self.note(images, index, checksum)?
            && let Some(fresh) = self.fresh.get()
        {
            fresh.lock().unwrap_or_else(PoisonError::into_inner).push((index, checksum));
        }
        Ok(())
    }

    pub fn take_fresh(&self) -> Vec<(usize, u32)> {
        let fresh = self.fresh.get().map(|own| own.lock().unwrap_or_else(PoisonError::into_inner));
        // The list keeps its memory, which the readers' threads have allocated.
        fresh.map(|mut fresh| fresh.drain(..).collect()).unwrap_or_default()
    }

    /// Gives whether the image had not been read before.
    pub fn note(&self, images: &dyn Source, index: usize, checksum: u32) -> Result<bool> {
        match self.all()[index].compare_exchange(UNREAD, checksum, Relaxed, Relaxed) {
            Err(before) if before != checksum => Err(bad_input!(
                "{} has changed since this run first read it. Restore it, or go on as another experiment with --allow-changed-data",
                images.name(index)
            )),
            noted => Ok(noted.is_ok()),
        }
    }

    fn all(&self) -> &[AtomicU32] {
        self.noted.get().map_or(&[], Vec::as_slice)
    }
}

/// The checksums of all the training images that a run has read.
pub struct ReadImages(Vec<Arc<dyn Source>>);

impl Dataset {
    /// From now on, each training image must stay as it is first read.
    pub fn track_reads(
        &self,
        rank: Rank,
        host: &dyn HostMemory,
    ) -> Result<ReadImages, DeviceError> {
        let mut tracked = Vec::new();
        for source in self.training.iter().flat_map(|group| group.collection.sources()) {
            // Classes share one source.
            if let Some(files) = source.on_disk().filter(|own| own.checksums().all().is_empty()) {
                let count = files.len();
                host.reserve_on_host((count * size_of::<u32>()) as u64)?;
                files.checksums().noted.get_or_init(|| (0..count).map(|_| UNREAD.into()).collect());
                if rank.count > 1 {
                    files.checksums().fresh.get_or_init(Mutex::default);
                }
                tracked.push(source.clone());
            }
        }
        Ok(ReadImages(tracked))
    }
}

impl ReadImages {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn write(&self, file: &mut dyn Write) -> io::Result<()> {
        let mut block = [0; 4096];
        for run in self.sources().flat_map(|own| own.checksums().all().chunks(1024)) {
            for (bytes, checksum) in block.as_chunks_mut().0.iter_mut().zip(run) {
                *bytes = checksum.load(Relaxed).to_le_bytes();
            }
            file.write_all(&block[..4 * run.len()])?;
        }
        Ok(())
    }

    /// Takes what [`Self::write`] wrote for data of the same fingerprint.
    pub fn read(&self, file: &mut dyn Read) -> io::Result<()> {
        let mut bytes = [0; 4];
        self.sources().flat_map(|own| own.checksums().all()).try_for_each(|checksum| {
            file.read_exact(&mut bytes).map(|()| checksum.store(u32::from_le_bytes(bytes), Relaxed))
        })
    }

    pub fn forget(&self) {
        let all = self.sources().flat_map(|own| own.checksums().all());
        all.for_each(|checksum| checksum.store(UNREAD, Relaxed));
    }

    /// Reads again up to `most` images of each source, evenly spread, and fails if one has changed.
    pub fn check_again(&self, most: usize, host: &dyn HostMemory) -> Result<()> {
        for source in self.sources() {
            let noted = source.checksums().all();
            let read = || (0..noted.len()).filter(|&index| noted[index].load(Relaxed) != UNREAD);
            for index in read().step_by(read().count().div_ceil(most).max(1)) {
                if host.stop_requested() {
                    return Err(DeviceError::Stopped.into());
                }
                match source.checksum_of(index) {
                    // Training reports that, with the cause.
                    Err(error) if is_transient(&error) => {}
                    read => {
                        let checksum = read.unwrap_or(UNREADABLE);
                        source.checksums().check(source, index, || checksum)?
                    }
                }
            }
        }
        Ok(())
    }

    fn sources(&self) -> impl Iterator<Item = &dyn OnDisk> {
        self.0.iter().filter_map(|source| source.on_disk())
    }
}
