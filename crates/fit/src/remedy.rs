//! Chooses what to change after a pass ran out of memory.

use gantrain_config::Remedy;
use gantrain_engine::{Offload, Plan};
use gantrain_host::Rank;
use gantrain_host::size::{GIB, KIB, MIB};

/// A plan is preferred if it leaves one part in this many of the limit free.
const HEADROOM: u64 = 32;
/// A dry run takes time for each chunk, so a plan with more than this is estimated first.
const MANY_CHUNKS: usize = 128;
/// The estimate comes from batches of this many chunks and of twice as many.
const CHUNKS_FOR_ESTIMATE: [usize; 2] = [16, 30];
/// Tiles are tried in powers of two between these sizes.
const SMALLEST_TILE: u64 = 256 * KIB;
const LARGEST_TILE: u64 = GIB;
/// Up to this size, a larger tile saves more time than offloading and recomputing more would cost.
const EFFICIENT_TILE: u64 = 16 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Replan(Plan),
    ShrinkBatch { batch_size: usize, plan: Plan },
    DropPenalty,
}

#[derive(Clone, Copy)]
pub struct Need {
    pub peak: u64,
    pub fits_on_disk: bool,
}

/// The pass that failed, and a way to learn its peak under other plans.
pub struct Search<'a> {
    /// The pass is a penalty's, which has not been dropped yet. Such a pass may have other work.
    pub has_penalty: bool,
    pub batch_size: usize,
    pub rank: Rank,
    /// `None` if the batch may not shrink.
    pub accepts_batch: Option<&'a dyn Fn(usize) -> bool>,
    pub need: &'a dyn Fn(Plan, usize) -> Need,
    pub ceiling: u64,
    /// Plans may offload more than the scratch disk holds.
    pub ignores_disk: bool,
}

