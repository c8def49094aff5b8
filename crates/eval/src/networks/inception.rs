//! Inception v3 up to its last pooling, as the 2015 TensorFlow graph behind every published FID has it.

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_device::burn_tensor::Tensor;
use gantrain_device::burn_tensor::module::{avg_pool2d, max_pool2d};
use gantrain_device::burn_tensor::ops::{AvgPoolOptions, MaxPoolOptions};
use gantrain_device::{self as device, Axis, ConvConfig, Device, RawTensor, meter};
use gantrain_engine::{Pass, Tape, Variable};
use gantrain_fit::INCEPTION;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_weights::WeightFile;

use super::resampled;
use crate::pipeline::Runner;

const SIDE: usize = 299;
const WIDEST: usize = 4096;
const NORM_EPSILON: f64 = 1e-3;

#[derive(Clone)]
enum Step {
    /// The name of its weights, its kernel's height and width, and whether it pads or strides.
    Conv(String, [usize; 2], Reach),
    Max(Reach),
    Mean,
    /// Parallel branches on one input, whose outputs are concatenated along the channels.
    Branches(Vec<Vec<Step>>),
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Same,
    Valid,
    Halving,
}

fn architecture() -> Vec<Step> {
    use Reach::{Halving, Same, Valid};
    use Step::{Branches, Conv, Max, Mean};
    let stem = |name: &str, side, reach| Conv(format!("Conv2d_{name}"), [side; 2], reach);
    let mut steps = vec![
        stem("1a_3x3", 3, Halving),
        stem("2a_3x3", 3, Valid),
        stem("2b_3x3", 3, Same),
        Max(Halving),
        stem("3b_1x1", 1, Same),
        stem("4a_3x3", 3, Valid),
        Max(Halving),
    ];
    for block in ["5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c"] {
        let conv =
            |name: &str, kernel, reach| Conv(format!("Mixed_{block}.branch{name}"), kernel, reach);
        let one = |name: &str| conv(name, [1, 1], Same);
        let row = |name: &str, kernels: &[[usize; 2]]| {
            Vec::from_iter(
                (1..)
                    .zip(kernels)
                    .map(|(place, &kernel)| conv(&format!("{name}_{place}"), kernel, Same)),
            )
        };
        let then = |mut steps: Vec<Step>, last: Step| {
            steps.push(last);
            steps
        };
        let fork = |name: &str| {
            Branches(vec![
                vec![conv(&format!("{name}a"), [1, 3], Same)],
                vec![conv(&format!("{name}b"), [3, 1], Same)],
            ])
        };
        let plain = vec![one("1x1")];
        let pooled = vec![if block == "7c" { Max(Same) } else { Mean }, one("_pool")];
        steps.push(Branches(match block {
            "5b" | "5c" | "5d" => vec![
                plain,
                row("5x5", &[[1, 1], [5, 5]]),
                row("3x3dbl", &[[1, 1], [3, 3], [3, 3]]),
                pooled,
            ],
            "6a" => vec![
                vec![conv("3x3", [3, 3], Halving)],
                then(row("3x3dbl", &[[1, 1], [3, 3]]), conv("3x3dbl_3", [3, 3], Halving)),
                vec![Max(Halving)],
            ],
            "7a" => vec![
                vec![one("3x3_1"), conv("3x3_2", [3, 3], Halving)],
                then(row("7x7x3", &[[1, 1], [1, 7], [7, 1]]), conv("7x7x3_4", [3, 3], Halving)),
                vec![Max(Halving)],
            ],
            "7b" | "7c" => vec![
                plain,
                vec![one("3x3_1"), fork("3x3_2")],
                then(row("3x3dbl", &[[1, 1], [3, 3]]), fork("3x3dbl_3")),
                pooled,
            ],
            _ => vec![
                plain,
                row("7x7", &[[1, 1], [1, 7], [7, 1]]),
                row("7x7dbl", &[[1, 1], [7, 1], [1, 7], [7, 1], [1, 7]]),
                pooled,
            ],
        }));
    }
    steps
}

