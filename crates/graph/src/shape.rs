//! Changes of shape and of resolution.

use std::ops::Range;

use gantrain_kernels::{warp_filter, warp_output};

use crate::ir::{Axis, Dims, Fir, Op, Resampling};
use crate::{Tensor, trace};

impl Tensor {
    /// The same values in another shape.
    #[track_caller]
    pub fn reshape(&self, [channels, height, width]: [usize; 3]) -> Self {
        self.reshape_all([self.0.dims[0], channels, height, width])
    }

    /// The same values as a vector.
    pub fn flatten(&self) -> Self {
        self.reshape([self.shape().iter().product(), 1, 1])
    }

    /// Makes `count` images of each sample's channels, which layers then treat as a larger batch.
    /// They still belong to one sample, and losses average over them.
    #[track_caller]
    pub fn channels_to_batch(&self, count: usize) -> Self {
        let [rows, channels, height, width] = self.0.dims;
        let divides = count > 0 && channels.is_multiple_of(count);
        assert!(divides, "`channels_to_batch` cannot make {count} images of {self:?}");
        self.reshape_all([rows * count, channels / count, height, width])
    }

    /// The reverse of [`Self::channels_to_batch`].
    pub fn batch_to_channels(&self) -> Self {
        let [rows, channels, height, width] = self.0.dims;
        self.reshape_all([1, rows * channels, height, width])
    }

    /// Swaps rows and columns.
    pub fn transpose(&self) -> Self {
        let [rows, channels, height, width] = self.0.dims;
        self.map_to(Op::Transpose, [rows, channels, width, height])
    }

    /// Repeats the dimensions of size 1, to reach this shape.
    #[track_caller]
    pub fn expand(&self, shape @ [channels, height, width]: [usize; 3]) -> Self {
        let fits = self.shape().iter().zip(shape).all(|(&own, size)| own == 1 || own == size);
        assert!(fits, "`expand` cannot make {shape:?} of {self:?}");
        self.broadcast_to([self.0.dims[0], channels, height, width], self.0.is_shared)
    }

    /// A range of one dimension.
    #[track_caller]
    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Self {
        let axis = self.axis("narrow", dim);
        let mut dims = self.0.dims;
        let fits = !range.is_empty() && range.end <= dims[dim];
        assert!(fits, "`narrow` cannot take {range:?} of dimension {dim} of {self:?}");
        dims[dim] = range.len();
        // A part of a fused projection, as in attention, needs only that part of the weight.
        if let (Op::Conv { config, scale, is_transposed: false }, [_, weight], 1) =
            (&self.0.op, &self.0.inputs[..], dim)
            && matches!(weight.0.op, Op::Param(_))
            && trace::is_current(self)
        {
            let op = Op::Conv { config: *config, scale: *scale, is_transposed: false };
            return self.bypass()[0].combine(op, &[&weight.narrow(0, range)], dims);
        }
        self.map_to(Op::Narrow(axis, range), dims)
    }

    /// Joins tensors along one dimension. A weight among them is repeated for each sample.
    #[track_caller]
    pub fn cat(tensors: &[&Self], dim: usize) -> Self {
        let (&first, rest) = tensors.split_first().expect("`cat` needs at least one tensor");
        let mut joined = first.clone();
        for &next in rest {
            let [a, b] = [joined.batched_like(next), next.batched_like(&joined)];
            let matches = (0..4).all(|other| other == dim || a.0.dims[other] == b.0.dims[other]);
            let axis = a.axis("cat", dim);
            assert!(
                matches && a.0.is_shared == b.0.is_shared,
                "`cat` cannot join {joined:?} and {next:?} along dimension {dim}"
            );
            let mut dims = a.0.dims;
            dims[dim] += b.0.dims[dim];
            joined = a.combine(Op::Cat(axis), &[&b], dims);
        }
        joined
    }

    /// Doubles the height and width by repeating pixels.
    pub fn upsample2x(&self) -> Self {
        let [rows, channels, height, width] = self.0.dims;
        self.map_to(Op::Upsample2x, [rows, channels, 2 * height, 2 * width])
    }

    /// Halves the height and width by averaging.
    #[track_caller]
    pub fn avg_pool2x(&self) -> Self {
        let [rows, channels, height, width] = self.0.dims;
        assert!(height % 2 == 0 && width % 2 == 0, "`avg_pool2x` cannot halve {self:?}");
        self.map_to(Op::AvgPool2x, [rows, channels, height / 2, width / 2])
    }

