//! The arguments of the kernels, which GPU backends share.

use gantrain_host::Half;

use crate::Function;

/// NCHW: samples, channels, height and width. Anything of lower rank is padded with ones.
pub type Dims = [usize; 4];

/// How a square kernel moves over a padded image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConvConfig {
    pub stride: usize,
    pub padding: usize,
    /// Pads by reflection instead of with zeros.
    pub reflects: bool,
    /// The format that the operands are rounded to.
    pub half: Option<Half>,
}

impl ConvConfig {
    pub const fn zeros(stride: usize, padding: usize) -> Self {
        Self { stride, padding, reflects: false, half: None }
    }

    pub const fn reflecting(stride: usize, padding: usize) -> Self {
        Self { stride, padding, reflects: true, half: None }
    }
}

/// Where an index beyond the ends of `0..len` lands when it is reflected, without repeating the
/// edge.
pub fn reflect(place: isize, len: usize) -> usize {
    let period = (2 * len - 2).max(1);
    let place = place.unsigned_abs();
    // Dividing is slow, and seldom needed.
    let place = if place < period { place } else { place % period };
    place.min(period - place)
}

/// Makes each pixel of an image of `size` the mean of a square of the input, reflecting at the
/// edges. That covers padding, cropping, subsampling and overlapping pools.
#[derive(Clone, Copy, Debug)]
pub struct Resampling {
    pub size: [usize; 2],
    pub stride: usize,
    /// The side of the square.
    pub taps: usize,
    /// How far above and to the left of the input the first square starts.
    pub margin: usize,
}

impl Resampling {
    pub fn output(self, [samples, channels, ..]: Dims) -> Dims {
        [samples, channels, self.size[0], self.size[1]]
    }

    /// The input row or column, out of `len`, that a tap of an output one reads.
    pub fn source(self, place: usize, tap: usize, len: usize) -> usize {
        reflect((place * self.stride + tap) as isize - self.margin as isize, len)
    }

    pub fn factor(self) -> f64 {
        ((self.taps * self.taps) as f64).recip()
    }
}

/// An elementwise op.
#[derive(Clone, Copy, Debug)]
pub enum UnaryOp {
    Abs,
    /// Its backward takes the output, where the others take the input.
    Sigmoid,
    Silu,
    Square,
    Tanh,
    Function(Function),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Samples = 0,
    Channels = 1,
    Rows = 2,
    Columns = 3,
}

/// `(x − center) · scale + shift`, with a scalar for each feature map.
#[derive(Clone, Copy)]
pub struct Affine<T> {
    pub center: Option<T>,
    pub scale: Option<T>,
    pub shift: Option<T>,
}

impl<T> Affine<T> {
    pub fn scale(scale: T) -> Self {
        Self { center: None, scale: Some(scale), shift: None }
    }

    pub fn shift(shift: T) -> Self {
        Self { center: None, scale: None, shift: Some(shift) }
    }

    pub fn map<'s, U>(&'s self, mut change: impl FnMut(&'s T) -> U) -> Affine<U> {
        let [center, scale, shift] =
            [&self.center, &self.scale, &self.shift].map(|part| part.as_ref().map(&mut change));
        Affine { center, scale, shift }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConvShape {
    pub input: Dims,
    pub weight: Dims,
    pub config: ConvConfig,
}

impl ConvShape {
    pub fn output(self) -> Dims {
        let [samples, inputs, height, width] = self.input;
        let [outputs, expected, kernel, kernel_width] = self.weight;
        assert_eq!((inputs, kernel), (expected, kernel_width), "{self:?}");
        let output =
            |side: usize| (side + 2 * self.config.padding - kernel) / self.config.stride + 1;
        [samples, outputs, output(height), output(width)]
    }

    /// A reflecting convolution, as a padding and then a convolution that has none.
    pub fn without_reflection(self) -> Option<(Resampling, Self)> {
        let [.., height, width] = self.input;
        let margin = self.config.padding;
        let size = [height, width].map(|side| side + 2 * margin);
        let padding = Resampling { size, stride: 1, taps: 1, margin };
        let config = ConvConfig { padding: 0, reflects: false, ..self.config };
        let plain = Self { input: padding.output(self.input), config, ..self };
        self.config.reflects.then_some((padding, plain))
    }
}

/// The two numbers that an Adam step comes down to, after bias correction.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    pub rate: f64,
    pub epsilon: f64,
}

/// Everything that Adam does to a weight and its moments, given the gradient.
#[derive(Clone, Copy, Debug)]
pub struct AdamRule {
    pub gradient_scale: f64,
    pub weight_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub step: AdamStep,
}
