//! A file of named tensors, read one at a time. A pickle is only parsed, and none of its code is run.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, ensure};
use gantrain_device::{Device, meter};
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::files;
use gantrain_host::size::{MIB, Size};
use half::{bf16, f16};
use pytorch_reader::{DType, PytorchReader};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::snapshot::{OtherKind, Snapshot};

/// The list of tensors, without their values. Parsing takes many times its size.
const LARGEST_HEADER: u64 = 4 * MIB;
const MOST_NUMBERS: usize = 100_000;
/// If the first name in a zip's directory is this long, the `zip` crate takes its entry for the
/// Zip64 records that PyTorch always writes, which have the same size.
const MISREAD_NAME: usize = 30;

pub struct WeightFile {
    pub path: PathBuf,
    pub tensors: BTreeMap<String, Entry>,
    pub metadata: HashMap<String, String>,
    /// What a snapshot's layers say of themselves.
    attributes: BTreeMap<String, f64>,
}

pub struct Entry {
    pub shape: Vec<usize>,
    /// `None` for anything but floats and counters.
    kind: Option<Kind>,
    read: Box<dyn Fn() -> io::Result<Vec<u8>>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    F16,
    Bf16,
    F32,
    F64,
    I64,
}

pub struct Values(Kind, Vec<u8>);

impl Kind {
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

impl Values {
    pub fn at(&self, index: usize) -> f64 {
        let Self(kind, bytes) = self;
        match kind {
            Kind::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Kind::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Kind::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Kind::F64 => f64::from_le_bytes(bytes.as_chunks().0[index]),
            Kind::I64 => i64::from_le_bytes(bytes.as_chunks().0[index]) as f64,
        }
    }
}

impl WeightFile {
    /// Opens a PyTorch or safetensors file, telling the format by its content.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let mut start = Vec::new();
        files::open(path)
            .and_then(|file| file.take(9).read_to_end(&mut start))
            .map_err(|error| bad_input!("cannot read the weights {name}: {error}"))?;
        let opened = match start.split_first_chunk::<8>() {
            Some((&header_len, b"{")) => Self::safetensors(path, u64::from_le_bytes(header_len)),
            None => Err(anyhow::anyhow!("it is empty, or a pipe")),
            Some(([0x80, 3..=5, ..], _)) => Self::snapshot(path),
            _ => Self::pytorch(path),
        };
        opened.map_err(|error| match error.downcast::<OtherKind>() {
            Ok(kind) => bad_input!("{name} is {kind}"),
            Err(error) => bad_input!("{name} is not a whole PyTorch or safetensors file of weights ({error}). Fetch it again, or save the model's `state_dict()`"),
        })
    }

    /// The values of a tensor that must have this shape, all finite.
    pub fn values(&self, name: &str, shape: &[usize], device: &Device) -> Result<Values> {
        let wrong = |problem: String| bad_input!("{}: `{name}` {problem}", self.path.display());
        let entry = self.tensors.get(name).ok_or_else(|| wrong("is missing".to_owned()))?;
        if entry.shape != shape {
            return Err(wrong(format!("is {:?}, and should be {shape:?}", entry.shape)));
        }
        let kind = entry
            .kind
            .filter(|kind| !matches!(kind, Kind::I64))
            .ok_or_else(|| wrong("does not hold floating-point numbers".to_owned()))?;
        let bytes = shape.iter().fold(kind.bytes(), |bytes, &dim| bytes.saturating_mul(dim));
        // The reader may make a strided tensor contiguous, in a second copy.
        device.reserve_on_host(meter::footprint(bytes).saturating_mul(2))?;
        let values = Values(
            kind,
            (entry.read)().map_err(|error| wrong(format!("cannot be read: {error}")))?,
        );
        match values.1.len() == bytes
            && (0..bytes / kind.bytes()).all(|index| values.at(index).is_finite())
        {
            true => Ok(values),
            false => Err(wrong("is damaged, or holds values that are not finite".to_owned())),
        }
    }

