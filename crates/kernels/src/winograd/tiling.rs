//! How the tiles and the channels are cut up, to fit the caches and to busy every thread.

use std::ops::Range;

use super::filters::PANEL_VECTORS;
use super::side::{Block, Side};
use super::transform::{SIDE, Transform};
use crate::threads::{block, runs};

/// A block reads the whole slab of weights once, so fewer tiles than this wait on memory.
const FEWEST_TILES: usize = 16;
const MOST_TILES: usize = 48;
const MOST_TILES_IN_A_SUM: usize = 64;
/// Vectors of channels that are transformed together, and in a task's part of the weight's gradient.
const DEPTH: usize = 8;
const MOST_PANELS: usize = 4;
/// Squares of 16 by 16 channels in a slab, which is then 9 MiB in f32.
const SLAB_SQUARES: usize = 256;

/// A number of tiles along each axis.
#[derive(Clone, Copy)]
pub struct Grid {
    pub samples: usize,
    pub rows: usize,
    pub columns: usize,
}

/// A grid cut into bands as wide as the image, and each band into blocks.
#[derive(Clone, Copy)]
pub struct Blocks {
    whole: Grid,
    each: Grid,
}

impl Blocks {
    /// Cuts the grid into at least `bands` bands, unless that makes them too small.
    fn new(whole: Grid, most_tiles: usize, bands: usize) -> Self {
        let tiles = (whole.samples * whole.rows * whole.columns)
            .div_ceil(bands)
            .clamp(FEWEST_TILES, most_tiles);
        let evenly = |len: usize, most: usize| len.div_ceil(len.div_ceil(most.max(1)));
        let each = Grid {
            samples: evenly(whole.samples, tiles / (whole.rows * whole.columns)),
            rows: evenly(whole.rows, (tiles + whole.columns / 2) / whole.columns),
            columns: evenly(whole.columns, most_tiles),
        };
        Self { whole, each }
    }

    /// The number of tiles in the largest block.
    pub fn tiles(self) -> usize {
        self.each.samples * self.each.rows * self.each.columns
    }

    pub fn size(self) -> [usize; 2] {
        [self.each.rows, self.each.columns]
    }

    fn bands_in_an_image(self) -> usize {
        self.whole.rows.div_ceil(self.each.rows)
    }

    fn bands(self) -> usize {
        self.whole.samples.div_ceil(self.each.samples) * self.bands_in_an_image()
    }

    fn band(self, band: usize) -> impl Iterator<Item = Block> {
        let Self { whole, each } = self;
        runs(0..whole.columns, each.columns).map(move |columns| Block {
            samples: block(band / self.bands_in_an_image(), each.samples, whole.samples),
            rows: block(band % self.bands_in_an_image(), each.rows, whole.rows),
            columns,
        })
    }
}

/// The tiling for the convolution or its input's gradient. Channels are counted in groups.
pub struct Sweep {
    pub blocks: Blocks,
    /// Source channels that are transformed together.
    pub depth: usize,
    /// Target channels whose weights are transformed together.
    pub slab: usize,
    /// Target channels in a task.
    pub width: usize,
    /// Where tiles overlap, neighbouring bands take turns.
    pub turns: usize,
}

impl Sweep {
    pub fn new<F: Transform, G: Transform>(grid: Grid, from: &Side<F>, to: &Side<G>) -> Self {
        let threads = rayon::current_num_threads();
        let overlaps = G::LEN == SIDE;
        let takes_turns = overlaps && !grid.samples.is_multiple_of(threads);
        let blocks = Blocks::new(grid, MOST_TILES, if takes_turns { 2 * threads } else { threads });
        let turns = if overlaps && blocks.bands_in_an_image() > 1 { 2 } else { 1 };
        let panel = PANEL_VECTORS / to.phases();
        let panels =
            (SLAB_SQUARES / (from.groups() * from.phases() * PANEL_VECTORS)).clamp(1, MOST_PANELS);
        let slab = (panels * panel).min(to.groups());
        let parts = threads.div_ceil(blocks.bands() / turns);
        Self {
            blocks,
            depth: (DEPTH / from.phases()).min(from.groups()),
            slab,
            width: slab.div_ceil(parts).next_multiple_of(panel).min(slab),
            turns,
        }
    }

    pub fn bands_in(&self, turn: usize) -> usize {
        (self.blocks.bands() - turn).div_ceil(self.turns)
    }

    pub fn band(&self, turn: usize, index: usize) -> impl Iterator<Item = Block> {
        self.blocks.band(index * self.turns + turn)
    }
}

/// The tiling for the weight's gradient. A task sums one part of it over one share of the tiles.
pub struct Sums {
    pub blocks: Blocks,
    /// Groups of channels in a task.
    pub inputs: usize,
    pub outputs: usize,
    /// The number of shares of the tiles. It is more than one only for a weight with too few parts
    /// for the threads.
    pub shares: usize,
    groups: [usize; 2],
}

impl Sums {
    pub fn new<F: Transform, G: Transform>(grid: Grid, input: &Side<F>, output: &Side<G>) -> Self {
        let threads = rayon::current_num_threads();
        let groups = [input.groups(), output.groups()];
        let evenly = |len: usize, most: usize| len.div_ceil(len.div_ceil(most));
        let inputs = evenly(groups[0], DEPTH / input.phases());
        let outputs = evenly(groups[1], DEPTH);
        let parts = groups[0].div_ceil(inputs) * groups[1].div_ceil(outputs);
        let is_even = |shares: &usize| {
            (parts * shares).is_multiple_of(threads) || parts * shares >= 4 * threads
        };
        let shares = (1..threads).find(is_even).unwrap_or(threads);
        let blocks = Blocks::new(grid, MOST_TILES_IN_A_SUM, shares);
        Self { blocks, inputs, outputs, shares: shares.min(blocks.bands()), groups }
    }

    pub fn tasks(&self) -> usize {
        self.groups[0].div_ceil(self.inputs) * self.groups[1].div_ceil(self.outputs) * self.shares
    }

    /// A task's groups of inputs and of outputs, and its share.
    pub fn task(&self, task: usize) -> (Range<usize>, Range<usize>, usize) {
        let part = task / self.shares;
        let across = self.groups[1].div_ceil(self.outputs);
        (
            block(part / across, self.inputs, self.groups[0]),
            block(part % across, self.outputs, self.groups[1]),
            task % self.shares,
        )
    }

    pub fn blocks_of(&self, share: usize) -> impl Iterator<Item = Block> {
        let [first, end] =
            [share, share + 1].map(|share| share * self.blocks.bands() / self.shares);
        (first..end).flat_map(|band| self.blocks.band(band))
    }
}
