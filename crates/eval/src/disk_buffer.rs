//! A matrix kept in a temporary file, so that its number of rows costs no memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::Pod;
use gantrain_device::{Device, Ranks};
use gantrain_host::HostMemory;
use gantrain_host::files::write_atomically;
use nalgebra::{DMatrix, Scalar};
use npyz::WriterBuilder;

const ADVICE: &str =
    "cannot keep the evaluation's working file; set `fit.scratch_dir` to a folder with more room";

/// Less than the workspace that comparing reserves.
const GATHERED_BYTES: usize = 1 << 20;

pub struct DiskBuffer<T> {
    file: File,
    pub width: usize,
    pub rows: usize,
    kind: PhantomData<T>,
}

impl<T: Pod + Scalar> DiskBuffer<T> {
    pub fn new(width: usize, device: &Device) -> Result<Self> {
        let file = device.temporary_file().map_or_else(tempfile::tempfile, Ok).context(ADVICE)?;
        Ok(Self { file, width, rows: 0, kind: PhantomData })
    }

    /// Appends whole rows. All appending must come before any reading.
    pub fn append(&mut self, values: &[T]) -> Result<()> {
        self.rows += values.len() / self.width;
        self.file.write_all(bytemuck::cast_slice(values)).context(ADVICE)
    }

    /// Reads these rows, as the columns of a matrix.
    pub fn read(&self, rows: Range<usize>) -> Result<DMatrix<T>> {
        let mut block = DMatrix::from_element(self.width, rows.len(), T::zeroed());
        let mut file = &self.file;
        file.seek(SeekFrom::Start((rows.start * self.width * size_of::<T>()) as u64))
            .and_then(|_| file.read_exact(bytemuck::cast_slice_mut(block.as_mut_slice())))
            .context(ADVICE)?;
        Ok(block)
    }

    /// Appends the other ranks' rows to the leader's, in the order of the ranks.
    pub fn gather(&mut self, ranks: &Ranks) -> Result<()> {
        let own = ranks.rank().index;
        let counts = ranks.patiently(|| ranks.all_gather("rows", &self.rows))?;
        let most = (GATHERED_BYTES / (self.width * size_of::<T>())).max(1);
        for (rank, &rows) in counts.iter().enumerate().skip(1) {
            for block in (0..rows).step_by(most).map(|start| start..rows.min(start + most)) {
                if own == 0 {
                    let mut values = vec![T::zeroed(); block.len() * self.width];
                    ranks.receive_from(rank, bytemuck::cast_slice_mut(&mut values))?;
                    self.append(&values)?;
                } else {
                    let values = self.read(if own == rank { block } else { 0..0 })?;
                    ranks.send_to_leader(rank, bytemuck::cast_slice(values.as_slice()))?;
                }
            }
        }
        Ok(())
    }

    /// All the rows, in as few blocks of nearly equal size as hold `most` each.
    pub fn blocks(
        &self,
        most: usize,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<T> {
        let rows = self.rows;
        let count = self.rows.div_ceil(most);
        (0..count).map(move |block| block * rows / count..(block + 1) * rows / count)
    }
}

impl DiskBuffer<f32> {
    /// Writes a `.npy` file.
    pub fn save(&self, path: &Path) -> Result<()> {
        write_atomically(path, |file| {
            let shape = [self.rows as u64, self.width as u64];
            let options = npyz::WriteOptions::new().default_dtype().shape(&shape);
            let mut writer = options.writer(file).begin_nd()?;
            for rows in self.blocks(64) {
                writer.extend(self.read(rows)?.iter().copied())?;
            }
            Ok(writer.finish()?)
        })
    }
}
