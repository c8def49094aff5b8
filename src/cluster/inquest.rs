//! Decides whether memory killed the last process, and keeps the lower limit that follows in `kills.json`.

use std::fs;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Beat;
use crate::device::{Device, Limit, Source};
use crate::files::write_text;

const FILE: &str = "kills.json";
const FORMAT: u32 = 1;
/// Of the size at which the process died.
const TIGHTENED: f64 = 0.8;
/// Two sizes are similar if the smaller is at least this share of the larger.
const SIMILAR: f64 = 0.9;
/// A healthy run's size is steady too, so kills far apart are no pattern.
const REMEMBERED_SECONDS: u64 = 6 * 3600;
/// A budget counts all of the program's code, of which this much may not be resident.
const UNTOUCHED_CODE: u64 = 20 << 20;

/// How the supervisor saw a worker end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub manner: Manner,
    pub peak_resident: u64,
    /// The restarted worker must not fall back to another.
    pub device: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Manner {
    Killed,
    /// The kernel counted a kill for memory meanwhile.
    KilledInCgroup,
    /// As Rust does when an allocation fails.
    Aborted,
    Crashed(i32),
    Poisoned,
}

impl Manner {
    pub fn describe(self) -> String {
        match self {
            Self::Killed => "was killed".to_owned(),
            Self::KilledInCgroup => "was killed by its cgroup for memory".to_owned(),
            Self::Aborted => "aborted".to_owned(),
            Self::Crashed(signal) => format!("died of signal {signal}"),
            Self::Poisoned => "lost its device".to_owned(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Kills {
    format: u32,
    /// The limit that the run knew of. Under another, these kills say nothing.
    known_bytes: u64,
    known_source: Source,
    /// The resident size at the latest kill of a worker, and its Unix time.
    latest: Option<(u64, u64)>,
    /// The learnt limit, and how far it may stretch if no exact plan fits it.
    learnt_bytes: Option<(u64, u64)>,
}

pub struct Finding {
    pub cause: String,
    pub beat: Beat,
    pub tightened_to: Option<u64>,
}

pub struct Inquest {
    kills: Kills,
    /// If the last process did not end by itself.
    pub finding: Option<Finding>,
}

impl Inquest {
    /// Lowers the device's limit, if the evidence says so and plans `may_change`.
    pub fn hold(run: &Path, death: Option<&Death>, may_change: bool, device: &Device) -> Self {
        let earlier =
            fs::read(run.join(FILE)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let inquest = Self::weigh(earlier, Beat::read(run), death, may_change, device.host_limit());
        inquest
            .kills
            .learnt_bytes
            .filter(|_| may_change)
            .inspect(|&(bytes, at_most)| device.learn_limit(bytes, at_most));
        inquest
    }

    pub fn record(&self, run: &Path) -> Result<()> {
        if self.finding.is_some() {
            write_text(&run.join(FILE), &serde_json::to_string_pretty(&self.kills)?)?;
            Beat::forget(run);
        }
        Ok(())
    }

    fn weigh(
        earlier: Option<Kills>,
        beat: Option<Beat>,
        death: Option<&Death>,
        may_change: bool,
        limit: Limit,
    ) -> Self {
        // Free memory wavers from one start to the next.
        let is_this_limit = |bytes: u64, source| {
            source == limit.source
                && share(bytes, limit.bytes)
                    >= if source == Source::FreeMemory { 0.7 } else { 0.99 }
        };
        let blank = Kills {
            format: FORMAT,
            known_bytes: limit.bytes,
            known_source: limit.source,
            latest: None,
            learnt_bytes: None,
        };
        let mut kills = earlier
            .filter(|kills| {
                kills.format == FORMAT && is_this_limit(kills.known_bytes, kills.known_source)
            })
            .unwrap_or(blank);
        let Some(mut beat) = beat.filter(|beat| !beat.ended || death.is_some()) else {
            return Self { kills, finding: None };
        };

        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let manner = death.map_or(Manner::Killed, |death| death.manner);
        beat.resident_bytes = death.map_or(0, |death| death.peak_resident).max(beat.resident_bytes);
        let (resident, was_learnt) = (beat.resident_bytes, beat.limit_source == Source::Kills);
        let same_limit = if was_learnt {
            kills.learnt_bytes.is_some()
        } else {
            is_this_limit(beat.limit_bytes, beat.limit_source)
        };
        let is_enforced = matches!(
            beat.limit_source,
            Source::Cgroup | Source::Slurm | Source::FreeMemory | Source::Kills
        );
        let is_for_memory = match manner {
            Manner::KilledInCgroup | Manner::Aborted => true,
            Manner::Killed => {
                let is_near_limit = is_enforced
                    && resident as f64
                        >= if was_learnt { TIGHTENED * TIGHTENED } else { SIMILAR }
                            * beat.limit_bytes as f64;
                is_near_limit
                    || (death.is_some()
                        && kills.latest.is_some_and(|(before, at)| {
                            share(before, resident) >= SIMILAR && now < at + REMEMBERED_SECONDS
                        }))
            }
            Manner::Crashed(_) | Manner::Poisoned => false,
        };
        if same_limit && manner == Manner::Killed && death.is_some() {
            kills.latest = Some((resident, now));
        }
        let tightened_to = (is_for_memory && same_limit && may_change).then(|| {
            let below_last = beat.limit_bytes - beat.limit_bytes / 32;
            let bytes = (TIGHTENED * resident.min(below_last) as f64) as u64;
            kills.learnt_bytes.insert((bytes, below_last.min(resident + UNTOUCHED_CODE))).0
        });
        Self { kills, finding: Some(Finding { cause: manner.describe(), beat, tightened_to }) }
    }
}

fn share(a: u64, b: u64) -> f64 {
    a.min(b) as f64 / a.max(b).max(1) as f64
}

#[test]
fn the_limit_tightens_only_on_evidence() {
    let tightenings = |source, may_change, deaths: &[(Option<Manner>, u64)]| {
        let (limit, mut kills) = (Limit::on_host(10_000, source), None::<Kills>);
        let weigh = |&(manner, resident_bytes): &(Option<Manner>, u64)| {
            let (limit_bytes, limit_source) = kills
                .as_ref()
                .and_then(|kills| kills.learnt_bytes)
                .map_or((limit.bytes, source), |(bytes, _)| (bytes, Source::Kills));
            let beat = Beat {
                format: 1,
                step: 1,
                stage: "".into(),
                pass: "".into(),
                device: "".into(),
                resident_bytes,
                limit_bytes,
                limit_source,
                ended: false,
            };
            let death = manner.map(|manner| Death { manner, peak_resident: 0, device: None });
            let inquest =
                Inquest::weigh(kills.take(), Some(beat), death.as_ref(), may_change, limit);
            kills = Some(inquest.kills);
            inquest.finding.unwrap().tightened_to
        };
        Vec::from_iter(deaths.iter().map(weigh))
    };
    let killed = Some(Manner::Killed);
    assert_eq!(
        tightenings(
            Source::Flag,
            true,
            &[(killed, 1000), (killed, 5000), (killed, 5100), (killed, 3500), (killed, 100)]
        ),
        [None, None, Some(4080), Some(2800), None]
    );
    assert_eq!(tightenings(Source::Flag, true, &[(Some(Manner::Aborted), 1000)]), [Some(800)]);
    assert_eq!(
        tightenings(Source::Flag, true, &[(Some(Manner::KilledInCgroup), 1000)]),
        [Some(800)]
    );
    assert_eq!(tightenings(Source::Flag, true, &[(Some(Manner::Poisoned), 1000); 2]), [None; 2]);
    assert_eq!(tightenings(Source::Flag, false, &[(killed, 1000); 2]), [None; 2]);
    // With the whole job gone, only closeness to a limit that kills counts.
    assert_eq!(tightenings(Source::Flag, true, &[(None, 9500); 2]), [None; 2]);
    assert_eq!(tightenings(Source::Slurm, true, &[(None, 5000), (None, 9500)]), [None, Some(7600)]);
}
