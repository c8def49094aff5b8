//! Notices memory that keeps growing between steps, which no plan can make up for.

use gantrain_device::Memory;
use gantrain_host::size::{MIB, Size};

/// The most readings kept. At that count every other one is dropped, so they span ever more steps.
const READINGS: usize = 16;
/// Growth is a leak if it totals `LEAST_GROWTH`, and each of the latest `INTERVALS` adds to it.
const LEAST_GROWTH: u64 = 8 * MIB;
const INTERVALS: usize = 7;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{memory} memory has grown steadily between steps, by {} over the last {steps}. That is a leak, which a smaller plan would only hide", Size(*bytes))]
pub struct Leak {
    pub memory: Memory,
    pub bytes: u64,
    pub steps: u64,
}

/// Watches the host's or the device's memory, within one stage.
#[derive(Default)]
pub struct LeakWatch {
    readings: Vec<u64>,
    steps_seen: u64,
    thinnings: u32,
}

impl LeakWatch {
    /// Records the bytes in use between two steps, apart from the state.
    pub fn observe(&mut self, bytes: u64) {
        if self.steps_seen.is_multiple_of(1 << self.thinnings) {
            if self.readings.len() == READINGS {
                self.readings = self.readings.iter().copied().step_by(2).collect();
                self.thinnings += 1;
            }
            self.readings.push(bytes);
        }
        self.steps_seen += 1;
    }

    pub fn verdict(&self, memory: Memory) -> Option<Leak> {
        let latest = self.readings.last_chunk::<{ INTERVALS + 1 }>()?;
        let bytes = latest[INTERVALS].saturating_sub(latest[0]);
        let is_steady =
            latest.windows(2).all(|pair| pair[1] >= pair[0] + bytes / (4 * INTERVALS as u64));
        (is_steady && bytes >= LEAST_GROWTH).then_some(Leak {
            memory,
            bytes,
            steps: (INTERVALS as u64) << self.thinnings,
        })
    }
}

#[test]
fn only_steady_growth_is_a_leak_however_slow() {
    let first_warning = |used: &dyn Fn(u64) -> u64| {
        let mut watch = LeakWatch::default();
        (0..100_000).find(|&step| {
            watch.observe(used(step));
            watch.verdict(Memory::Host).is_some()
        })
    };
    assert_eq!(first_warning(&|step| step * 2 * MIB), Some(7));
    assert!(
        first_warning(&|step| step * 1000 + step % 3 * 50_000).is_some_and(|step| step < 20_000)
    );
    assert_eq!(first_warning(&|step| step.min(4) * 100 * MIB), None);
    assert_eq!(first_warning(&|step| step * 10 + u64::from(step > 500) * 100 * MIB), None);
    assert_eq!(first_warning(&|step| step % 5 * 100 * MIB), None);
}
