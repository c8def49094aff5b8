//! Local fusion: some cells of a base image are blended with the most similar cells of the others.

use std::rc::Rc;

use gantrain_graph::{Tensor, nn};
use gantrain_host::random::RngKey;

const LEAST_SQUARE: f64 = 1e-24;

/// The random choices of one forward of the generator.
#[derive(Clone)]
pub struct Fusion {
    /// Which image of each episode is the base. It is the same for the whole batch.
    pub base: usize,
    pub episodes: Rc<[Episode]>,
}

pub struct Episode {
    /// The weight of each image. They sum to 1.
    shares: Vec<f64>,
    /// Whether each cell is blended.
    is_blended: Vec<bool>,
}

impl Episode {
    pub fn new(weights: Vec<f64>, is_blended: Vec<bool>) -> Self {
        let total: f64 = weights.iter().sum();
        Self { shares: weights.iter().map(|weight| weight / total).collect(), is_blended }
    }
}

impl Fusion {
    pub fn draw(key: RngKey, episodes: usize, shots: usize, cells: u64, rate: f64) -> Self {
        let episode = |episode| {
            let shares = key.named("shares").at(episode);
            let order = key.named("cells").at(episode);
            Episode::new(
                (0..shots).map(|shot| 1.0 - shares.at(shot).uniform()).collect(),
                (0..cells)
                    .map(|cell| order.shuffle(cell, cells) < (rate * cells as f64) as u64)
                    .collect(),
            )
        };
        let base = key.named("base").below(shots as u64) as usize;
        Self { base, episodes: (0..episodes).map(episode).collect() }
    }

    /// Gives, for each image, a matrix that picks the cell most similar to each of the base's.
    pub fn matches(&self, features: &Tensor) -> Vec<Tensor> {
        let directions = self.by_shot(&nn::pixel_norm(&features.detach(), LEAST_SQUARE));
        let base = directions[self.base].transpose(); // [1, cell, C]
        directions.iter().map(|other| base.matmul(other).one_hot_argmax().transpose()).collect()
    }

    /// Fuses the images' grids into one for each episode. The base's cells match themselves.
    pub fn fuse(&self, grids: &Tensor, matches: &[Tensor]) -> Tensor {
        let terms = self.by_shot(grids).into_iter().zip(matches).enumerate();
        let terms = terms.map(|(shot, (grid, matches))| {
            let Self { base, episodes } = self.clone();
            let shares = Tensor::from_fn(grid.shape(), move |episode, index| {
                let Episode { shares, is_blended } = &episodes[episode];
                if is_blended[index % is_blended.len()] {
                    shares[shot]
                } else {
                    f64::from(shot == base)
                }
            });
            (if shot == base { grid } else { grid.matmul(matches) }) * shares
        });
        terms
            .reduce(|sum, term| sum + term)
            .expect("an episode has an image")
            .reshape(grids.shape())
    }

    /// Each image of an episode as a matrix of `[1, C, cell]`.
    fn by_shot(&self, grids: &Tensor) -> Vec<Tensor> {
        let shots = self.episodes[0].shares.len();
        let [channels, height, width] = grids.shape();
        let stacked = grids.batch_to_channels().reshape([shots, channels, height * width]);
        (0..shots).map(|shot| stacked.narrow(1, shot..shot + 1)).collect()
    }
}
