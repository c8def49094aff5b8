//! Recovery on GPUs. `scripts/test-gpu` sets each group up, and runs it on one thread.

#[cfg(feature = "cuda")]
mod cudnn;
#[cfg(feature = "cuda")]
mod stand_in;
mod tiles;
mod values;

use super::*;

fn events(out: &Path, kind: &str) -> Vec<serde_json::Value> {
    json_lines(&out.join("events.jsonl"))
        .into_iter()
        .filter(|event| event["event"] == kind)
        .collect()
}
