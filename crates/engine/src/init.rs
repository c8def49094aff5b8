//! Draws a weight's first value.

use gantrain_device::{Device, RawTensor, Result, meter};
use gantrain_graph::{Init, Param};
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;

use crate::StateEntry;

pub fn first_value(param: &Param, device: &Device, key: RngKey) -> Result<RawTensor> {
    let dims = StateEntry::dims_for(&param.shape);
    match param.init {
        Init::Constant(value) => device.full(dims, value),
        Init::Normal(mean, std) => {
            device.tensor_from_fn(dims, |_, index| mean + std * key.at(index).normal())
        }
        Init::Uniform(bound) => {
            device.tensor_from_fn(dims, |_, index| bound * (2.0 * key.at(index).uniform() - 1.0))
        }
        // As a matrix with a row for each entry of the first axis, its rows or else its columns
        // are orthogonal.
        Init::Orthogonal(gain) => {
            let rows = param.shape[0];
            let columns = dims[3] / rows;
            device.reserve_on_host(meter::footprint(8 * dims[3]) + device.footprint(dims))?;
            let count = if device.is_dry_run() { 0 } else { rows.min(columns) };
            let vectors = orthonormal(count, rows.max(columns), key);
            let place = |index: usize| {
                if rows <= columns { index } else { index % columns * rows + index / columns }
            };
            device.tensor_from_fn(dims, |_, index| gain * vectors[place(index)])
        }
        init => unreachable!("`VarBuilder` turns {init:?} into one of the above"),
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
        let dims = [rows, columns, 1, 1];
        let init = Init::Orthogonal(2.0);
        let param = Param { name: "w".into(), shape: dims.into(), dims, init, is_buffer: false };
        let values = device.to_vec(&first_value(&param, &device, RngKey::new(1)).unwrap());
        let at = |vector, place| {
            values[if rows < columns { vector * columns + place } else { place * columns + vector }]
        };
        for (a, b) in (0..rows.min(columns)).flat_map(|a| (0..=a).map(move |b| (a, b))) {
            let dot: f64 = (0..rows.max(columns)).map(|place| at(a, place) * at(b, place)).sum();
            assert!((dot - if a == b { 4.0 } else { 0.0 }).abs() < 1e-12);
        }
    }
}
