//! Changes of resolution, and the blend between two.

use gantrain_device::{Resampling, Result};

use crate::{DualTensor, Tape};

/// Doubles the size by repeating pixels.
pub fn upsample(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    x.map_linear(|x| tape.upsample(x))
}

/// Halves the size by averaging.
pub fn downsample(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    x.map_linear(|x| tape.average_pool(x))
}

/// `alpha · new + (1 − alpha) · old`.
pub fn fade(tape: &mut Tape, old: DualTensor, new: DualTensor, alpha: f64) -> Result<DualTensor> {
    old.zip_linear(new, |old, new| tape.weighted_sum((old, 1.0 - alpha), (new, alpha)))
}

/// Halves the size by averaging overlapping 3×3 squares, reflecting at the edges.
pub fn smooth_downsample(tape: &mut Tape, x: DualTensor) -> Result<DualTensor> {
    let [.., height, width] = x.dims();
    let size = [height, width].map(|side| side.div_ceil(2));
    x.map_linear(|x| tape.resample(x, Resampling { size, stride: 2, taps: 3, margin: 1 }))
}

/// Keeps the first pixel of each square of side `stride`.
pub fn subsample(tape: &mut Tape, x: DualTensor, stride: usize) -> Result<DualTensor> {
    let [.., height, width] = x.dims();
    let size = [height, width].map(|side| side.div_ceil(stride));
    x.map_linear(|x| tape.resample(x, Resampling { size, stride, taps: 1, margin: 0 }))
}

/// Crops the bottom and the right, or extends them by reflection.
pub fn resize_canvas(tape: &mut Tape, x: DualTensor, size: [usize; 2]) -> Result<DualTensor> {
    if x.dims()[2..] == size {
        return Ok(x);
    }
    x.map_linear(|x| tape.resample(x, Resampling { size, stride: 1, taps: 1, margin: 0 }))
}
