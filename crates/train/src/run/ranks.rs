//! What the ranks of a run check at its start, and tell the leader as it goes on.

use anyhow::Result;
use gantrain_data::Fingerprint;
use gantrain_device::Device;
use gantrain_fit::FitFile;
use gantrain_host::error::bad_input;
use gantrain_recipe::{Experiment, Recipe};
use serde::{Deserialize, Serialize};

use crate::folder::FIT;
use crate::log::logger::Forwarded;
use crate::run::preflight::StageSpan;
use crate::run::trainer::Trainer;

/// The same check where the data is not at hand, as on a login node.
pub fn check_ranks(recipe: &dyn Recipe, ranks: usize, last_step: Option<u64>) -> Result<()> {
    check_batches(recipe, &StageSpan::all_ahead(recipe, 1, 0, last_step.unwrap_or(u64::MAX)), ranks)
}

pub fn check_batches(recipe: &dyn Recipe, spans: &[StageSpan], ranks: usize) -> Result<()> {
    let stages = spans.iter().map(|span| recipe.stage(span.position()));
    match stages.min_by_key(|stage| stage.request().batch_size) {
        Some(stage) if stage.request().batch_size < ranks => Err(bad_input!(
            "{ranks} ranks cannot share the batch of {size} at {}, since each needs a sample. Use at most {size}; a larger `train.batch_size` would be another experiment",
            stage.name(),
            size = stage.request().batch_size
        )),
        _ => Ok(()),
    }
}

/// Fails unless all ranks were given the same work. It comes before any of them touches the folder.
pub fn check_commands(
    experiment: &Experiment,
    command: &impl Serialize,
    device: &Device,
) -> Result<()> {
    // A rank may have its own budget, scratch disk and copy of the data.
    let mut config = experiment.resolved.clone();
    for (table, key) in [("fit", "memory"), ("fit", "scratch_dir"), ("data", "path")] {
        config.get_mut(table).and_then(|table| table.as_table_mut()?.remove(key));
    }
    let checksum = crc32c::crc32c(config.to_string().as_bytes());
    check_equal(
        device,
        "version of gantrain",
        &env!("CARGO_PKG_VERSION"),
        "Install the same on each",
    )?;
    let separate = "They work on one run together; for separate runs, pass --ranks 1";
    check_equal(device, "config", &checksum, separate)?;
    check_equal(device, "command line", command, separate)
}

/// Fails unless all ranks have found the same data and checkpoint.
pub fn check_findings(data: &Fingerprint, position: (u64, usize), device: &Device) -> Result<()> {
    check_equal(device, "data set", data, "Give every node the same files")?;
    let advice = "The run folder must be on a file system that all nodes share";
    check_equal(device, "checkpoint", &position, advice)
}

fn check_equal(device: &Device, what: &str, own: &impl Serialize, fix: &str) -> Result<()> {
    let ranks = device.ranks();
    let all = ranks.all_gather(what, &serde_json::to_value(own).unwrap_or_default())?;
    match all.iter().position(|other| *other != all[0]) {
        Some(odd) => Err(bad_input!("{} has another {what} than rank 0. {fix}", ranks.name(odd))),
        None => Ok(()),
    }
}

#[derive(Serialize, Deserialize)]
struct News {
    events: Vec<Forwarded>,
    record: Option<FitFile>,
}

impl Trainer<'_> {
    /// Writes `fit.toml` if a plan or deviation changed. Peaks creep up by a few bytes, which is
    /// not worth a write at every step.
    pub(crate) fn save_new_plans(&mut self) -> Result<()> {
        let record = self.executor.record();
        let plans = record.passes.iter().map(|pass| pass.plan()).collect();
        let plans = Some((plans, record.deviations.len(), record.sharded));
        self.report_to_leader(plans != self.saving.saved_plans)?;
        self.saving.saved_plans = plans;
        Ok(())
    }

    pub(crate) fn save_record(&mut self) -> Result<()> {
        self.report_to_leader(true)
    }

    /// All ranks call this together. The leader logs the others' events, and records their plans.
    fn report_to_leader(&mut self, mut has_new_record: bool) -> Result<()> {
        let ranks = self.device.ranks();
        if ranks.is_connected() {
            let is_told = has_new_record && !ranks.rank().is_leader();
            let record = is_told.then(|| self.executor.record().clone());
            let all = ranks
                .all_gather("news", &News { events: self.log.logger.take_outbox(), record })?;
            if !ranks.rank().is_leader() {
                return Ok(());
            }
            for (rank, News { events, record }) in all.into_iter().enumerate() {
                events.into_iter().try_for_each(|event| self.log.logger.receive(event))?;
                if let Some(record) = record {
                    self.executor.note_rank(rank, record);
                    has_new_record = true;
                }
            }
        }
        if has_new_record {
            self.folder.write_text(FIT, &self.executor.record().to_toml()?)?;
        }
        Ok(())
    }
}
