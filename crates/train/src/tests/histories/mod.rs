//! A simulator of histories: seeded sequences of stops, kills, resumes and faults, on varying ranks.
//!
//! The oracle is an undisturbed run in f64. A history must end with the same state, or say why not.

mod session;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gantrain_host::random::RngKey;
use gantrain_host::testing::largest_difference;
use session::{Fault, Session};

use super::*;
use crate::RunStatus;

/// PGGAN's variant and how often its schedule is read. The other recipes follow these.
const GROWING: [(&str, u64); 6] =
    [("wgangp", 1), ("wgangp", 2), ("wgangp", 4), ("wgangp", 5), ("lsgan", 1), ("lsgan", 3)];
const BOUND: f64 = 1e-9;

#[derive(Clone, Debug)]
struct History {
    recipe: usize,
    allows_inexact: bool,
    sessions: Vec<Session>,
}

/// What an undisturbed run did.
struct Oracle {
    last_step: u64,
    stages: Vec<String>,
    /// The number of times that it reserved memory, which is the clock that faults are placed by.
    reservations: u64,
    state: BTreeMap<String, Vec<f64>>,
}

fn experiment_of(recipe: usize, allows_inexact: bool) -> Experiment {
    let remedies = "fit.remedies=['split', 'recompute', 'offload', 'tile']";
    let mut changes = vec![
        "data.path=synthetic",
        "train.precision=f64",
        "train.sample_count=2",
        "train.checkpoint_every=3",
        "train.keep_checkpoints=2",
        "fit.patience_seconds=0",
    ];
    changes.extend((!allows_inexact).then_some(remedies));
    let Some((variant, period)) = GROWING.get(recipe) else {
        return others(&changes).nth(recipe - GROWING.len()).unwrap();
    };
    let own = [format!("model.variant={variant}"), format!("schedule.read_every={period}")];
    let kimg = if *variant == "lsgan" { 0.003 } else { 0.009 };
    let lengths = ["steady", "fade"].map(|part| format!("schedule.{part}_kimg={kimg}"));
    changes.extend(own.iter().chain(&lengths).map(String::as_str).chain(["model.resolution=8"]));
    tiny(&changes)
}

impl Oracle {
    fn of(recipe: usize) -> Self {
        let last_step = if recipe < GROWING.len() { 13 } else { 4 };
        let out = tempfile::tempdir().unwrap();
        let (reservations, result) =
            Session::calm(last_step).run(&|| experiment_of(recipe, false), out.path(), &[]);
        result.unwrap();
        let lines = json_lines(&out.path().join("metrics.jsonl"));
        let mut stages =
            Vec::from_iter(lines.iter().map(|line| line["stage"].as_str().unwrap().to_owned()));
        stages.dedup();
        Self { last_step, stages, reservations, state: saved_state(out.path()).unwrap() }
    }
}

impl History {
    fn draw(seed: u64, oracles: &mut BTreeMap<usize, Oracle>) -> Self {
        let key = RngKey::new(seed);
        let choice = key.named("recipe").below(4 * OTHERS.len() as u64) as usize;
        let recipe = match choice < OTHERS.len() {
            true => GROWING.len() + choice,
            false => key.named("schedule").below(GROWING.len() as u64) as usize,
        };
        let oracle = &*oracles.entry(recipe).or_insert_with(|| Oracle::of(recipe));
        let count = 1 + key.named("sessions").below(5) as usize;
        Self {
            recipe,
            allows_inexact: key.named("inexact").below(4) == 0,
            sessions: (0..count).map(|index| Session::draw(key.at(index), oracle)).collect(),
        }
    }

