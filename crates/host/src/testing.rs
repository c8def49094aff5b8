//! Helpers that the tests of several crates share.

use std::process::Command;

use crate::random::RngKey;

/// Copies of `original` with a few bytes changed, dropped, repeated or cut off, for property tests.
pub fn mangled(original: &[u8], count: usize) -> impl Iterator<Item = Vec<u8>> {
    const TELLING: &[u8] = b"\x00\x01\x7f\xff0199-.e[]{}=,\"' \n";
    (0..count).map(move |case| {
        let key = RngKey::new(1).at(case);
        let mut bytes = original.to_vec();
        for change in
            (0..=key.below(4)).map(|change| key.with(change)).take_while(|_| !original.is_empty())
        {
            let place = change.below(bytes.len() as u64) as usize;
            match change.at(0).below(10) {
                _ if bytes.len() < 2 => {}
                0 => bytes.truncate(place.max(1)),
                1 => drop(bytes.remove(place)),
                2 | 3 => drop(bytes.splice(place..place, [bytes[place]; 12])),
                4..=7 => bytes[place] = TELLING[change.at(1).below(TELLING.len() as u64) as usize],
                _ => bytes[place] = change.at(1).below(256) as u8,
            }
        }
        bytes
    })
}

/// The meter counts the whole process, so a test that reads it runs again in a process of its own.
pub fn in_own_process(test: impl FnOnce()) {
    const FLAG: &str = "GANTRAIN_TEST_ALONE";
    let thread = std::thread::current();
    // The test harness names each test's thread after it.
    let name = thread.name().filter(|&name| name != "main");
    let Some(name) = name.filter(|_| std::env::var_os(FLAG).is_none()) else { return test() };
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["--exact", name, "--include-ignored"])
        .env(FLAG, "1")
        .env("RAYON_NUM_THREADS", "2")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// The largest difference between two lists, or NaN if they differ in length or hold one.
pub fn largest_difference(a: &[f64], b: &[f64]) -> f64 {
    let differences = a.iter().zip(b).map(|(a, b)| (a - b).abs());
    let start = if a.len() == b.len() && !a.is_empty() { 0.0 } else { f64::NAN };
    differences.fold(start, |most, next| if next > most || next.is_nan() { next } else { most })
}

#[test]
fn a_nan_or_a_missing_value_is_no_small_difference() {
    assert_eq!(largest_difference(&[1.0, 5.0, 2.0], &[1.5, 3.0, 2.0]), 2.0);
    assert!(largest_difference(&[f64::NAN, 1.0], &[0.0, 2.0]).is_nan());
    assert!(largest_difference(&[1.0], &[1.0, 2.0]).is_nan());
}
