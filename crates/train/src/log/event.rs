//! The lines of `events.jsonl`, besides those about fitting.

use gantrain_config::Metric;
use gantrain_host::size::Size;
use serde::Serialize;

use crate::branch::Parent;

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Start {
        device: String,
        limit_bytes: u64,
        synthetic: bool,
        epoch: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        ranks: Option<usize>,
    },
    Resume {
        device: String,
        limit_bytes: u64,
        checkpoint: String,
        epoch: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        ranks: Option<usize>,
    },
    Branch {
        parent: Parent,
    },
    /// The checkpoint of this step is the best so far.
    Best {
        metric: Metric,
        score: f64,
    },
    DamagedCheckpoint {
        moved_to: String,
        cause: String,
    },
    Stage {
        stage: String,
        batch_size: usize,
    },
    DamagedImage {
        path: String,
        cause: String,
    },
    /// Something of an image did not reach the network.
    DataWarning {
        message: String,
    },
    /// In fp16, an update was skipped, and the next has this loss scale.
    Overflow {
        update: &'static str,
        loss_scale: f64,
    },
    Checkpoint {
        path: String,
    },
    Sample {
        path: String,
    },
    Finish,
    Stop {
        cause: String,
        failed: bool,
    },
    /// The last process did not end by itself.
    Restart {
        cause: String,
        pass: String,
        stage: String,
        resident_bytes: u64,
        limit_bytes: u64,
        tightened_to_bytes: Option<u64>,
    },
    #[serde(rename = "rehearsal")]
    Preflight {
        stage: String,
    },
}

impl Event {
    pub(super) fn line(&self) -> Option<String> {
        match self {
            Self::Resume { checkpoint, .. } => Some(format!("resuming from {checkpoint}")),
            Self::Branch { parent } => {
                let lines = parent.differences().into_iter().map(|line| format!("\n  {line}"));
                Some(format!("branching from {parent}{}", String::from_iter(lines)))
            }
            Self::Best { metric, .. } => Some(format!("the best {metric} so far, so it is kept")),
            Self::DamagedCheckpoint { moved_to, cause } => Some(format!(
                "WARNING: a newer checkpoint is damaged ({cause}); it is now {moved_to}"
            )),
            Self::DamagedImage { path, cause } => {
                Some(format!("WARNING: skipping {path}, which cannot be decoded: {cause}"))
            }
            Self::DataWarning { message } => Some(message.clone()),
            Self::Restart {
                cause,
                pass,
                stage,
                resident_bytes,
                limit_bytes,
                tightened_to_bytes,
            } => {
                let answer = tightened_to_bytes
                    .map_or("nothing says that memory was the cause".to_owned(), |bytes| {
                        format!("the budget is now {}", Size(bytes))
                    });
                Some(format!(
                    "the last process {cause} in `{pass}` at {stage}, holding {} of {}; {answer}",
                    Size(*resident_bytes),
                    Size(*limit_bytes)
                ))
            }
            Self::Preflight { stage } => Some(format!("preflight at {stage}")),
            Self::Stage { stage, batch_size } => {
                Some(format!("stage {stage}, batch size {batch_size}"))
            }
            _ => None,
        }
    }
}