impl Search<'_> {
    /// Each remedy is tried together with the exact ones listed before it.
    pub fn choose(&self, remedies: &[Remedy]) -> Option<Change> {
        (1..=remedies.len()).find_map(|count| {
            let allowed = &remedies[..count];
            match allowed[count - 1] {
                Remedy::Split
                | Remedy::Recompute
                | Remedy::Shard
                | Remedy::Offload
                | Remedy::Tile => self.best_plan(allowed, self.batch_size).map(Change::Replan),
                Remedy::ShrinkBatch => self.largest_batch(allowed),
                Remedy::DropPenalty => self.has_penalty.then_some(Change::DropPenalty),
            }
        })
    }

    /// The plan with the lowest peak, and that peak.
    pub fn leanest(&self, allowed: &[Remedy], batch_size: usize) -> (Plan, u64) {
        let plan = self.leanest_plan(allowed, batch_size);
        (plan, self.peak(plan, batch_size))
    }

    fn peak(&self, plan: Plan, batch_size: usize) -> u64 {
        (self.need)(plan, batch_size).peak
    }

    /// A lower bound on the peak, which is quick to find. Memory grows linearly with the number of
    /// chunks at each moment of a pass, so the highest of those moments grows no slower than that.
    fn estimate(&self, plan: Plan, batch_size: usize) -> u64 {
        let chunk = plan.chunk_of(batch_size);
        let mut sizes =
            CHUNKS_FOR_ESTIMATE.into_iter().map(|chunks| chunks * chunk * self.rank.count);
        let is_accepted =
            |&size: &usize| self.accepts_batch.is_none_or(|own| own(size) && own(2 * size));
        let Some(size) =
            sizes.find(is_accepted).filter(|_| batch_size / self.rank.count / chunk > MANY_CHUNKS)
        else {
            return self.peak(plan, batch_size);
        };
        let [low, high] = [size, 2 * size].map(|size| self.peak(plan, size));
        high.saturating_add(high.saturating_sub(low).saturating_mul((batch_size / size - 2) as u64))
    }

    fn fits(&self, plan: Plan, batch_size: usize, ceiling: u64) -> bool {
        self.estimate(plan, batch_size) <= ceiling && {
            let Need { peak, fits_on_disk } = (self.need)(plan, batch_size);
            peak <= ceiling && (fits_on_disk || self.ignores_disk)
        }
    }

    fn leanest_plan(&self, allowed: &[Remedy], batch_size: usize) -> Plan {
        let chunks = [None]
            .into_iter()
            .chain((allowed.contains(&Remedy::Split) && batch_size > 1).then_some(Some(1)));
        let plans =
            chunks.flat_map(|chunk| unsplit_plans(allowed).map(move |plan| Plan { chunk, ..plan }));
        let untiled = self.least(plans, batch_size);
        let tiled = tile_bases(allowed, batch_size).last();
        let tiled = tiled.map(|plan| Plan { tile: Some(SMALLEST_TILE), ..plan });
        self.least([untiled].into_iter().chain(tiled), batch_size)
    }

    fn least(&self, plans: impl Iterator<Item = Plan>, batch_size: usize) -> Plan {
        plans
            .min_by_key(|&plan| self.estimate(plan, batch_size))
            .expect("the whole batch is always a plan")
    }

    /// Tiles come last, and with the headroom if any plan leaves that.
    fn best_plan(&self, allowed: &[Remedy], batch_size: usize) -> Option<Plan> {
        let ceilings = [self.ceiling - self.ceiling / HEADROOM, self.ceiling];
        let untiled = ceilings.iter().find_map(|&own| self.best_untiled(allowed, batch_size, own));
        untiled
            .or_else(|| ceilings.iter().find_map(|&own| self.best_tiled(allowed, batch_size, own)))
    }

    /// The plan with the largest tile, up to an efficient one, and then the least offloading and
    /// recomputation.
    fn best_tiled(&self, allowed: &[Remedy], batch_size: usize, ceiling: u64) -> Option<Plan> {
        let bases = Vec::from_iter(tile_bases(allowed, batch_size));
        let with_tile = |base: Plan, bytes: u64| Plan { tile: Some(bytes), ..base };
        let sizes = Vec::from_iter(tile_sizes());
        let (leanest, anywhere) = (*bases.last()?, Search { ignores_disk: true, ..*self });
        let fits_in_memory = |bytes| anywhere.fits(with_tile(leanest, bytes), batch_size, ceiling);
        let enough = last_that(&sizes, fits_in_memory)?.min(EFFICIENT_TILE);
        let fits = |base, bytes| self.fits(with_tile(base, bytes), batch_size, ceiling);
        let base = *bases.iter().find(|&&base| fits(base, enough))?;
        let larger = &sizes[sizes.partition_point(|&bytes| bytes <= enough)..];
        Some(with_tile(base, last_that(larger, |bytes| fits(base, bytes)).unwrap_or(enough)))
    }

    /// The plan that fits with the least offloading, then the least recomputation, then the fewest
    /// chunks.
    fn best_untiled(&self, allowed: &[Remedy], batch_size: usize, ceiling: u64) -> Option<Plan> {
        let share = self.rank.computed(batch_size).len();
        let within = |whole: Plan| {
            let fits = |chunk| self.fits(Plan { chunk, ..whole }, batch_size, ceiling);
            if fits(None) {
                return Some(whole);
            }
            let sizes: Vec<_> = (1..share).filter(|_| allowed.contains(&Remedy::Split)).collect();
            let largest = last_that(&sizes, |chunk| fits(Some(chunk)))?;
            // As many chunks of equal size cost the same time and less memory.
            let even = share.div_ceil(share.div_ceil(largest));
            Some(Plan { chunk: Some(if fits(Some(even)) { even } else { largest }), ..whole })
        };
        unsplit_plans(allowed).find_map(within)
    }

    fn largest_batch(&self, allowed: &[Remedy]) -> Option<Change> {
        let accepts = self.accepts_batch?;
        let sizes: Vec<_> = (1..self.batch_size).filter(|&size| accepts(size)).collect();
        let batch_size = last_that(&sizes, |size| {
            self.fits(self.leanest_plan(allowed, size), size, self.ceiling)
        })?;
        Some(Change::ShrinkBatch { batch_size, plan: self.best_plan(allowed, batch_size)? })
    }
}

