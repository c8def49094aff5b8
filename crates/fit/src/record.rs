//! `fit.toml`: the plans that fit, and any departure from the config.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use gantrain_config::Remedy;
use gantrain_engine::{Offload, Plan, Plans};
use gantrain_host::Rank;
use gantrain_host::error::bad_input;
use gantrain_host::files::{check_toml_size, decode_text, read_at_most};
use gantrain_host::size::MIB;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// More passes of other ranks than this would bring the file near the size that is refused.
const MOST_OTHER_PASSES: usize = 1000;
const HEADING: &str =
    "# How this run is computed. gantrain reuses it on resume, or elsewhere with --fit.\n";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FitFile {
    format: u32,
    #[serde(default)]
    exact: bool,
    #[serde(default)]
    pub device: String,
    /// Whether convolutions multiplied in TF32.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tf32: bool,
    #[serde(default)]
    pub threads: usize,
    #[serde(default)]
    pub limit_bytes: u64,
    /// The number of ranks, if there are several. The other fields are then those of rank 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<usize>,
    /// Whether the ranks share out the optimizer state and the EMA.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sharded: bool,
    #[serde(default)]
    pub deviations: Vec<Deviation>,
    #[serde(default, rename = "pass")]
    pub passes: Vec<PassRecord>,
    #[serde(default, rename = "rank", skip_serializing_if = "Vec::is_empty")]
    other_ranks: Vec<RankRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct RankRecord {
    rank: usize,
    host: String,
    device: String,
    threads: usize,
    limit_bytes: u64,
    #[serde(rename = "pass", skip_serializing_if = "Vec::is_empty")]
    passes: Vec<PassRecord>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PassRecord {
    pub name: String,
    pub stage: String,
    /// The batch size that the pass ran on. A chunk this large means no split, even of a later,
    /// larger batch.
    #[serde(default)]
    pub batch_size: usize,
    pub chunk: usize,
    #[serde(default)]
    pub recompute: u8,
    #[serde(default)]
    pub offload: Offload,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tile_bytes: Option<u64>,
    #[serde(default)]
    pub peak_bytes: u64,
    /// The limit under which a remedy chose this plan. Well above it, the plan may relax.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chosen_for_bytes: Option<u64>,
}

/// A departure from the config. A remedy holds from its step to the end of its stage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deviation {
    pub step: u64,
    pub stage: String,
    /// `None` if the data has changed, or if a branch has inherited the deviation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Remedy>,
    pub change: String,
    /// For `shrink-batch`, the new size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch_size: Option<usize>,
}

impl Deviation {
    pub fn changed_data(step: u64, stage: String) -> Self {
        Self { step, stage, remedy: None, change: "the data changed".to_owned(), batch_size: None }
    }

    pub(super) fn shrunk_batch(step: u64, stage: &str, from: usize, to: usize) -> Self {
        let change = format!("batch size lowered from {from} to {to}");
        Self {
            step,
            stage: stage.to_owned(),
            remedy: Some(Remedy::ShrinkBatch),
            change,
            batch_size: Some(to),
        }
    }

    pub(super) fn dropped_penalty(step: u64, stage: &str) -> Self {
        let change = "gradient penalty skipped".to_owned();
        Self {
            step,
            stage: stage.to_owned(),
            remedy: Some(Remedy::DropPenalty),
            change,
            batch_size: None,
        }
    }
}

impl fmt::Display for Deviation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {}, from step {}", self.change, self.stage, self.step)
    }
}

impl PassRecord {
    pub fn plan(&self) -> Plan {
        Plan {
            chunk: (self.chunk != self.batch_size).then_some(self.chunk),
            recompute: self.recompute,
            offload: self.offload,
            tile: self.tile_bytes,
            shards: false,
        }
    }
}

