//! StyleGAN2-ADA's `network-snapshot-*.pkl`, which is a pickle of whole modules.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};

use crate::file::Kind;
use crate::pickle::{Id, Pickle, Value};

/// A snapshot at 1024 px has a tenth as many, with those of its tensors.
const MOST_OPERATIONS: usize = 1_000_000;
/// The entries of dicts that may be looked at, since modules may share or hold each other.
const MOST_VISITS: usize = 200_000;
const LONGEST_NAME: usize = 256;
const MOST_DIMENSIONS: usize = 8;
/// A tensor's elements may be spread over so many times their number.
const MOST_SPREAD: u64 = 4;
const NETWORKS: [(&str, &str); 3] = [("G", "gen."), ("G_ema", "ema.gen."), ("D", "dis.")];
/// The attributes of layers that no tensor shows. `None` is read as 0, and an activation as 1 if it is
/// the usual one.
const ATTRIBUTES: [&str; 3] = ["conv_clamp", "bias_gain", "activation"];

/// A file that is whole, but of a kind that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OtherKind(&'static str);

#[derive(Default)]
pub struct Snapshot {
    pub tensors: BTreeMap<String, Strided>,
    pub attributes: BTreeMap<String, f64>,
}

/// A tensor in the file.
pub struct Strided {
    pub shape: Vec<usize>,
    pub kind: Kind,
    strides: Vec<usize>,
    start: u64,
    len: usize,
}

struct Walk<'w, R> {
    pickle: &'w Pickle,
    reader: BufReader<R>,
    operations: usize,
    visits: usize,
    found: Snapshot,
}

impl Snapshot {
    /// Gives `None` for PyTorch's old format, which starts with a pickle of a number.
    pub fn read(file: impl Read + Seek) -> Result<Option<Self>> {
        let (mut reader, mut operations) = (BufReader::new(file), MOST_OPERATIONS);
        reader.rewind()?;
        let pickle = &Pickle::read(&mut reader, &mut operations)?;
        if matches!(pickle.value(pickle.root), Value::Skipped) {
            return Ok(None);
        }
        ensure!(
            !pickle.globals().any(|name| name.ends_with(".Network")),
            OtherKind("a TensorFlow network. Convert it with `legacy.py` of stylegan2-ada-pytorch")
        );
        let mut walk =
            Walk { pickle, reader, operations, visits: MOST_VISITS, found: Self::default() };
        for (key, prefix) in NETWORKS {
            pickle.get(pickle.root, key).map_or(Ok(()), |module| walk.module(module, prefix))?;
        }
        let tensors = &walk.found.tensors;
        ensure!(
            !tensors.keys().any(|name| name.contains(".synthesis.input.")),
            OtherKind("a StyleGAN3 network, and gantrain has StyleGAN2")
        );
        ensure!(
            !tensors.is_empty(),
            OtherKind(
                "a pickle without StyleGAN2's `G`, `G_ema` or `D`. Save a `state_dict()` with `torch.save`"
            )
        );
        Ok(Some(walk.found))
    }
}

impl<'w, R: Read + Seek> Walk<'w, R> {
    fn entries(&mut self, dict: Option<Id>) -> Result<Vec<(&'w str, Id)>> {
        let count = dict.map_or(0, |dict| self.pickle.items(dict).len());
        self.visits =
            self.visits.checked_sub(count + 1).context("it has more layers than any network")?;
        Ok(dict.into_iter().flat_map(|dict| self.pickle.entries(dict)).collect())
    }

