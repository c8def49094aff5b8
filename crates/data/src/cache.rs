//! Small copies of large files, kept in an anonymous temporary file, so that a stage at a low
//! resolution decodes each image only once.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use gantrain_host::HostMemory;
use gantrain_host::size::GIB;
use gantrain_image::{Part, Rendering};

use super::Resize;

const LARGEST: u64 = 4 * GIB;
/// Larger images take longer to train on than to decode.
const LARGEST_SIDE: usize = 128;

pub struct Cache {
    pub rendering: Rendering,
    /// The file, and which of its slots are filled.
    file: Mutex<(File, Vec<bool>)>,
}

impl Cache {
    /// Returns `None` unless the images are small and come out the same each time, and there is a
    /// scratch disk.
    pub fn open(rendering: Rendering, count: usize, host: &dyn HostMemory) -> Option<Self> {
        let shape = rendering.shape;
        let is_repeatable = !matches!(shape.resize, Resize::Crop(_)) && !shape.follows_size();
        let is_small = shape.size.iter().all(|&side| side <= LARGEST_SIDE)
            && count as u64 * rendering.bytes() as u64 <= LARGEST;
        let file = (is_repeatable && is_small).then(|| host.temporary_file()).flatten()?;
        Some(Self { rendering, file: Mutex::new((file, vec![false; count])) })
    }

    /// Fills `part` and returns true on a hit. An I/O error counts as a miss.
    pub fn get(&self, index: usize, part: &mut Part) -> bool {
        let (file, filled) = &mut *self.file.lock().unwrap_or_else(PoisonError::into_inner);
        filled[index]
            && self.rendering.make_room(part, self.rendering.shape.size).is_none()
            && file.seek(self.slot(index)).and_then(|_| file.read_exact(&mut part.pixels)).is_ok()
    }

    pub fn put(&self, index: usize, part: &Part) {
        let (file, filled) = &mut *self.file.lock().unwrap_or_else(PoisonError::into_inner);
        filled[index] =
            file.seek(self.slot(index)).and_then(|_| file.write_all(&part.pixels)).is_ok();
    }

    fn slot(&self, index: usize) -> SeekFrom {
        SeekFrom::Start(index as u64 * self.rendering.bytes() as u64)
    }
}