/// The allowed plans that do not split the batch, in order of preference.
pub(super) fn unsplit_plans(allowed: &[Remedy]) -> impl Iterator<Item = Plan> + use<> {
    let deepest = if allowed.contains(&Remedy::Recompute) { Plan::DEEPEST } else { 0 };
    let levels = [
        (Offload::Nothing, false, true),
        (Offload::Nothing, true, allowed.contains(&Remedy::Shard)),
        (Offload::State, false, allowed.contains(&Remedy::Offload)),
        (Offload::Activations, false, allowed.contains(&Remedy::Offload)),
        (Offload::Weights, false, allowed.contains(&Remedy::Offload)),
    ];
    levels.into_iter().filter(|&(.., is_allowed)| is_allowed).flat_map(
        move |(offload, shards, _)| {
            (0..=deepest).map(move |recompute| Plan {
                recompute,
                offload,
                shards,
                ..Plan::default()
            })
        },
    )
}

/// The plans that a tile may be added to, in order of preference. They take one sample at a time,
/// which leaves room for the largest tile.
fn tile_bases(allowed: &[Remedy], batch_size: usize) -> impl Iterator<Item = Plan> + use<> {
    let chunk = (allowed.contains(&Remedy::Split) && batch_size > 1).then_some(1);
    let tiles = allowed.contains(&Remedy::Tile);
    unsplit_plans(allowed).filter(move |_| tiles).map(move |plan| Plan { chunk, ..plan })
}

fn tile_sizes() -> impl Iterator<Item = u64> {
    (SMALLEST_TILE.ilog2()..=LARGEST_TILE.ilog2()).map(|power| 1 << power)
}

