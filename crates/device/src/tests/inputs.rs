//! Draws, pixels and 16-bit formats, in which a GPU must give what the host gives.

use gantrain_host::pixel_value;

use super::*;
use crate::{Draw, Half, SavedTensor};

#[test]
fn draws_match_the_hosts() {
    let (key, dims) = (RngKey::new(3), [3, 5, 40, 41]);
    for device in Device::all_for_tests() {
        for (draw, bound) in [(Draw::Normal(key), 1e-5), (Draw::AtLeast(key, 0.3), 0.0)] {
            let values = device.to_vec(&device.draw(dims, 7, draw).unwrap());
            for (place, value) in values.into_iter().enumerate() {
                let expected = draw.element(7 + place / 8200, place % 8200);
                assert!((value - expected).abs() <= bound, "{value} for {expected}");
            }
        }
    }
}

/// The second batch is sent to a GPU in two pieces, the first of which ends inside a sample.
#[test]
fn pixels_match_the_hosts() {
    for device in Device::all_for_tests() {
        for width in [5, if device.is_on_gpu() { 1_000_001 } else { 300 }] {
            let shades =
                Vec::from_iter((0..9 * width).map(|place| (place % 251 + place % 6) as u8));
            let samples = Vec::from_iter(shades.chunks(3 * width));
            let values =
                device.to_vec(&device.pixels([3, 3, 1, width], &samples, &mut None).unwrap());
            assert_eq!(values.len(), shades.len());
            let mut pairs = values.into_iter().zip(shades);
            assert!(pairs.all(|(value, shade)| (value - pixel_value(shade)).abs() < 2e-7));
        }
    }
}

#[test]
fn rounding_and_packing_match_the_hosts() {
    let cpu = Device::for_tests(Precision::F32);
    let edges = [65519.0, 65520.0, -1e38, 3.0 / (1 << 25) as f64, 1.0 + 1.0 / 2048.0];
    let element = |_, index: usize| {
        edges.get(index).copied().unwrap_or_else(|| RngKey::new(1).at(index).normal().powi(9))
    };
    for device in
        Device::all_for_tests().into_iter().filter(|own| own.precision() != Precision::F64)
    {
        for (half, len) in [(Half::Bf16, 999), (Half::Fp16, 999), (Half::Fp16, 40_000)] {
            let rounded = |device: &Device| {
                device
                    .round(device.tensor_from_fn([1, 1, 1, len], element).unwrap(), Some(half))
                    .unwrap()
            };
            let expected = cpu.to_vec(&rounded(&cpu));
            assert_eq!(expected[..2] == [65504.0, f64::INFINITY], half == Half::Fp16);
            assert_eq!(device.to_vec(&rounded(&device)), expected);
            let saved = SavedTensor::from(rounded(&device));
            saved.pack(&device).unwrap();
            assert!(saved.on_device().is_none());
            assert_eq!(saved.to_vec(&device), expected);
        }
    }
}
