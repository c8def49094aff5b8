//! Finds plans as unlike the fitted ones as the budget allows, to check them against.

use gantrain_config::Remedy;
use gantrain_engine::{Plan, Plans};

use super::executor::{Executor, Task};
use super::remedy::{last_that, unsplit_plans};

impl Executor {
    /// The plans of the task's own passes: those in force, and the most different ones that fit.
    pub fn other_plans(&self, task: &Task) -> [Plans; 2] {
        let in_force = self.plans(task);
        let limit = self.device.limit().bytes;
        let fitted: Plans = self
            .predict(task)
            .into_keys()
            .map(|pass| (pass.to_owned(), self.record.plan(task.stage, pass)))
            .collect();
        let mut others = fitted.clone();
        let allowed = self.policy.exact_remedies();
        let splits = Vec::from_iter((1..task.samples).filter(|_| allowed.contains(&Remedy::Split)));
        for (pass, &own) in &fitted {
            let fits = |plan: Plan| {
                let mut plans =
                    Plans::from_iter(in_force.clone().into_iter().chain(others.clone()));
                plans.insert(pass.clone(), plan);
                let peaks = self.dry_run(task, &plans, task.batch_size).peaks;
                !peaks.is_empty() && peaks.into_values().all(|peak| peak <= limit - limit / 64)
            };
            let extremes = |whole: Plan| {
                let largest =
                    last_that(&splits, |chunk| fits(Plan { chunk: Some(chunk), ..whole }));
                [None, largest, splits.first().copied()].map(|chunk| Plan { chunk, ..whole })
            };
            let mut candidates = Vec::from_iter(unsplit_plans(&allowed).flat_map(extremes));
            candidates.retain(|&plan| distance(own, plan, task.samples) > (0, 0, 0));
            candidates.sort_by_key(|&plan| std::cmp::Reverse(distance(own, plan, task.samples)));
            let chosen = candidates.into_iter().find(|&plan| fits(plan)).unwrap_or(own);
            others.insert(pass.clone(), chosen);
        }
        [fitted, others]
    }
}

/// How much two plans differ. Splitting counts most, as it alone changes the arithmetic.
fn distance(a: Plan, b: Plan, samples: usize) -> (usize, u8, u8) {
    let [first, second] = [a, b].map(|plan| samples.div_ceil(plan.chunk_of(samples)));
    let ratio = 1000 * first.abs_diff(second) / first.min(second);
    (ratio, a.recompute.abs_diff(b.recompute), (a.offload as u8).abs_diff(b.offload as u8))
}
