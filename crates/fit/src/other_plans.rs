//! Finds plans as unlike the fitted ones as the budget allows, to check them against.

use gantrain_config::Remedy;
use gantrain_engine::{Plan, Plans};
use gantrain_host::size::MIB;

use super::executor::{Executor, Task};
use super::remedy::{last_that, unsplit_plans};

const LARGEST_OTHER_TILE: u64 = 64 * MIB;

impl Executor {
    /// The plans of the task's own passes: those in force, and the most different ones that fit.
    /// The task computes so many `samples`.
    pub fn other_plans(&self, task: &Task, samples: usize) -> [Plans; 2] {
        let in_force = self.plans(task);
        let limit = self.device.limit().bytes;
        let fitted: Plans = self
            .predict(task)
            .into_keys()
            .map(|pass| (pass.to_owned(), self.record.plan(task.stage, pass)))
            .collect();
        let mut others = fitted.clone();
        let allowed = self.policy.exact_remedies();
        let splits = Vec::from_iter((1..samples).filter(|_| allowed.contains(&Remedy::Split)));
        for (pass, &own) in &fitted {
            let fits = |plan: Plan| {
                let mut plans =
                    Plans::from_iter(in_force.clone().into_iter().chain(others.clone()));
                plans.insert(pass.clone(), plan);
                let peaks = self.dry_run(task, &plans, task.batch_size).peaks;
                // Another pass may have fitted with nothing to spare.
                let ceiling = |own: &str| if own == pass { limit - limit / 64 } else { limit };
                !peaks.is_empty() && peaks.into_iter().all(|(own, peak)| peak <= ceiling(own))
            };
            let extremes = |whole: Plan| {
                let largest =
                    last_that(&splits, |chunk| fits(Plan { chunk: Some(chunk), ..whole }));
                [None, largest, splits.first().copied()].map(|chunk| Plan { chunk, ..whole })
            };
            let mut candidates = Vec::from_iter(unsplit_plans(&allowed).flat_map(extremes));
            candidates.retain(|&plan| distance(own, plan, samples) > (false, 0, 0, 0));
            candidates.sort_by_key(|&plan| std::cmp::Reverse(distance(own, plan, samples)));
            let untiled = candidates.into_iter().find(|&plan| fits(plan));
            // A tile counts only if something is larger.
            let tiles = |plan: &Plan| {
                let plans = Plans::from([(pass.clone(), *plan)]);
                self.dry_run(task, &plans, task.batch_size).has_tiled
            };
            let tiled = || {
                let largest = own.tile.map_or(LARGEST_OTHER_TILE, |bytes| bytes / 3 * 2);
                let sizes = std::iter::successors(Some(largest), |bytes| Some(bytes / 4));
                let sizes = sizes.take_while(|&bytes| bytes > 0 && allowed.contains(&Remedy::Tile));
                let mut plans = sizes.map(|bytes| Plan { tile: Some(bytes), ..own });
                plans.find(|plan| tiles(plan) && fits(*plan))
            };
            let chosen = untiled.or_else(tiled).unwrap_or(own);
            others.insert(pass.clone(), chosen);
        }
        [fitted, others]
    }
}

/// How much two plans differ. Tiling and splitting count most, as they alone change the arithmetic.
fn distance(a: Plan, b: Plan, samples: usize) -> (bool, usize, u8, u8) {
    let [first, second] = [a, b].map(|plan| samples.div_ceil(plan.chunk_of(samples)));
    let ratio = 1000 * first.abs_diff(second) / first.min(second);
    (
        a.tile != b.tile,
        ratio,
        a.recompute.abs_diff(b.recompute),
        (a.offload as u8).abs_diff(b.offload as u8),
    )
}