    /// The values of a small tensor whose name ends in `ending`. An export of an EMA has its step
    /// in the metadata.
    pub fn numbers(&self, ending: &str) -> Option<Vec<f64>> {
        if ending == "ema.step"
            && self.metadata.get(super::EMA_KEY).is_some_and(|own| own == "true")
        {
            return Some(vec![self.metadata.get("step")?.parse().ok()?]);
        }
        let matches = |name: &str| {
            name.strip_suffix(ending).is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        if let Some((_, &number)) = self.attributes.iter().find(|own| matches(own.0)) {
            return Some(vec![number]);
        }
        let (_, entry) = self.tensors.iter().find(|own| matches(own.0))?;
        let len = entry.shape.iter().try_fold(1usize, |len, &dim| len.checked_mul(dim));
        let len = len.filter(|len| (1..=MOST_NUMBERS).contains(len))?;
        let values = Values(entry.kind?, (entry.read)().ok()?);
        (values.1.len() == len * values.0.bytes())
            .then(|| (0..len).map(|own| values.at(own)).collect())
    }

    fn snapshot(path: &Path) -> Result<Self> {
        let file = Rc::new(File::open(path)?);
        let Some(Snapshot { tensors, attributes }) = Snapshot::read(&*file)? else {
            return Self::pytorch(path);
        };
        let tensors = tensors.into_iter().map(|(name, tensor)| {
            let (file, shape, kind) = (file.clone(), tensor.shape.clone(), Some(tensor.kind));
            (name, Entry { shape, kind, read: Box::new(move || tensor.read(&*file)) })
        });
        Ok(Self {
            path: path.to_owned(),
            tensors: tensors.collect(),
            metadata: HashMap::new(),
            attributes,
        })
    }

    fn pytorch(path: &Path) -> Result<Self> {
        let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
        let mut first_name = None;
        if let Ok(zip) = rawzip::ZipArchive::from_file(File::open(path)?, &mut buffer) {
            let mut entries = zip.entries(&mut buffer);
            while let Some(entry) = entries.next_entry()? {
                first_name.get_or_insert(entry.file_path().as_bytes().len());
                ensure!(
                    !entry.file_path().as_bytes().ends_with(b".pkl")
                        || entry.uncompressed_size_hint() <= LARGEST_HEADER,
                    "its pickle is over {}, without the tensors' values",
                    Size(LARGEST_HEADER)
                );
            }
        }
        let reader = match PytorchReader::new(path) {
            Err(_) if first_name == Some(MISREAD_NAME) => read_as_zip64(path)?,
            reader => reader?,
        };
        let tensors = reader.into_tensors().into_iter().map(|(name, tensor)| {
            let kind = match tensor.dtype() {
                DType::F16 => Some(Kind::F16),
                DType::BF16 => Some(Kind::Bf16),
                DType::F32 => Some(Kind::F32),
                DType::F64 => Some(Kind::F64),
                DType::I64 => Some(Kind::I64),
                _ => None,
            };
            (
                name,
                Entry {
                    shape: tensor.shape().to_vec(),
                    kind,
                    read: Box::new(move || tensor.read()),
                },
            )
        });
        Ok(Self {
            path: path.to_owned(),
            tensors: tensors.collect(),
            metadata: HashMap::new(),
            attributes: BTreeMap::new(),
        })
    }

    fn safetensors(path: &Path, header_len: u64) -> Result<Self> {
        ensure!(
            header_len <= LARGEST_HEADER,
            "its header is damaged, or over {}",
            Size(LARGEST_HEADER)
        );
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(8))?;
        let header: Metadata =
            serde_json::from_reader(io::BufReader::new((&file).take(header_len)))?;
        let file_len = file.metadata()?.len();
        let file = Rc::new(file);
        ensure!(
            (header.data_len() as u64).checked_add(8 + header_len) == Some(file_len),
            "its length is not what its header says"
        );
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let kind = match info.dtype {
                Dtype::F16 => Some(Kind::F16),
                Dtype::BF16 => Some(Kind::Bf16),
                Dtype::F32 => Some(Kind::F32),
                Dtype::F64 => Some(Kind::F64),
                Dtype::I64 => Some(Kind::I64),
                _ => None,
            };
            let file = file.clone();
            let (start, end) = info.data_offsets;
            let read = move || {
                let mut bytes = vec![0; end - start];
                (&*file).seek(SeekFrom::Start(8 + header_len + start as u64))?;
                (&*file).read_exact(&mut bytes).map(|()| bytes)
            };
            (name, Entry { shape: info.shape.clone(), kind, read: Box::new(read) })
        });
        Ok(Self {
            path: path.to_owned(),
            tensors: tensors.collect(),
            metadata: header.metadata().clone().unwrap_or_default(),
            attributes: BTreeMap::new(),
        })
    }
}

/// Reads a copy whose last record says that its counts are in the Zip64 records. The reader keeps the
/// copy open after its name has gone.
fn read_as_zip64(path: &Path) -> Result<PytorchReader> {
    let mut copy = tempfile::NamedTempFile::new()?;
    io::copy(&mut File::open(path)?, copy.as_file_mut())?;
    copy.seek(SeekFrom::End(-14))?;
    copy.write_all(&[0xFF; 12])?;
    Ok(PytorchReader::new(copy.path())?)
}
