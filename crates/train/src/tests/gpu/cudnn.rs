//! cuDNN: the real library with no device, and the stand-in on the stand-in driver.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use gantrain_device::gpu::cudnn::Deviceless;
use gantrain_device::gpu::stand_in::{CudnnMode, Field};
use gantrain_device::{
    ConvConfig, ConvPass, ConvShape, DeviceError, Dims, Limit, LimitSource, Precision, RawTensor,
};
use gantrain_fit::NoListener;
use gantrain_host::size::{GIB, MIB};
use gantrain_host::testing::largest_difference;

use super::stand_in::fresh_gpu;
use super::*;

/// A compute capability, its multiprocessors, and its shared memory for a block.
const CARDS: [(u32, u32, u32); 4] =
    [(750, 68, 65536), (860, 82, 101376), (900, 132, 232448), (1200, 170, 101376)];

/// What a dry run of the whole schedule convolves, with room to spare and on a small card.
fn convolutions_of(preset: &Path, precision: Precision) -> BTreeSet<(ConvPass, ConvShape)> {
    let experiment = experiment(&fs::read_to_string(preset).unwrap(), &["data.path=synthetic"]);
    let found = Rc::new(RefCell::new(BTreeSet::new()));
    for bytes in [80 * GIB, 5 * GIB] {
        let found = found.clone();
        let device =
            Device::for_tests(precision).absent_gpu(Limit::on_host(bytes, LimitSource::Flag));
        let device = device.on_conv(move |pass, shape| {
            let plain = shape.without_reflection().map_or(shape, |(_, plain)| plain);
            found.borrow_mut().insert((pass, plain));
        });
        let out = tempfile::tempdir().unwrap();
        crate::plan(&experiment, out.path(), None, false, &device, &mut NoListener).unwrap();
    }
    found.take()
}

#[test]
#[ignore = "needs the real cuDNN"]
fn deviceless_cudnn_has_a_plan_for_every_convolution_of_every_preset() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let card = fs::read_to_string(root.join("tests/gpu/card.json")).unwrap();
    let mut card: serde_json::Value = serde_json::from_str(&card).unwrap();
    let only = std::env::var("GANTRAIN_PRESETS").unwrap_or_default();
    let presets = fs::read_dir(root.join("configs")).unwrap().map(|entry| entry.unwrap().path());
    let presets = Vec::from_iter(presets.filter(|path| path.to_string_lossy().contains(&only)));
    let mut missing = Vec::new();
    for (precision, allows_tf32) in
        [(Precision::F32, true), (Precision::F32, false), (Precision::Fp16, true)]
    {
        let all =
            BTreeSet::from_iter(presets.iter().flat_map(|own| convolutions_of(own, precision)));
        assert!(all.len() > 20);
        for (capability, multiprocessors, shared) in CARDS {
            card["deviceVer"] = capability.into();
            card["multiProcessorCount"] = multiprocessors.into();
            card["maxSharedMemoryPerBlockOptin"] = shared.into();
            let cudnn = Deviceless::new(&card.to_string(), capability >= 800, allows_tf32);
            let case =
                format!("sm_{} in {precision:?}, TF32 allowed: {allows_tf32}", capability / 10);
            let mut most: f64 = 0.0;
            for &(pass, shape) in &all {
                match cudnn.share_of_workspace(pass, shape) {
                    Some(share) => most = most.max(share),
                    None => missing.push(format!("{case}: {pass:?} of {shape:?}")),
                }
            }
            println!("{case}: {} convolutions take up to {most:.3} of their reserve", all.len());
            assert!(most <= 1.0);
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
}

const CONFIG: ConvConfig = ConvConfig::zeros(2, 1);
const DIMS: [Dims; 3] = [[2, 3, 9, 12], [5, 3, 4, 4], [2, 5, 4, 6]];

/// With no scale and no bias, these use none of the kernels that the stand-in leaves undone.
fn three_passes(device: &Device) -> Result<Vec<f64>, DeviceError> {
    let wave = |sample: usize, index: usize| ((sample * 1000 + index) as f64).sin();
    let [x, weight, upstream] = DIMS.map(|dims| device.tensor_from_fn(dims, wave).unwrap());
    let zeros = device.full(weight.dims(), 0.0)?;
    let results: [RawTensor; 3] = [
        device.conv(&x, &weight, None, CONFIG, 1.0)?,
        device.conv_input_gradient(x.dims(), &weight, &upstream, CONFIG, 1.0)?,
        device.add_conv_weight_gradient(zeros, &x, &upstream, CONFIG, 1.0)?,
    ];
    let mut values = Vec::new();
    for tensor in device.fetch(&results.each_ref())? {
        tensor.for_each(|value| values.push(value));
    }
    Ok(values)
}

#[test]
#[ignore = "needs the stand-in driver"]
fn stand_in_cudnn_is_given_the_right_buffers_in_the_right_order() {
    let (driver, gpu) = fresh_gpu(1024 * MIB);
    driver.set(Field::CudnnMode, CudnnMode::Computes as u64);
    let expected = three_passes(&Device::for_tests(Precision::F64)).unwrap();
    assert!(largest_difference(&three_passes(&gpu).unwrap(), &expected) < 1e-4);
    assert_eq!(driver.get(Field::Races), 0);
    // The stand-in's other kernels leave a buffer as they find it, so these must not be reused.
    gpu.recover();
}

#[test]
#[ignore = "needs the stand-in driver"]
fn stand_in_cudnn_being_refused_its_workspace_is_out_of_memory() {
    let (driver, gpu) = fresh_gpu(1024 * MIB);
    let [x, weight, _] = DIMS.map(|dims| gpu.tensor_from_fn(dims, |_, _| 1.0).unwrap());
    let convolve = || gpu.fetch_one(&gpu.conv(&x, &weight, None, CONFIG, 1.0)?).map(drop);
    gpu.verify(&[&x, &weight]).unwrap();
    let before = driver.get(Field::Convolutions);
    // The result is allocated first.
    driver.refuse(2);
    assert!(matches!(convolve(), Err(DeviceError::OutOfMemory { .. })));
    assert_eq!(driver.get(Field::Convolutions), before);
    gpu.recover();
    assert_eq!((convolve(), driver.get(Field::Convolutions)), (Ok(()), before + 1));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn stand_in_cudnn_leaves_a_shape_that_it_has_no_plan_for_to_burn() {
    let (driver, _) = fresh_gpu(1024 * MIB);
    let gpu = gantrain_device::gpu::testing::gpu_without_tf32();
    driver.set(Field::CudnnMode, CudnnMode::HasNoPlans as u64);
    let before = [Field::Convolutions, Field::Launches].map(|field| driver.get(field));
    three_passes(&gpu).unwrap();
    assert!(
        driver.get(Field::Convolutions) == before[0] && driver.get(Field::Launches) > before[1]
    );
}
