//! Layers. Those that a discriminator may use carry a tangent beside their activation, so that a
//! network is written once and also serves its gradient penalty.

mod activation;
mod chain;
mod conv;
mod init;
mod loss;
mod math;
mod norm;
mod resample;
mod spectral;
mod stddev;

pub use activation::{dropout, gelu, leaky_relu, sigmoid, silu, tanh};
pub use chain::Chain;
pub use conv::{Conv, Scaling};
pub use init::{InitName, Initializer};
pub use loss::{cross_entropy, mean_absolute_error, mean_error, sample_means, squared_norms, term};
pub use math::{add, channels, concat_channels, global_mean, mix, reshape, scale_samples, sqrt};
pub use norm::{Norm, NormKind, SamplingStatistics, pixel_norm, restyle};
pub use resample::{downsample, fade, resize_canvas, smooth_downsample, subsample, upsample};
pub use spectral::{SpectralNorms, Spectrum};
pub use stddev::MinibatchStddev;