    /// The prefix grows at each level, so its limit is also one on depth.
    fn module(&mut self, module: Id, prefix: &str) -> Result<()> {
        ensure!(prefix.len() <= LONGEST_NAME, "its modules nest too deep");
        let pickle = self.pickle;
        let meta = pickle.call(module, "torch_utils.persistence._reconstruct_persistent_obj");
        let meta = self.entries(meta.and_then(|own| own.first().copied()))?;
        let state = meta.into_iter().find(|own| own.0 == "state").map(|own| own.1);
        for (key, value) in self.entries(state)? {
            match (key, pickle.value(value)) {
                ("_modules", _) => {
                    for (name, inner) in self.entries(Some(value))? {
                        self.module(inner, &format!("{prefix}{name}."))?;
                    }
                }
                ("_parameters" | "_buffers", _) => {
                    for (name, tensor) in self.entries(Some(value))? {
                        if !matches!(pickle.value(tensor), Value::None) {
                            let name = format!("{prefix}{name}");
                            let tensor = self
                                .tensor(tensor)
                                .with_context(|| format!("`{name}` cannot be read"))?;
                            self.found.tensors.insert(name, tensor);
                        }
                    }
                }
                (_, attribute) if ATTRIBUTES.contains(&key) => {
                    let number = match *attribute {
                        Value::Float(number) => number,
                        Value::Integer(number) => number as f64,
                        _ => f64::from(pickle.text(value) == Some("lrelu")),
                    };
                    self.found.attributes.insert(format!("{prefix}{key}"), number);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn tensor(&mut self, id: Id) -> Option<Strided> {
        let pickle = self.pickle;
        let id =
            pickle.call(id, "torch._utils._rebuild_parameter").map_or(Some(&id), <[_]>::first)?;
        let &[storage, offset, shape, strides, ..] =
            pickle.call(*id, "torch._utils._rebuild_tensor_v2")?
        else {
            return None;
        };
        let counts = |list: Id| -> Option<Vec<usize>> {
            let items = Some(pickle.items(list)).filter(|own| own.len() <= MOST_DIMENSIONS)?;
            items.iter().map(|&own| pickle.count(own)?.try_into().ok()).collect()
        };
        let (shape, strides, offset) = (counts(shape)?, counts(strides)?, pickle.count(offset)?);
        let elements = shape.iter().try_fold(1u64, |all, &len| all.checked_mul(len as u64))?;
        let span = shape.iter().zip(&strides).try_fold(1u64, |span, (&len, &stride)| {
            span.checked_add((len.saturating_sub(1) as u64).checked_mul(stride as u64)?)
        })?;
        let span = if elements == 0 { 0 } else { span };
        let (kind, first, end) =
            self.storage(*pickle.call(storage, "torch.storage._load_from_bytes")?.first()?)?;
        let bytes = |count: u64| count.checked_mul(kind.bytes() as u64);
        let (start, len) = (first.checked_add(bytes(offset)?)?, bytes(span)?);
        let is_sound = shape.len() == strides.len()
            && start.checked_add(len)? <= end
            && span / MOST_SPREAD <= elements;
        is_sound.then_some(Strided { shape, kind, strides, start, len: len.try_into().ok()? })
    }

    /// The bytes are a file in PyTorch's old format: five pickles, a count, and the values.
    /// Returns the values' kind, their start and their end.
    fn storage(&mut self, bytes: Id) -> Option<(Kind, u64, u64)> {
        let &Value::Bytes { start, len } = self.pickle.value(bytes) else { return None };
        self.reader.seek(SeekFrom::Start(start)).ok()?;
        let pickles = (0..5).map(|_| Pickle::read(&mut self.reader, &mut self.operations).ok());
        let described = pickles.collect::<Option<Vec<_>>>()?.swap_remove(3);
        let kind = match described.text(*described.items(described.root).get(1)?)? {
            "torch.FloatStorage" => Kind::F32,
            "torch.HalfStorage" => Kind::F16,
            "torch.BFloat16Storage" => Kind::Bf16,
            "torch.DoubleStorage" => Kind::F64,
            "torch.LongStorage" => Kind::I64,
            _ => return None,
        };
        Some((kind, self.reader.stream_position().ok()? + 8, start + len))
    }
}

impl Strided {
    /// The elements' bytes, in row-major order.
    pub fn read(&self, mut file: impl Read + Seek) -> io::Result<Vec<u8>> {
        let mut stored = vec![0; self.len];
        file.seek(SeekFrom::Start(self.start))?;
        file.read_exact(&mut stored)?;
        let (size, elements) = (self.kind.bytes(), self.shape.iter().product::<usize>());
        let place = |index: usize| {
            let axes = self.shape.iter().zip(&self.strides).rev();
            axes.fold((index, 0), |(rest, place), (len, stride)| {
                (rest / len, place + rest % len * stride)
            })
            .1
        };
        let mut steps = self.shape.iter().zip(&self.strides).rev().filter(|(len, _)| **len > 1);
        if steps
            .try_fold(1, |step, (len, &stride)| (stride == step).then_some(step * len))
            .is_some()
        {
            return Ok(stored);
        }
        Ok((0..elements)
            .flat_map(|index| &stored[size * place(index)..][..size])
            .copied()
            .collect())
    }
}
