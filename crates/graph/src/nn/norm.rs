//! Normalization layers.
//!
//! Batch norm stays exact in a split batch because only its statistics couple samples. Each sample
//! gives a few numbers for each channel, and only those are averaged over the whole batch.

use super::{Module, VarBuilder};
use crate::ir::{Op, spatial_variance};
use crate::step::running_mean;
use crate::{Init, Tensor, trace};

const EPSILON: f64 = 1e-5;
/// The share of a running statistic that one forward leaves.
const DECAY: f64 = 0.9;

/// `nn.BatchNorm2d`. Training uses the statistics of the whole batch, and sampling the running ones.
pub struct BatchNorm {
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    samples_per_image: bool,
}

/// A batch norm whose scale starts at 1.
#[track_caller]
pub fn batch_norm(channels: usize, vb: VarBuilder) -> BatchNorm {
    BatchNorm::new(channels, Init::Constant(1.0), vb)
}

impl BatchNorm {
    /// A batch norm whose scale starts as `scale` says.
    #[track_caller]
    pub fn new(channels: usize, scale: Init, vb: VarBuilder) -> Self {
        Self {
            weight: vb.get(&[channels], "weight", scale),
            bias: vb.get(&[channels], "bias", Init::Constant(0.0)),
            running_mean: vb.buffer(&[channels], "running_mean", Init::Constant(0.0)),
            running_var: vb.buffer(&[channels], "running_var", Init::Constant(1.0)),
            samples_per_image: false,
        }
    }

    /// Whether sampling uses each image's own statistics, as training mode does at a batch of 1.
    #[doc(hidden)]
    pub fn samples_per_image(self, samples_per_image: bool) -> Self {
        Self { samples_per_image, ..self }
    }
}

impl Module for BatchNorm {
    fn forward(&self, x: &Tensor) -> Tensor {
        if let Op::Param(weight) = &self.weight.0.op {
            let channels = weight.dims[1];
            let name = &weight.name;
            assert!(x.shape()[0] == channels, "`{name}` takes {channels} channels, and got {x:?}");
        }
        let [mean, variance] = if trace::is_training() {
            let mean = x.spatial_mean().batch_mean();
            let variance = spatial_variance(x, &mean).batch_mean();
            running_mean(&self.running_mean, &mean, DECAY, None);
            running_mean(&self.running_var, &variance, DECAY, Some(x.0.elements() / x.shape()[0]));
            [mean, variance]
        } else if self.samples_per_image {
            statistics(x)
        } else {
            [self.running_mean.clone(), self.running_var.clone()]
        };
        let inputs = [&mean, &variance, &self.weight, &self.bias];
        x.combine(Op::Normalize { epsilon: EPSILON }, &inputs, x.0.dims)
    }
}

/// `nn.InstanceNorm2d`, without a scale or shift.
pub fn instance_norm(x: &Tensor) -> Tensor {
    let [mean, variance] = statistics(x);
    x.combine(Op::Normalize { epsilon: EPSILON }, &[&mean, &variance], x.0.dims)
}

/// Gives each channel the deviation `scale` and the mean `shift`. Unlike [`instance_norm`], it
/// divides by the unbiased deviation, with epsilon outside the root.
#[doc(hidden)]
#[track_caller]
pub fn adain(x: &Tensor, scale: &Tensor, shift: &Tensor) -> Tensor {
    for part in [scale, shift] {
        assert!(x.is_per_channel(part), "`adain` cannot apply {part:?} to {x:?}");
    }
    let [mean, variance] = statistics(x);
    x.combine(Op::AdaIn, &[&mean, &variance, scale, shift], x.0.dims)
}

/// Divides each pixel by the root of `epsilon` plus its mean square over the channels.
pub fn pixel_norm(x: &Tensor, epsilon: f64) -> Tensor {
    x.map(Op::PixelNorm { epsilon })
}

fn statistics(x: &Tensor) -> [Tensor; 2] {
    let mean = x.spatial_mean();
    let variance = spatial_variance(x, &mean);
    [mean, variance]
}

/// PGGAN's minibatch standard deviation. It appends one channel that says how varied the batch is.
#[derive(Clone, Copy)]
pub struct MinibatchStddev {
    group_size: Option<usize>,
    per_pixel: bool,
}

impl MinibatchStddev {
    /// Takes the deviation over groups of at most this many samples, or else over the whole batch.
    #[track_caller]
    pub fn new(group_size: Option<usize>) -> Self {
        assert!(group_size != Some(0), "a group of minibatch stddev holds at least one sample");
        Self { group_size, per_pixel: false }
    }

    /// Sets whether the layer gives a map, instead of one number for each group.
    #[doc(hidden)]
    pub fn per_pixel(self, per_pixel: bool) -> Self {
        Self { per_pixel, ..self }
    }

    /// Whether a batch of this size falls into whole groups, as it must.
    pub fn accepts(self, batch_size: usize) -> bool {
        self.group_size.is_none_or(|size| batch_size.is_multiple_of(size.min(batch_size)))
    }
}

impl Module for MinibatchStddev {
    fn forward(&self, x: &Tensor) -> Tensor {
        assert!(!x.0.is_shared, "minibatch stddev got {x:?}, which has no batch axis");
        let [rows, _, height, width] = x.0.dims;
        let op = Op::MinibatchStddev { group_size: self.group_size, per_pixel: self.per_pixel };
        Tensor::cat(&[x, &x.map_to(op, [rows, 1, height, width])], 1)
    }
}
