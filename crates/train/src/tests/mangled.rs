//! Damaged configs, flags, plans and manifests are refused or read, and never panic.

use gantrain_config::{Override, Sweep};
use gantrain_device::Precision;
use gantrain_fit::FitFile;
use gantrain_host::size::Size;
use gantrain_host::testing::mangled;
use gantrain_recipe::SchedulePoint;

use super::*;

/// Tries mangled copies of `original`. Some must be refused, or the mangling tests nothing.
#[track_caller]
fn try_all(original: &str, count: usize, mut is_accepted: impl FnMut(&str) -> bool) {
    assert!(is_accepted(original), "{original}");
    assert!(
        mangled(original.as_bytes(), count)
            .filter(|bytes| !is_accepted(&String::from_utf8_lossy(bytes)))
            .count()
            > 0
    );
}

fn is_a_config(text: &str, overrides: &[Override]) -> bool {
    let experiment = Document::parse(Path::new("a.toml"), text, overrides)
        .and_then(|document| Experiment::read(&gantrain_models::registry(), document));
    experiment.map(|experiment| experiment.recipe.stage(SchedulePoint::START).spec()).is_ok()
}

#[test]
fn sizes_flags_and_configs() {
    for size in ["8G", "8 GB", "7.5GiB", "1e3M"] {
        try_all(size, 2000, |text| text.parse::<Size>().is_ok());
    }
    try_all("model.multipliers=[1,2],'a,b'", 2000, |text| {
        text.parse().is_ok_and(|sweep| Sweep::combine(&[sweep], 9).is_ok())
    });
    for change in [
        "train.batch_size={ 4 = 8, 16 = 4 }",
        "schedule.total_kimg=1e3",
        "fit.remedies=['split']",
        "train.log_every=1e2",
    ] {
        try_all(change, 300, |text| text.parse().is_ok_and(|change| is_a_config(TINY, &[change])));
    }
    let data = ["data.path=synthetic".parse().unwrap()];
    OTHERS
        .into_iter()
        .chain([TINY])
        .for_each(|config| try_all(config, 300, |text| is_a_config(text, &data)));
}

#[test]
fn manifests_and_plans() {
    let experiment = tiny(&[]);
    let out = tempfile::tempdir().unwrap();
    let device = Device::for_tests(Precision::F32);
    start(&experiment, options(out.path(), 1), &device).run().1.unwrap();
    let manifest = out.path().join("checkpoints/step-00000001/manifest.json");
    let plan = out.path().join("fit.toml");
    let checkpoints =
        crate::checkpoint::store::Checkpoints::new(out.path().join("checkpoints"), String::new());
    try_all(&fs::read_to_string(&manifest).unwrap(), 400, |text| {
        fs::write(&manifest, text).is_ok() && checkpoints.restore(&device, u64::MAX, false).is_ok()
    });
    try_all(&fs::read_to_string(&plan).unwrap(), 400, |text| {
        fs::write(&plan, text).is_ok() && FitFile::read(&plan).is_ok()
    });
}
