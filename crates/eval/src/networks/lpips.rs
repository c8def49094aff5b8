//! LPIPS 0.1 on VGG-16 (Zhang et al., 2018), with the weights' names of torchvision and timm.

use std::rc::Rc;

use anyhow::Result;
use gantrain_data::ChwImage;
use gantrain_fit::LPIPS;
use gantrain_graph::Tensor;
use gantrain_graph::nn::{Conv2d, Module, VarBuilder, conv2d, pixel_norm};
use gantrain_host::error::bad_input;
use gantrain_host::{HostMemory, pixel_value, shade};
use gantrain_recipe::image_tensor;
use gantrain_weights::WeightFile;

use super::{Loaded, params_of, resampled, standardized};
use crate::pipeline::Runner;

/// No recipe's weight starts with this.
const PREFIX: &str = ":vgg";
/// The convolutions of each block, and the channels that are compared after its last.
const BLOCKS: [(&[usize], usize); 5] = [
    (&[0, 2], 64),
    (&[5, 7], 128),
    (&[10, 12, 14], 256),
    (&[17, 19, 21], 512),
    (&[24, 26, 28], 512),
];
const CHANNEL_WEIGHTS: &[u8; 4 * 1472] = include_bytes!("../../lpips/vgg.f32");
const SMALLEST_SIDE: usize = 16;
const WIDEST: usize = 512;
const LEAST_SQUARE: f64 = 1e-20;
/// What LoFGAN's script resizes to.
const FEW_SHOT_SIDE: usize = 32;
const FEW_SHOT_BATCH: usize = 8;

pub struct Lpips {
    file: WeightFile,
    blocks: Vec<Vec<Conv2d>>,
}

impl Lpips {
    /// The layers that are not compared may have any width, as far as the file is concerned.
    pub fn new(file: WeightFile) -> Result<Self> {
        let vb = VarBuilder::new().pp(PREFIX);
        let mut inputs = 3;
        let mut blocks = Vec::new();
        for (layers, compared) in BLOCKS {
            let mut block = Vec::new();
            for layer in layers {
                let name = format!("features.{layer}");
                let shape =
                    |part| file.tensors.get(&format!("{name}.{part}")).map(|own| &own.shape[..]);
                let outputs = match shape("bias") {
                    Some(&[outputs @ 1..=WIDEST]) if layers.last() != Some(layer) => outputs,
                    _ => compared,
                };
                if (shape("weight"), shape("bias"))
                    != (Some(&[outputs, inputs, 3, 3]), Some(&[outputs]))
                {
                    return Err(bad_input!(
                        "{} is not VGG-16: `{name}` is missing or misshapen. Set `eval.vgg` to timm/vgg16.tv_in1k, or to torchvision's vgg16-397923af.pth",
                        file.path.display()
                    ));
                }
                block.push(conv2d(inputs, outputs, 3).padding(1).build(vb.pp(name)));
                inputs = outputs;
            }
            blocks.push(block);
        }
        Ok(Self { file, blocks })
    }

    pub(super) fn load(&self, loaded: &mut Loaded) -> Result<()> {
        let blank = Tensor::from_fn([3, SMALLEST_SIDE, SMALLEST_SIDE], |_, _| 0.0);
        params_of(&self.embed([blank], &|[own]| own)).iter().try_for_each(|param| {
            loaded.add(param, &self.file, &param.name[PREFIX.len() + 1..], &|stored, at| stored(at))
        })
    }

    /// Calls `compare` after each block, with features whose mean squared distance over the pixels
    /// is that block's share of LPIPS.
    fn embed<const N: usize>(
        &self,
        images: [Tensor; N],
        compare: &dyn Fn([Tensor; N]) -> Tensor,
    ) -> Vec<Tensor> {
        let mut maps = images.each_ref().map(standardized);
        let mut weights = CHANNEL_WEIGHTS.as_chunks().0;
        let mut results = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            maps = maps.map(|x| {
                let x = if index > 0 { max_pool2x(&x) } else { x };
                block.iter().fold(x, |x, conv| conv.forward(&x).relu())
            });
            let channels = BLOCKS[index].1;
            let own = weights.split_off(..channels).expect("there is a weight for each channel");
            let roots = Tensor::from_fn([channels, 1, 1], move |_, channel| {
                (f64::from(f32::from_le_bytes(own[channel])) / channels as f64).sqrt()
            });
            let unit = |x: &Tensor| pixel_norm(x, LEAST_SQUARE / channels as f64) * &roots;
            results.push(compare(maps.each_ref().map(unit)));
        }
        results
    }

    pub fn distance(&self, runner: &mut Runner, pair: [&ChwImage; 2]) -> Result<f64> {
        let [channels, height, width] = pair[0].dims;
        if height.min(width) < SMALLEST_SIDE {
            return Err(bad_input!(
                "LPIPS needs pictures of at least {SMALLEST_SIDE} px a side, and one is {width}x{height}; leave out lpips"
            ));
        }
        let in_colour = |image: &ChwImage| {
            let image = image_tensor(image);
            let [red, green, blue] =
                [0, 1, 2].map(|own| own.min(channels - 1)).map(|own| image.narrow(1, own..own + 1));
            Tensor::cat(&[&red, &green, &blue], 1)
        };
        let shares = || self.embed(pair.map(in_colour), &|[a, b]| (a - b).square().spatial_mean());
        Ok(runner.infer(LPIPS, 1, &shares)?.iter().flatten().copied().map(f64::from).sum())
    }
}