/// Takes a convolution's name, input channels and kernel size, and returns its output channels.
type Visitor<'v> = &'v mut dyn FnMut(&str, usize, [usize; 2]) -> Result<usize>;

/// Visits every convolution in order, and returns the number of features.
pub(super) fn walk(visit: Visitor) -> Result<usize> {
    fn through(steps: &[Step], channels: usize, visit: Visitor) -> Result<usize> {
        steps.iter().try_fold(channels, |channels, step| match step {
            Step::Conv(name, kernel, _) => visit(name, channels, *kernel),
            Step::Branches(branches) => {
                branches.iter().map(|branch| through(branch, channels, visit)).sum()
            }
            Step::Max(_) | Step::Mean => Ok(channels),
        })
    }
    through(&architecture(), 3, visit)
}

/// A convolution's output channels, which are whatever the file has.
pub(super) fn outputs_of(
    file: &WeightFile,
    name: &str,
    inputs: usize,
    [height, width]: [usize; 2],
) -> Result<usize> {
    match file.tensors.get(&format!("{name}.conv.weight")).map(|entry| &entry.shape[..]) {
        Some(&[outputs, ref rest @ ..])
            if (1..=WIDEST).contains(&outputs) && rest == [inputs, height, width] =>
        {
            Ok(outputs)
        }
        _ => Err(bad_input!(
            "{} is not pytorch-fid's Inception network: `{name}.conv.weight` is missing or misshapen",
            file.path.display()
        )),
    }
}

pub struct Inception {
    steps: Vec<Step>,
    /// Weight and bias, with the batch norm folded in.
    convs: BTreeMap<String, [RawTensor; 2]>,
    features: usize,
}

impl Inception {
    pub fn load(file: &WeightFile, device: &Device) -> Result<Self> {
        // Reserve all the weights at once, so that an out-of-memory error gives their total.
        let mut bytes = 0;
        walk(&mut |name, inputs, kernel| {
            let outputs = outputs_of(file, name, inputs, kernel)?;
            bytes += (size_of::<f32>() * outputs * inputs * kernel[0] * kernel[1]) as u64;
            Ok(outputs)
        })?;
        device.reserve_on_device(bytes)?;
        let mut convs = BTreeMap::new();
        let features = walk(&mut |name, inputs, kernel @ [height, width]| {
            let outputs = outputs_of(file, name, inputs, kernel)?;
            let weight = file.values(
                &format!("{name}.conv.weight"),
                &[outputs, inputs, height, width],
                device,
            )?;
            let norm = |part: &str| file.values(&format!("{name}.bn.{part}"), &[outputs], device);
            let gain = norm("weight")?;
            let shift = norm("bias")?;
            let mean = norm("running_mean")?;
            let variance = norm("running_var")?;
            let scales = Vec::from_iter((0..outputs).map(|output| {
                gain.at(output) / (variance.at(output).max(0.0) + NORM_EPSILON).sqrt()
            }));
            let taps = height * width;
            let len = inputs * height * width;
            let folded = match height == width {
                true => device.tensor_from_fn([outputs, inputs, height, width], |output, index| {
                    weight.at(output * len + index) * scales[output]
                }),
                false => device.tensor_from_fn([outputs, len, 1, 1], |output, index| {
                    weight.at(output * len + index % inputs * taps + index / inputs)
                        * scales[output]
                }),
            }?;
            let bias = device.tensor_from_fn([1, outputs, 1, 1], |_, output| {
                shift.at(output) - mean.at(output) * scales[output]
            })?;
            convs.insert(name.to_owned(), [folded, bias]);
            Ok(outputs)
        })?;
        device.verify(&Vec::from_iter(convs.values().flatten()))?;
        Ok(Self { steps: architecture(), convs, features })
    }

    pub fn features(&self) -> usize {
        self.features
    }

