//! safetensors files, streamed one tensor at a time so that the state is never held twice.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};

use anyhow::{Result, ensure};
use flate2::{CrcReader, CrcWriter};
use gantrain_device::{Device, HostTensor, Precision, SavedTensor};
use gantrain_engine::{State, StateEntry};
use gantrain_host::size::MIB;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");
const LARGEST_HEADER: u64 = 4 * MIB;
const COPIED_AT_ONCE: usize = 1 << 16;

fn dtype(device: &Device) -> Dtype {
    match device.precision() {
        Precision::Bf16 | Precision::Fp16 | Precision::F32 => Dtype::F32,
        Precision::F64 => Dtype::F64,
    }
}

/// Writes the tensors, and an i64 zero under each name in `counters`. Returns the file's CRC-32.
/// `inspect` sees each tensor, or each piece of it, first, and may refuse it.
pub fn write(
    file: &mut impl Write,
    tensors: &BTreeMap<String, StateEntry>,
    counters: &[String],
    metadata: HashMap<String, String>,
    inspect: &mut dyn FnMut(&str, &HostTensor) -> Result<()>,
    device: &Device,
) -> Result<u32> {
    let shapes = tensors.iter().map(|(name, tensor)| (name, &tensor.shape[..]));
    let mut file = begin(file, shapes.collect(), counters, metadata, device)?;
    for (name, tensor) in tensors {
        let mut write = |values: HostTensor| {
            inspect(name, &values)?;
            anyhow::Ok(file.write_all(values.bytes())?)
        };
        match tensor.tensor.owner() {
            Some(owner) => {
                write(super::sharded::fetch(name, owner, tensor.tensor.dims(), device)?)?
            }
            None => tensor.tensor.fetch_in_pieces(device).try_for_each(|piece| write(piece?))?,
        }
    }
    Ok(file.crc().sum())
}

/// Writes all that comes before the values of these tensors.
pub fn begin<W: Write>(
    file: W,
    shapes: Vec<(&String, &[usize])>,
    counters: &[String],
    metadata: HashMap<String, String>,
    device: &Device,
) -> Result<CrcWriter<W>> {
    let floats = shapes.into_iter().map(|(name, shape)| (name, dtype(device), shape.to_vec()));
    let mut end = 0;
    let describe = |(name, dtype, shape): (&String, Dtype, Vec<usize>)| {
        let start = end;
        end += dtype.bitsize() / 8 * shape.iter().product::<usize>();
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let described =
        counters.iter().map(|name| (name, Dtype::I64, Vec::new())).chain(floats).map(describe);
    let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), described.collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = CrcWriter::new(file);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    file.write_all(&vec![0; size_of::<i64>() * counters.len()])?;
    Ok(file)
}

/// Reads the header, and returns the rest of the file and where that starts.
fn read_header(mut file: &File) -> Result<(Metadata, CrcReader<BufReader<&File>>, u64)> {
    file.rewind()?;
    let file_len = file.metadata()?.len();
    let mut file = CrcReader::new(BufReader::new(file));
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let header_len = u64::from_le_bytes(length);
    ensure!(header_len <= LARGEST_HEADER, "its header is damaged");
    let metadata: Metadata = serde_json::from_reader((&mut file).take(header_len))?;
    ensure!(
        (metadata.data_len() as u64).checked_add(8 + header_len) == Some(file_len),
        "its length is not what its header says"
    );
    Ok((metadata, file, 8 + header_len))
}

/// A file whose checksum is right, for copying from.
pub struct Contents<'f> {
    file: &'f File,
    pub tensors: BTreeMap<String, StoredTensor>,
}

pub struct StoredTensor {
    pub shape: Vec<usize>,
    dtype: Dtype,
    start: u64,
}

impl StoredTensor {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

impl<'f> Contents<'f> {
    pub fn of(file: &'f File, checksum: u32) -> Result<Self> {
        let (metadata, mut rest, first) = read_header(file)?;
        std::io::copy(&mut rest, &mut std::io::sink())?;
        ensure!(rest.crc().sum() == checksum, "its checksum is wrong");
        let tensors = metadata.tensors().into_iter().map(|(name, info)| {
            let start = first + info.data_offsets.0 as u64;
            (name, StoredTensor { shape: info.shape.clone(), dtype: info.dtype, start })
        });
        Ok(Self { file, tensors: tensors.collect() })
    }

    /// Writes a tensor's values as the device stores them.
    pub fn copy(&self, tensor: &StoredTensor, out: &mut dyn Write, device: &Device) -> Result<()> {
        let mut file = self.file;
        file.seek(SeekFrom::Start(tensor.start))?;
        let mut left = tensor.elements() * tensor.dtype.bitsize() / 8;
        let mut buffer = vec![0; left.min(COPIED_AT_ONCE)];
        while left > 0 {
            let piece = &mut buffer[..left.min(COPIED_AT_ONCE)];
            file.read_exact(piece)?;
            left -= piece.len();
            let narrow = |&wide| (f64::from_le_bytes(wide) as f32).to_le_bytes();
            let widen = |&narrow| f64::from(f32::from_le_bytes(narrow)).to_le_bytes();
            match (tensor.dtype, dtype(device)) {
                (Dtype::F64, Dtype::F32) => {
                    out.write_all(&Vec::from_iter(piece.as_chunks().0.iter().flat_map(narrow)))?
                }
                (Dtype::F32, Dtype::F64) => {
                    out.write_all(&Vec::from_iter(piece.as_chunks().0.iter().flat_map(widen)))?
                }
                _ => out.write_all(piece)?,
            }
        }
        Ok(())
    }
}

/// Only the `wanted` tensors are kept. `place` sees each as it arrives, and may move it off the device.
pub fn read(
    file: &File,
    checksum: u32,
    device: &Device,
    wanted: impl Fn(&str) -> bool,
    place: &mut dyn FnMut(&str, &SavedTensor) -> Result<()>,
) -> Result<BTreeMap<String, StateEntry>> {
    let (metadata, mut file, _) = read_header(file)?;
    let mut described: Vec<_> = metadata.tensors().into_iter().collect();
    described.sort_by_key(|(_, info)| info.data_offsets);
    let mut tensors = BTreeMap::new();
    for (name, info) in described {
        if !wanted(&name) {
            let (start, end) = info.data_offsets;
            std::io::copy(&mut (&mut file).take((end - start) as u64), &mut std::io::sink())?;
            continue;
        }
        ensure!(info.dtype == dtype(device), "`{name}` is {}, not {}", info.dtype, dtype(device));
        let dims = StateEntry::dims_for(&info.shape);
        let tensor = match State::is_large_picture(&name, dims, device) {
            true => device.read_offloaded(dims, &mut file)??,
            false => device.read_from(dims, &mut file)??.into(),
        };
        place(&name, &tensor)?;
        tensors.insert(name, StateEntry { shape: info.shape.clone(), tensor });
    }
    ensure!(file.crc().sum() == checksum, "its checksum is wrong");
    Ok(tensors)
}