/// An odd last row or column is left out.
fn max_pool2x(x: &Tensor) -> Tensor {
    let larger = |a: Tensor, b: Tensor| (a - &b).relu() + b;
    let [_, height, width] = x.shape().map(|side| side / 2 * 2);
    let across = larger(x.narrow(3, 0..width - 1), x.narrow(3, 1..width));
    let [upper, lower] = [0, 1].map(|top| across.narrow(2, top..top + height - 1).subsample(2));
    larger(upper, lower)
}

/// The mean LPIPS between all pairs of some images, as LoFGAN's script has it. That is twice the
/// variance of their features, so no pair needs a pass of its own.
pub struct Diversity<'l> {
    network: &'l Lpips,
    waiting: Vec<Vec<f32>>,
    count: usize,
    sums: Vec<f64>,
    squares: f64,
}

impl<'l> Diversity<'l> {
    pub fn new(network: &'l Lpips) -> Self {
        Self { network, waiting: Vec::new(), count: 0, sums: Vec::new(), squares: 0.0 }
    }

    pub fn add(&mut self, runner: &mut Runner, image: &ChwImage) -> Result<()> {
        self.waiting.push(runner.retry("resizing the pictures", |device| {
            let pixels = image.read(0..image.elements(), device)?;
            let value = |index| {
                let small = resampled(image.dims, &pixels, FEW_SHOT_SIDE, index);
                let small = if image.is_float { small } else { pixel_value(shade(small + 1e-6)) };
                // The script asks LPIPS to rescale from [0, 1], and the published figures include that.
                (2.0 * small - 1.0) as f32
            };
            Ok((0..3 * FEW_SHOT_SIDE * FEW_SHOT_SIDE).map(value).collect())
        })?);
        if self.waiting.len() == FEW_SHOT_BATCH { self.flush(runner) } else { Ok(()) }
    }

    pub fn finish(mut self, runner: &mut Runner) -> Result<f64> {
        self.flush(runner)?;
        let count = self.count as f64;
        let of_mean = self.sums.iter().map(|sum| sum * sum).sum::<f64>() / count;
        Ok((2.0 * (self.squares - of_mean) / (count - 1.0)).max(0.0))
    }

    fn flush(&mut self, runner: &mut Runner) -> Result<()> {
        let images = Rc::new(std::mem::take(&mut self.waiting));
        if images.is_empty() {
            return Ok(());
        }
        let embed = || {
            let images = images.clone();
            let pixel = move |sample: usize, index: usize| f64::from(images[sample][index]);
            let batch = Tensor::from_fn([3, FEW_SHOT_SIDE, FEW_SHOT_SIDE], pixel);
            self.network.embed([batch], &|[own]| &own / own.shape()[1] as f64)
        };
        let blocks = runner.infer(LPIPS, images.len(), &embed)?;
        let len = blocks.iter().map(Vec::len).sum::<usize>() / images.len();
        let new = (size_of::<f64>() * (len - self.sums.len())) as u64;
        runner
            .retry("holding the pictures' features", |device| Ok(device.reserve_on_host(new)?))?;
        self.sums.resize(len, 0.0);
        for sample in 0..images.len() {
            let own = blocks.iter().flat_map(|block| {
                let len = block.len() / images.len();
                &block[sample * len..][..len]
            });
            for (sum, &value) in self.sums.iter_mut().zip(own) {
                *sum += f64::from(value);
                self.squares += f64::from(value).powi(2);
            }
        }
        self.count += images.len();
        Ok(())
    }
}