    fn check(&self, oracle: &Oracle) -> Result<()> {
        let open = || experiment_of(self.recipe, self.allows_inexact);
        let experiment = open();
        let folder = tempfile::tempdir()?;
        let out = &folder.path().join("run");
        let has = |is_it: fn(&Fault) -> bool| self.sessions.iter().any(|own| is_it(&own.fault));
        let is_damaged = has(|fault| matches!(fault, Fault::Damage(_)));
        for session in self.sessions.iter().chain([&Session::calm(oracle.last_step)]) {
            if let (_, Err(error)) = session.run(&open, out, &oracle.stages) {
                let text = format!("{error:#}");
                let causes = ["is damaged", "use a newer gantrain"];
                if is_damaged && causes.iter().any(|cause| text.contains(cause)) {
                    return Ok(());
                }
                ensure!(session.fault.explains(&error), "{session:?} failed: {text}");
            }
            if !is_damaged && crate::newest_step(out) > 0 {
                let model = crate::LoadedModel::find(out, None)?;
                let network = model.stage(&experiment).generator().network;
                model.generator(&experiment, network, &session::device(), u64::MAX)?;
            }
        }

        let status = RunStatus::read(out, &experiment.registry)?;
        ensure!(crate::newest_step(out) == oracle.last_step, "the run is not complete");
        if !status.exact {
            ensure!(self.allows_inexact && !status.deviations.is_empty(), "it is called inexact");
            return Ok(());
        }
        let state = saved_state(out)?;
        ensure!(state.keys().eq(oracle.state.keys()), "the state has other tensors");
        for (name, expected) in &oracle.state {
            let difference = largest_difference(&state[name], expected);
            let size = expected.iter().fold(1.0, |most: f64, value| most.max(value.abs()));
            ensure!(
                difference <= BOUND * size,
                "`{name}` is off by {difference:e}, and called exact"
            );
        }
        let lines = crate::json_lines(&out.join("metrics.jsonl"));
        let steps = Vec::from_iter(lines.filter_map(|line| line["step"].as_u64()));
        // A line that could not be written is lost.
        let is_complete = has(|fault| matches!(fault, Fault::FullDisk { .. }))
            || steps.len() as u64 == oracle.last_step;
        ensure!(is_complete && steps.is_sorted_by(|a, b| a < b), "the log has the steps {steps:?}");
        Ok(())
    }

    /// Leaves out sessions, and parts of sessions, for as long as the history still fails.
    fn shrink(self, oracle: &Oracle) -> Self {
        let mut simpler = (0..self.sessions.len()).flat_map(|index| {
            let own = self.sessions[index];
            let options = [
                None,
                Some(Session { fault: Fault::None, ..own }),
                Some(Session { plan: None, ..own }),
                Some(Session { ranks: 1, faulty_rank: 0, ..own }),
            ];
            options
                .into_iter()
                .filter(move |option| *option != Some(own))
                .map(move |option| (index, option))
        });
        let failing = simpler.find_map(|(index, replacement)| {
            let mut history = self.clone();
            history.sessions.splice(index..=index, replacement);
            history.check(oracle).is_err().then_some(history)
        });
        drop(simpler);
        failing.map_or(self, |history| history.shrink(oracle))
    }
}

/// `GANTRAIN_HISTORIES=FIRST..END` chooses the seeds, as `scripts/soak` does.
fn seeds() -> Vec<u64> {
    // In history 278, the leader of three ranks fails while it starts.
    let Ok(text) = std::env::var("GANTRAIN_HISTORIES") else {
        return (0..24).chain([278]).collect();
    };
    let (first, end) = text.split_once("..").unwrap();
    (first.parse().unwrap()..end.parse().unwrap()).collect()
}

#[test]
fn every_history_ends_as_an_undisturbed_run_does_or_says_why_not() {
    in_own_process(|| {
        let mut oracles = BTreeMap::new();
        let mut failures = 0;
        for seed in seeds() {
            let history = History::draw(seed, &mut oracles);
            let oracle = &oracles[&history.recipe];
            match history.check(oracle) {
                Ok(()) => println!("seed {seed}: ok"),
                Err(error) => {
                    failures += 1;
                    println!("seed {seed}: {error:#}\n  shrunk to {:?}", history.shrink(oracle));
                }
            }
        }
        assert_eq!(failures, 0);
    });
}
