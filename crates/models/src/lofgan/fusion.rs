//! Local fusion: some cells of a base image are blended with the most similar cells of the others.
//!
//! Once the matches are found that is linear, so it is one matrix for each episode, which serves
//! the features and the reconstruction's target alike.

use gantrain_device::Result;
use gantrain_device::burn_tensor::{Int, Tensor};
use gantrain_engine::{DualTensor, Tape};
use gantrain_host::random::RngKey;

const LEAST_NORM: f64 = 1e-12;

/// The random choices of one forward of the generator.
pub struct Fusion {
    /// Which image of each episode is the base. It is the same for the whole batch.
    pub base: usize,
    pub episodes: Vec<Episode>,
}

pub struct Episode {
    /// For each image. They sum to 1.
    pub shares: Vec<f64>,
    /// For each cell.
    pub is_blended: Vec<bool>,
}

impl Fusion {
    pub fn draw(key: RngKey, episodes: usize, shots: usize, cells: usize, rate: f64) -> Self {
        let episode = |episode| {
            let (shares, order) = (key.named("shares").at(episode), key.named("cells").at(episode));
            let is_blended =
                |cell| order.shuffle(cell, cells as u64) < (rate * cells as f64) as u64;
            Episode::new(
                (0..shots).map(|shot| 1.0 - shares.at(shot).uniform()).collect(),
                (0..cells as u64).map(is_blended).collect(),
            )
        };
        Self {
            base: key.named("base").below(shots as u64) as usize,
            episodes: (0..episodes).map(episode).collect(),
        }
    }

    /// How much each cell of each image gives to each fused cell: `[episode, shot, fused cell, cell]`.
    pub fn matrix(&self, tape: &mut Tape, features: DualTensor) -> Result<DualTensor> {
        let (base, shots, [images, channels, height, width]) =
            (self.base, self.episodes[0].shares.len(), features.dims());
        let (episodes, cells) = (images / shots, height * width);
        let dims = [episodes, shots, cells, cells];
        let features = tape.reshape(features.detached().primal, [episodes, shots, channels, cells]);
        let shares = tape.draw([episodes, shots, cells, 1], |episode, index| {
            let (Episode { shares, is_blended }, shot) = (&self.episodes[episode], index / cells);
            if is_blended[index % cells] { shares[shot] } else { f64::from(shot == base) }
        })?;
        // The base's cells match themselves, even if another is just as similar.
        let preference = tape.draw(dims, |_, index| {
            match (index / (cells * cells) == base, index / cells % cells == index % cells) {
                (true, true) => 4.0,
                _ => 0.0,
            }
        })?;
        let matrix = tape.custom_op(
            [features, shares, preference],
            dims,
            move |[features, shares, preference]| {
                let directions =
                    features.clone() / features.square().sum_dim(2).sqrt().clamp_min(LEAST_NORM);
                let of_base = directions
                    .clone()
                    .narrow(1, base, 1)
                    .swap_dims(2, 3)
                    .expand([episodes, shots, cells, channels]);
                let best = (of_base.matmul(directions) + preference.clone()).argmax(3);
                let places = Tensor::<1, Int>::arange(0..cells as i64, &best.device())
                    .cast(best.dtype())
                    .reshape([1, 1, 1, cells]);
                preference.zeros_like().mask_fill(places.expand(dims).equal(best.expand(dims)), 1.0)
                    * shares
            },
        )?;
        Ok(matrix.into())
    }
}

impl Episode {
    pub fn new(weights: Vec<f64>, is_blended: Vec<bool>) -> Self {
        let total: f64 = weights.iter().sum();
        Self { shares: weights.iter().map(|weight| weight / total).collect(), is_blended }
    }
}

/// From a grid for each image to one for each episode.
pub fn fuse(tape: &mut Tape, grids: DualTensor, matrix: DualTensor) -> Result<DualTensor> {
    let ([episodes, shots, cells, _], [_, channels, height, width]) = (matrix.dims(), grids.dims());
    let dims = [episodes, channels, height, width];
    let fused = tape.custom_op([grids.primal, matrix.primal], dims, move |[grids, matrix]| {
        grids
            .reshape([episodes, shots, channels, cells])
            .matmul(matrix.swap_dims(2, 3))
            .sum_dim(1)
            .reshape(dims)
    })?;
    Ok(fused.into())
}
