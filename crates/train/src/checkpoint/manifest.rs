//! `manifest.json`: where a checkpoint stands, and the checksum of each of its files and of itself.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gantrain_data::Fingerprint;
use gantrain_engine::LossScale;
use gantrain_fit::Deviation;
use gantrain_host::error::bad_input;
use gantrain_host::files::{read_at_most, write_durably};
use gantrain_host::size::MIB;
use serde::{Deserialize, Serialize};

use super::progress::Progress;
use crate::branch::Parent;
use crate::folder::CONFIG;

pub const FORMAT: u64 = 1;
pub const MANIFEST: &str = "manifest.json";
const LARGEST_FILE: u64 = 4 * MIB;
/// Stands in for the manifest's own checksum while that is computed.
const BLANK: &str = "00000000";

/// What a checkpoint holds besides the state.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckpointInfo {
    #[serde(flatten)]
    pub progress: Progress,
    pub data: Fingerprint,
    pub deviations: Vec<Deviation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
}

/// The first release wrote none of the optional fields.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: u64,
    pub exact: bool,
    #[serde(flatten)]
    pub info: CheckpointInfo,
    pub weights_crc32: u32,
    pub optimizer_crc32: u32,
    pub optimizer_era: u64,
    pub optimizer_steps: BTreeMap<String, u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub loss_scales: BTreeMap<String, LossScale>,
    pub largest_weight: Option<f64>,
    pub data_crc32: Option<u32>,
    pub config_crc32: Option<u32>,
    pub manifest_crc32: Option<String>,
}

impl Manifest {
    /// Writes the manifest and the config.
    pub fn write(self, folder: &Path, config: &str) -> Result<()> {
        let text = serde_json::to_string_pretty(&Self {
            config_crc32: Some(checksum(config)),
            manifest_crc32: Some(BLANK.to_owned()),
            ..self
        })?;
        let text = text.replace(&quoted(BLANK), &quoted(&format!("{:08x}", checksum(&text))));
        for (name, text) in [(MANIFEST, text.as_str()), (CONFIG, config)] {
            write_durably(&folder.join(name), |file| Ok(file.write_all(text.as_bytes())?))?;
        }
        Ok(())
    }

    /// Reads the manifest and the config, and checks both.
    pub fn read(folder: &Path) -> Result<(Self, String)> {
        let text_of = |name: &'static str| {
            let bytes = read_at_most(&folder.join(name), LARGEST_FILE).context(name)?;
            String::from_utf8(bytes).context(name)
        };
        let text = text_of(MANIFEST)?;
        let fields: serde_json::Value = serde_json::from_str(&text).context(MANIFEST)?;
        if let Some(format) = fields["format"].as_u64().filter(|&format| format > FORMAT) {
            return Err(bad_input!(
                "it has format {format}, and this gantrain reads up to {FORMAT}; use a newer gantrain"
            ));
        }
        let manifest: Self = serde_json::from_value(fields).context(MANIFEST)?;
        let is_intact = match &manifest.manifest_crc32 {
            Some(own) => {
                *own == format!("{:08x}", checksum(&text.replace(&quoted(own), &quoted(BLANK))))
            }
            None => manifest.config_crc32.is_none(),
        };
        ensure!(is_intact, "{MANIFEST}: its checksum is wrong");
        let config = text_of(CONFIG)?;
        let is_intact = manifest.config_crc32.is_none_or(|own| own == checksum(&config));
        ensure!(is_intact, "{CONFIG}: its checksum is wrong");
        Ok((manifest, config))
    }
}

fn quoted(text: &str) -> String {
    format!("\"{text}\"")
}

/// Carriage returns do not count, since copying between systems may add them.
fn checksum(text: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    text.split('\r').for_each(|part| crc.update(part.as_bytes()));
    crc.sum()
}