impl FitFile {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = read_at_most(path, MIB)
            .map_err(|error| bad_input!("cannot read the plan {name}: {error}"))?;
        let text = decode_text(bytes).ok_or_else(|| bad_input!("{name} is not a fit.toml"))?;
        check_toml_size(path, &text)?;
        let not_a_plan = |error: toml::de::Error| {
            bad_input!("{name} is not a valid fit.toml; mend or remove it.\n{error}")
        };
        let table: toml::Table = text.parse().map_err(not_a_plan)?;
        if table.get("format").and_then(toml::Value::as_integer) != Some(FORMAT.into())
            || table.contains_key("recipe")
        {
            return Err(bad_input!(
                "{name} is not a fit.toml of format {FORMAT}; if a newer gantrain wrote it, use that"
            ));
        }
        let record: Self = toml::from_str(&text).map_err(not_a_plan)?;
        let of_others = record.other_ranks.iter().flat_map(|rank| &rank.passes);
        if let Some(pass) = (record.passes.iter().chain(of_others)).find(|pass| {
            pass.chunk == 0 || pass.tile_bytes == Some(0) || pass.recompute > Plan::DEEPEST
        }) {
            return Err(bad_input!(
                "{name}: the pass `{}` at {} needs a `chunk` of at least 1 and a `recompute` from 0 to {}, and any `tile_bytes` must be positive",
                pass.name,
                pass.stage,
                Plan::DEEPEST
            ));
        }
        Ok(record)
    }

    pub fn deviating(self, deviations: &[Deviation]) -> Self {
        Self { deviations: deviations.to_vec(), ..self }
    }

    pub fn to_toml(&self) -> Result<String> {
        let mut complete =
            Self { format: FORMAT, exact: self.deviations.is_empty(), ..self.clone() };
        let mut count: usize = self.other_ranks.iter().map(|rank| rank.passes.len()).sum();
        // With very many ranks, only the plans that differ from rank 0's are listed.
        for rank in complete.other_ranks.iter_mut().rev() {
            if count > MOST_OTHER_PASSES {
                count -= rank.passes.len();
                rank.passes.retain(|pass| pass.plan() != self.plan(&pass.stage, &pass.name));
                count += rank.passes.len();
            }
        }
        Ok(format!("{HEADING}{}", toml::to_string(&complete)?))
    }

    /// The same plans for other work, where they are due to be tried and reconsidered.
    pub fn untried(mut self) -> Self {
        for pass in &mut self.passes {
            (pass.peak_bytes, pass.chosen_for_bytes) = (0, pass.chosen_for_bytes.map(|_| 0));
        }
        Self { other_ranks: Vec::new(), ..self }
    }

    /// The record as one rank of so many takes it up: with its own plans, or else with rank 0's.
    pub fn for_rank(mut self, rank: Rank) -> Self {
        if self.ranks.unwrap_or(1) != rank.count {
            self = Self { sharded: self.sharded && rank.count > 1, ..self.untried() };
        }
        if rank.is_leader() {
            return self;
        }
        let mut all = std::mem::take(&mut self.other_ranks).into_iter();
        if let Some(RankRecord { device, passes, .. }) = all.find(|own| own.rank == rank.index) {
            self.device = device;
            self.replace_passes(passes);
        }
        self
    }

    pub(super) fn set_ranks(&mut self, count: usize) {
        self.ranks = (count > 1).then_some(count);
    }

    pub(super) fn note_rank(&mut self, rank: usize, host: &str, record: Self) {
        let Self { device, threads, limit_bytes, passes, .. } = record;
        let host = host.to_owned();
        self.other_ranks.retain(|own| own.rank != rank);
        self.other_ranks.push(RankRecord { rank, host, device, threads, limit_bytes, passes });
        self.other_ranks.sort_by_key(|own| own.rank);
    }

    pub fn plans(&self, stage: &str) -> Plans {
        self.passes
            .iter()
            .filter(|pass| pass.stage == stage)
            .map(|pass| (pass.name.clone(), pass.plan()))
            .collect()
    }

    pub fn offloads(&self) -> bool {
        self.passes.iter().any(|pass| pass.offload != Offload::Nothing)
    }

    pub(super) fn pass(&self, stage: &str, name: &str) -> Option<&PassRecord> {
        self.passes.iter().find(|pass| pass.stage == stage && pass.name == name)
    }

    pub(super) fn plan(&self, stage: &str, name: &str) -> Plan {
        self.pass(stage, name).map(PassRecord::plan).unwrap_or_default()
    }

    /// Notes that a pass fitted. Its peak is the highest seen under this plan.
    pub(super) fn note_fit(
        &mut self,
        stage: &str,
        name: &str,
        batch_size: usize,
        plan: Plan,
        peak_bytes: u64,
    ) {
        let pass = self.set_plan(stage, name, batch_size, plan);
        pass.peak_bytes = pass.peak_bytes.max(peak_bytes);
    }

    pub(super) fn choose(
        &mut self,
        stage: &str,
        name: &str,
        batch_size: usize,
        plan: Plan,
        for_bytes: u64,
    ) {
        self.sharded |= plan.shards;
        self.set_plan(stage, name, batch_size, plan).chosen_for_bytes =
            (Plan { shards: false, ..plan } != Plan::default()).then_some(for_bytes);
    }

    fn set_plan(
        &mut self,
        stage: &str,
        name: &str,
        batch_size: usize,
        plan: Plan,
    ) -> &mut PassRecord {
        let index = self
            .passes
            .iter()
            .position(|pass| pass.stage == stage && pass.name == name)
            .unwrap_or_else(|| {
                self.passes.push(PassRecord {
                    name: name.to_owned(),
                    stage: stage.to_owned(),
                    ..PassRecord::default()
                });
                self.passes.len() - 1
            });
        let pass = &mut self.passes[index];
        let new = (batch_size, plan.chunk_of(batch_size), plan.recompute, plan.offload, plan.tile);
        if (pass.batch_size, pass.chunk, pass.recompute, pass.offload, pass.tile_bytes) != new {
            (pass.batch_size, pass.chunk, pass.recompute, pass.offload, pass.tile_bytes) = new;
            pass.peak_bytes = 0;
        }
        pass
    }

    /// Records the device and limit, and clears peaks from another device or above this limit.
    pub(super) fn move_to(&mut self, device: String, threads: usize, limit_bytes: u64) {
        let stale = self
            .passes
            .iter_mut()
            .filter(|pass| self.device != device || pass.peak_bytes > limit_bytes);
        stale.for_each(|pass| pass.peak_bytes = 0);
        (self.device, self.threads, self.limit_bytes) = (device, threads, limit_bytes);
    }

    /// Takes plans from a `--fit` file, except where this run has its own that fit `limit_bytes`.
    /// They never relax: whoever names a plan wants that plan.
    pub fn import_plans(&mut self, imported: Self, limit_bytes: u64) {
        self.sharded |= imported.sharded;
        for new in imported.passes {
            if !self
                .pass(&new.stage, &new.name)
                .is_some_and(|own| (1..=limit_bytes).contains(&own.peak_bytes))
            {
                self.passes.retain(|own| (&own.stage, &own.name) != (&new.stage, &new.name));
                self.passes.push(PassRecord { chosen_for_bytes: None, peak_bytes: 0, ..new });
            }
        }
    }

    pub fn replace_passes(&mut self, passes: Vec<PassRecord>) {
        for new in passes {
            match self
                .passes
                .iter_mut()
                .find(|own| (&own.stage, &own.name) == (&new.stage, &new.name))
            {
                Some(own) => *own = new,
                None => self.passes.push(new),
            }
        }
    }

    /// Whether the pass has fitted on this device, under a limit like this one.
    pub fn has_fitted(&self, stage: &str, name: &str) -> bool {
        self.pass(stage, name).is_some_and(|pass| pass.peak_bytes > 0)
    }

    pub fn batch_size(&self, stage: &str, configured: usize) -> usize {
        let shrunk = self.deviations.iter().filter(|deviation| deviation.stage == stage);
        shrunk.filter_map(|deviation| deviation.batch_size).fold(configured, usize::min)
    }

    pub fn penalty_dropped(&self, stage: &str) -> bool {
        self.deviations.iter().any(|deviation| {
            deviation.stage == stage && deviation.remedy == Some(Remedy::DropPenalty)
        })
    }
}