/// The largest size that fits, by bisection, since memory grows with size. The result has been seen
/// to fit.
pub(super) fn last_that<T: Copy>(sizes: &[T], fits: impl Fn(T) -> bool) -> Option<T> {
    let count = sizes.partition_point(|&size| fits(size));
    sizes[..count].last().copied().filter(|&size| fits(size))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Remedy::{DropPenalty, Recompute, ShrinkBatch, Split};

    /// Chooses for a pass whose peak is 1000 for each sample of a chunk, halved by each level of
    /// recomputation, plus 20 for each sample of the batch. Offloading the state saves 10.
    fn choose(pass: &str, ceiling: u64, remedies: &[Remedy]) -> Option<Change> {
        let peak = |plan: Plan, batch_size: usize| {
            ((1000 * plan.chunk_of(batch_size)) >> plan.recompute) as u64 + 20 * batch_size as u64
                - 10 * u64::from(plan.offload >= Offload::State)
        };
        Search {
            has_penalty: pass == "penalty",
            batch_size: 14,
            rank: Rank::ALONE,
            accepts_batch: Some(&|size| size % 2 == 0),
            need: &|plan, size| Need { peak: peak(plan, size), fits_on_disk: true },
            ceiling,
            ignores_disk: false,
        }
        .choose(remedies)
    }

    fn plan(chunk: Option<usize>, recompute: u8) -> Option<Change> {
        Some(Change::Replan(Plan { chunk, recompute, ..Plan::default() }))
    }

    #[test]
    fn a_huge_batch_is_refused_without_going_through_all_of_its_chunks() {
        let chunks_run = std::cell::Cell::new(0);
        let peak = |plan: Plan, batch_size: usize| {
            chunks_run.set(chunks_run.get() + batch_size / plan.chunk_of(batch_size));
            (1000 * plan.chunk_of(batch_size) + 20 * batch_size) as u64
        };
        let choose = |ceiling| {
            Search {
                has_penalty: false,
                batch_size: 100_000,
                rank: Rank::ALONE,
                accepts_batch: None,
                need: &|plan, size| Need { peak: peak(plan, size), fits_on_disk: true },
                ceiling,
                ignores_disk: false,
            }
            .choose(&[Split])
        };
        assert_eq!(choose(2_000_000), None);
        assert!(chunks_run.get() < 2000, "{chunks_run:?}");
        assert_eq!(choose(2_001_000), plan(Some(1), 0));
    }

    #[test]
    fn prefers_the_least_recomputation_then_the_fewest_chunks() {
        assert_eq!(choose("generator", 13_000, &[Split, Recompute]), plan(Some(7), 0));
        assert_eq!(choose("generator", 6_500, &[Split, Recompute]), plan(Some(5), 0));
        assert_eq!(choose("generator", 1_000, &[Split, Recompute]), plan(Some(1), 1));
        assert_eq!(choose("generator", 530, &[Split, Recompute]), plan(Some(1), 2));
        let exact = [Split, Recompute, Remedy::Offload];
        let offloading =
            Plan { chunk: Some(1), recompute: 2, offload: Offload::State, ..Plan::default() };
        assert_eq!(choose("generator", 530, &exact), plan(Some(1), 2));
        assert_eq!(choose("generator", 529, &exact), Some(Change::Replan(offloading)));
        assert_eq!(choose("generator", 519, &exact), None);
    }

    #[test]
    fn tiles_come_last_are_as_large_as_pays_and_keep_to_the_disk() {
        use Remedy::Tile;
        // A pass needs 1000 MiB, or ten tiles, and 100 more unless its weights are offloaded.
        let choose = |mebibytes: u64, least_recompute: u8| {
            let need = |plan: Plan, _| Need {
                peak: plan.tile.map_or(1000 * MIB, |bytes| 10 * bytes)
                    + if plan.offload == Offload::Weights { 0 } else { 100 * MIB },
                fits_on_disk: plan.tile.is_none() || plan.recompute >= least_recompute,
            };
            let (rank, ceiling) = (Rank::ALONE, mebibytes * MIB);
            let search = Search {
                has_penalty: false,
                batch_size: 1,
                rank,
                accepts_batch: None,
                need: &need,
                ceiling,
                ignores_disk: false,
            };
            search.choose(&[Split, Recompute, Remedy::Offload, Tile]).map(|change| match change {
                Change::Replan(plan) => {
                    (plan.tile.map(|own| own / MIB), plan.recompute, plan.offload)
                }
                _ => unreachable!("only exact remedies are allowed"),
            })
        };
        assert_eq!(choose(1050, 0), Some((None, 0, Offload::Weights)));
        assert_eq!(choose(500, 0), Some((Some(32), 0, Offload::Nothing)));
        assert_eq!(choose(200, 0), Some((Some(16), 0, Offload::Weights)));
        assert_eq!(choose(500, 1), Some((Some(32), 1, Offload::Nothing)));
        assert_eq!([choose(500, 3), choose(2, 0)], [None; 2]);
    }

    #[test]
    fn follows_the_order_of_the_list() {
        assert_eq!(choose("generator", 13_000, &[Recompute, Split]), plan(None, 1));
        assert_eq!(choose("generator", 13_000, &[]), None);
        let shrunk = Change::ShrinkBatch { batch_size: 12, plan: Plan::default() };
        assert_eq!(choose("generator", 13_000, &[ShrinkBatch, Split]), Some(shrunk));
    }

    #[test]
    fn an_inexact_remedy_is_taken_only_if_it_rescues_the_pass() {
        let all = [Split, Recompute, ShrinkBatch, DropPenalty];
        let shrunk = Change::ShrinkBatch {
            batch_size: 6,
            plan: Plan { chunk: Some(1), recompute: 2, ..Plan::default() },
        };
        assert_eq!(choose("penalty", 400, &all), Some(shrunk));
        assert_eq!(choose("penalty", 280, &all), Some(Change::DropPenalty));
        assert_eq!(choose("generator", 280, &all), None);
    }
}
