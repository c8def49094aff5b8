//! Describes a weight or buffer. Its value lives in the [`State`](super::State).

use std::rc::Rc;

use gantrain_device::{Device, Dims, RawTensor, Result, meter};
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;

use super::StateEntry;

#[derive(Clone, Debug)]
pub struct Param {
    pub name: Rc<str>,
    /// As stored in checkpoints, following PyTorch's layouts.
    pub shape: Vec<usize>,
    /// As the layer uses it.
    pub dims: Dims,
    pub init: Init,
    /// A buffer has no gradient and no optimiser.
    pub is_buffer: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Init {
    Constant(f64),
    Normal {
        mean: f64,
        std: f64,
    },
    Uniform {
        bound: f64,
    },
    /// As a matrix with one row for each entry of the first axis, its rows or else its columns are
    /// orthogonal and this long. A vector gets a random direction.
    Orthogonal {
        gain: f64,
    },
}

impl Param {
    pub fn new(name: String, dims: Dims, init: Init) -> Self {
        Self { name: name.into(), shape: dims.to_vec(), dims, init, is_buffer: false }
    }

    /// A vector with one number for each channel.
    pub fn per_channel(name: String, channels: usize, init: Init) -> Self {
        Self { shape: vec![channels], ..Self::new(name, [1, channels, 1, 1], init) }
    }

    pub fn into_buffer(self) -> Self {
        Self { is_buffer: true, ..self }
    }

    pub(super) fn first_value(&self, device: &Device, key: RngKey) -> Result<RawTensor> {
        let dims = StateEntry::dims_for(&self.shape);
        match self.init {
            Init::Constant(value) => device.full(dims, value),
            Init::Normal { mean, std } => {
                device.generate(dims, |_, index| mean + std * key.at(index).normal())
            }
            Init::Uniform { bound } => {
                device.generate(dims, |_, index| bound * (2.0 * key.at(index).uniform() - 1.0))
            }
            Init::Orthogonal { gain } => {
                let (rows, columns) = (self.shape[0], dims[3] / self.shape[0]);
                device.reserve_on_host(meter::footprint(8 * dims[3]) + device.footprint(dims))?;
                let count = if device.is_dry_run() { 0 } else { rows.min(columns) };
                let vectors = orthonormal(count, rows.max(columns), key);
                let place = |index: usize| {
                    if rows <= columns { index } else { index % columns * rows + index / columns }
                };
                device.generate(dims, |_, index| gain * vectors[place(index)])
            }
        }
    }
}

/// Gram–Schmidt on Gaussian draws, which is uniform over such sets of vectors.
fn orthonormal(count: usize, len: usize, key: RngKey) -> Vec<f64> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut vectors: Vec<_> = (0..count * len).map(|index| key.at(index).normal()).collect();
    for done in 0..count {
        let (earlier, rest) = vectors.split_at_mut(done * len);
        let vector = &mut rest[..len];
        for other in earlier.chunks_exact(len) {
            let overlap = dot(vector, other);
            vector.iter_mut().zip(other).for_each(|(value, other)| *value -= overlap * other);
        }
        let length = dot(vector, vector).sqrt();
        vector.iter_mut().for_each(|value| *value /= length);
    }
    vectors
}

#[test]
fn orthogonal_weights_have_orthogonal_rows_or_columns() {
    let device = Device::for_tests(gantrain_device::Precision::F64);
    for (rows, columns) in [(3, 8), (8, 3), (5, 1)] {
        let param = Param::new("w".into(), [rows, columns, 1, 1], Init::Orthogonal { gain: 2.0 });
        let values = device.to_vec(&param.first_value(&device, RngKey::new(1)).unwrap());
        let at = |vector, place| {
            values[if rows < columns { vector * columns + place } else { place * columns + vector }]
        };
        for (a, b) in (0..rows.min(columns)).flat_map(|a| (0..=a).map(move |b| (a, b))) {
            let dot: f64 = (0..rows.max(columns)).map(|place| at(a, place) * at(b, place)).sum();
            assert!((dot - if a == b { 4.0 } else { 0.0 }).abs() < 1e-12);
        }
    }
}
