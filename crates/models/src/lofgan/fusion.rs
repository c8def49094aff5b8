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
        let directions = self.directions(features);
        let base = directions[self.base].transpose(); // [1, cell, C]
        directions.iter().map(|other| nearest(&base, other)).collect()
    }

    /// Fuses the images' grids into one for each episode. The base's cells match themselves.
    pub fn fuse(&self, grids: &Tensor, matches: &[Tensor]) -> Tensor {
        let terms = self.by_shot(grids).into_iter().zip(matches).enumerate();
        let terms = terms.map(|(shot, (grid, matches))| {
            let own = self.clone();
            let shares = Tensor::from_fn(grid.shape(), move |episode, index| {
                own.share(episode, shot, index)
            });
            (if shot == self.base { grid } else { grid.matmul(matches) }) * shares
        });
        terms
            .reduce(|sum, term| sum + term)
            .expect("an episode has an image")
            .reshape(grids.shape())
    }

    /// The same as [`Self::fuse`] with [`Self::matches`], but with these choices as inputs.
    pub fn exported(&self, features: &Tensor) -> Tensor {
        let (own, base, shots) = (self.clone(), self.base, self.episodes[0].shares.len());
        let cells = self.episodes[0].is_blended.len();
        let is_base =
            Tensor::lookup("base", [shots; 2], move |_| base, |base, shot| f64::from(base == shot));
        let shares = Tensor::from_fn([shots, 1, cells], move |_, at| own.share(0, at / cells, at));
        let shares = shares.named("shares");
        let of = |tensor: &Tensor, shot: usize| tensor.narrow(1, shot..shot + 1);
        let sum =
            |term: &dyn Fn(usize) -> Tensor| (1..shots).fold(term(0), |sum, shot| sum + term(shot));

        let (grids, directions) = (self.by_shot(features), self.directions(features));
        let base = sum(&|shot| &directions[shot] * of(&is_base, shot)).transpose();
        let fused = sum(&|shot| {
            let matched = grids[shot].matmul(&nearest(&base, &directions[shot]));
            ((&grids[shot] - &matched) * of(&is_base, shot) + matched) * of(&shares, shot)
        });
        fused.reshape(features.shape())
    }

    /// An image's weight in a cell. `index` may run over several channels.
    fn share(&self, episode: usize, shot: usize, index: usize) -> f64 {
        let Episode { shares, is_blended } = &self.episodes[episode];
        if is_blended[index % is_blended.len()] {
            shares[shot]
        } else {
            f64::from(shot == self.base)
        }
    }

    fn directions(&self, features: &Tensor) -> Vec<Tensor> {
        self.by_shot(&nn::pixel_norm(&features.detach(), LEAST_SQUARE))
    }

    /// Each image of an episode as a matrix of `[1, C, cell]`.
    fn by_shot(&self, grids: &Tensor) -> Vec<Tensor> {
        let shots = self.episodes[0].shares.len();
        let [channels, height, width] = grids.shape();
        let stacked = grids.batch_to_channels().reshape([shots, channels, height * width]);
        (0..shots).map(|shot| stacked.narrow(1, shot..shot + 1)).collect()
    }
}

fn nearest(base: &Tensor, other: &Tensor) -> Tensor {
    base.matmul(other).one_hot_argmax().transpose()
}