    /// Averages squares of side `kernel`, after padding by reflection.
    #[track_caller]
    pub fn avg_pool2d(&self, kernel: usize, stride: usize, padding: usize) -> Self {
        let [_, height, width] = self.shape();
        let fits = stride > 0 && (1..=height.min(width) + 2 * padding).contains(&kernel);
        assert!(fits, "`avg_pool2d` cannot move a kernel of {kernel} by {stride} over {self:?}");
        let size = [height, width].map(|side| (side + 2 * padding - kernel) / stride + 1);
        self.resample(Resampling { size, stride, taps: kernel, margin: padding })
    }

    /// Keeps the first pixel of each square of side `stride`.
    #[track_caller]
    pub fn subsample(&self, stride: usize) -> Self {
        self.avg_pool2d(1, stride, 0)
    }

    /// Crops the bottom and the right to this height and width, or pads them by reflection.
    pub fn crop_or_pad(&self, size: [usize; 2]) -> Self {
        if self.shape()[1..] == size {
            return self.clone();
        }
        self.resample(Resampling { size, stride: 1, taps: 1, margin: 0 })
    }

    /// On both axes: puts `up − 1` zeros after each pixel, pads with so many zeros before and after,
    /// correlates with up to 12 taps, and keeps every `down`th pixel. A negative padding crops.
    #[track_caller]
    pub fn upfirdn2d(
        &self,
        taps: &[f64],
        up: usize,
        down: usize,
        [before, after]: [isize; 2],
    ) -> Self {
        let ([_, height, width], len) = (self.shape(), taps.len());
        assert!(
            (1..=Fir::MOST_TAPS).contains(&len) && up > 0 && down > 0,
            "`upfirdn2d` takes 1 to {} taps, and rates of at least 1",
            Fir::MOST_TAPS
        );
        let room = |side: usize| (side * up).checked_add_signed(before + after - len as isize);
        let [Some(rows), Some(columns)] = [height, width].map(room) else {
            panic!("`upfirdn2d` has {len} taps, which are too many for {self:?}")
        };
        let taps = std::array::from_fn(|at| taps.get(at).copied().unwrap_or(0.0));
        let size = [rows, columns].map(|room| room / down + 1);
        let fir = Fir { taps, len, up, down, padding: [before; 2], size };
        self.map_to(Op::Filter(fir.into()), fir.output(self.0.dims))
    }

    /// `affine_grid` and `grid_sample` with reflection padding, antialiased as in StyleGAN2-ADA: the
    /// image is read at twice its rate, between two wavelet filters.
    ///
    /// Each sample has a `[1, 2, 3]` matrix, which gets no gradient. It takes `(x, y, 1)` in the
    /// result to a place in the input, in pixels right of and below the centre.
    #[track_caller]
    pub fn warp_affine(&self, matrices: &Self) -> Self {
        let fits = matrices.0.dims == [self.0.dims[0], 1, 2, 3]
            && !matrices.0.is_shared
            && !self.0.is_shared;
        assert!(
            fits,
            "`warp_affine` needs a [1, 2, 3] matrix for each sample of {self:?}, and got {matrices:?}"
        );
        let doubled = self.combine(Op::Warp, &[&matrices.detach()], warp_output(self.0.dims));
        doubled.upfirdn2d(&warp_filter(), 1, 2, [-1; 2])
    }

    fn resample(&self, resampling: Resampling) -> Self {
        self.map_to(Op::Resample(resampling), resampling.output(self.0.dims))
    }

    #[track_caller]
    pub(crate) fn reshape_all(&self, dims: Dims) -> Self {
        let fits = dims.iter().product::<usize>() == self.0.elements();
        assert!(fits, "{self:?} cannot be reshaped to {:?}", &dims[1..]);
        if dims == self.0.dims { self.clone() } else { self.map_to(Op::Reshape, dims) }
    }

    pub(crate) fn batched_like(&self, other: &Self) -> Self {
        match self.0.dims {
            [1, channels, height, width] if self.0.is_shared && !other.0.is_shared => {
                self.broadcast_to([other.0.dims[0], channels, height, width], false)
            }
            _ => self.clone(),
        }
    }

    #[track_caller]
    fn axis(&self, operation: &str, dim: usize) -> Axis {
        assert!(dim < 4, "`{operation}` got dimension {dim}, and tensors have four");
        assert!(
            dim > 0 || self.0.is_shared,
            "`{operation}` cannot work along the batch, which may be split. \
             Only `batch_mean`, batch norm and minibatch stddev look across samples"
        );
        [Axis::Samples, Axis::Channels, Axis::Rows, Axis::Columns][dim]
    }
}