    /// The features of each image, concatenated.
    pub fn describe(&self, runner: &mut Runner, batch: &[ChwImage]) -> Result<Vec<f32>> {
        let len = batch.len() * self.features;
        runner.retry("holding the pictures' features", |device| {
            Ok(device.reserve_on_host(meter::footprint(4 * len))?)
        })?;
        let features = RefCell::new(Vec::with_capacity(len));
        let pixels: Vec<_> = runner.retry("holding the pictures", |device| {
            batch.iter().map(|image| Ok(image.read(0..image.elements(), device)?)).collect()
        })?;
        runner.run(batch.len(), &|attempt| {
            let mut features = features.borrow_mut();
            features.clear();
            attempt.pass(INCEPTION, |pass| {
                pass.accumulate(&mut |Pass { tape, .. }| {
                    let pixel = |sample: usize, index| {
                        resampled(batch[sample].dims, &pixels[sample], SIDE, index)
                    };
                    let images = tape.input([3, SIDE, SIDE], &pixel)?;
                    let maps = self.forward(tape, &self.steps, images)?;
                    let pooled = tape.spatial_means(maps)?;
                    tape.to_host(&pooled, &mut |value| features.push(value as f32))
                })
            })
        })?;
        Ok(features.into_inner())
    }

    fn forward(&self, tape: &mut Tape, steps: &[Step], x: Variable) -> device::Result<Variable> {
        steps.iter().try_fold(x, |x, step| match step {
            &Step::Conv(ref name, kernel, reach) => {
                let (x, side) = if kernel[0] == kernel[1] {
                    (x, kernel[0])
                } else {
                    (unfold(tape, x, kernel)?, 1)
                };
                let [weight, bias] =
                    self.convs[name].each_ref().map(|tensor| tape.constant(tensor));
                let config = ConvConfig::zeros(reach.stride(), reach.padding(side));
                let y = tape.conv(x, weight, Some(bias), config, 1.0)?;
                tape.leaky_relu(y, 0.0)
            }
            &Step::Max(reach) => {
                let [samples, channels, height, width] = x.dims();
                let [height, width] = [height, width]
                    .map(|side| (side + 2 * reach.padding(3) - 3) / reach.stride() + 1);
                tape.custom_op(
                    [x],
                    [samples, channels, height, width],
                    move |[x]: [Tensor<4>; 1]| {
                        max_pool2d(
                            x,
                            MaxPoolOptions::new([3; 2])
                                .with_stride([reach.stride(); 2])
                                .with_padding([reach.padding(3); 2]),
                        )
                    },
                )
            }
            Step::Mean => {
                let dims = x.dims();
                tape.custom_op([x], dims, |[x]: [Tensor<4>; 1]| {
                    avg_pool2d(
                        x,
                        AvgPoolOptions::new([3; 2])
                            .with_stride([1; 2])
                            .with_padding([1; 2])
                            .with_count_include_pad(false),
                    )
                })
            }
            Step::Branches(branches) => {
                let first = self.forward(tape, &branches[0], x.clone())?;
                branches[1..].iter().try_fold(first, |joined, branch| {
                    let y = self.forward(tape, branch, x.clone())?;
                    tape.cat(Axis::Channels, joined, y)
                })
            }
        })
    }
}

impl Reach {
    fn stride(self) -> usize {
        if self == Self::Halving { 2 } else { 1 }
    }

    fn padding(self, side: usize) -> usize {
        if self == Self::Same { side / 2 } else { 0 }
    }
}

/// Stacks the shifts that a kernel of one row or column covers, which makes it a 1×1 convolution.
fn unfold(tape: &mut Tape, x: Variable, kernel: [usize; 2]) -> device::Result<Variable> {
    let dims @ [samples, channels, height, width] = x.dims();
    let taps = kernel[0] * kernel[1];
    let axis = if kernel[0] > 1 { 2 } else { 3 };
    tape.custom_op([x], [samples, taps * channels, height, width], move |[x]: [Tensor<4>; 1]| {
        let margin = x.clone().narrow(axis, 0, taps / 2).zeros_like();
        let padded = Tensor::cat(vec![margin.clone(), x, margin], axis);
        Tensor::cat((0..taps).map(|tap| padded.clone().narrow(axis, tap, dims[axis])).collect(), 1)
    })
}
