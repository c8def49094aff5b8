//! Runs that earlier releases stored still resume, sample and export as they did then.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::support::Project;

type Tensors = BTreeMap<String, (Vec<usize>, Vec<f64>)>;

fn folders(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.is_dir() && !path.ends_with("configs")).collect()
}

fn tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let read = |(name, view): (String, safetensors::tensor::TensorView)| {
        let data = view.data();
        let values = match view.dtype() {
            Dtype::F32 => {
                data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x).into()).collect()
            }
            Dtype::F64 => data.as_chunks().0.iter().map(|&x| f64::from_le_bytes(x)).collect(),
            _ => data.iter().map(|&byte| byte.into()).collect(),
        };
        (name, (view.shape().to_vec(), values))
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(read).collect()
}

#[track_caller]
fn assert_close(name: &str, actual: f64, expected: f64, bound: f64) {
    let is_close = (actual - expected).abs() <= bound * expected.abs().max(1.0);
    assert!(is_close, "{name} is {actual}, and was {expected}");
}

#[track_caller]
pub fn assert_same_tensors(actual: &Path, expected: &Path, bound: f64) {
    let actual = tensors(actual);
    let expected = tensors(expected);
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
    for (name, (shape, values)) in &expected {
        assert_eq!(&actual[name].0, shape, "{name}");
        for (&actual, &expected) in actual[name].1.iter().zip(values) {
            assert_close(name, actual, expected, bound);
        }
    }
}

/// Rounding may move a pixel to the next shade.
#[track_caller]
fn assert_same_picture(actual: &Path, expected: &Path) {
    let [actual, expected] = [actual, expected].map(|path| image::open(path).unwrap().to_rgb8());
    assert_eq!(actual.dimensions(), expected.dimensions());
    assert!(actual.iter().zip(expected.iter()).all(|(a, b)| a.abs_diff(*b) <= 1));
}

pub fn copy_run(stored: &Path) -> Project {
    let project = Project::new(&fs::read_to_string(stored.join("run/config.toml")).unwrap());
    project.copy_in(&stored.join("run"), "run");
    project
}

fn check(stored: &Path) {
    let project = copy_run(stored);
    project.run("sample run --count 2 --out sample.png").exits(0);
    assert_same_picture(&project.path("sample.png"), &stored.join("sample.png"));

    project.run("export run --out export").exits(0);
    let exports = Vec::from_iter(fs::read_dir(stored.join("export")).unwrap().map(Result::unwrap));
    assert_eq!(project.snapshot("export").len(), exports.len());
    for file in exports {
        assert_same_tensors(&project.path("export").join(file.file_name()), &file.path(), 0.0);
    }

    let expected = fs::read_to_string(stored.join("later/metrics.jsonl")).unwrap();
    let expected: Vec<Value> = expected.lines().map(|line| line.parse().unwrap()).collect();
    let last = expected.len();
    project.run(&format!("run.toml --out run --steps {last}")).exits(0).says("resuming");
    // In f32, another processor's vectors sum in another order.
    let bound = if project.read("run.toml").contains("\"f64\"") { 1e-9 } else { 1e-4 };
    assert_same_tensors(
        &project.path(&format!("run/checkpoints/step-{last:08}/weights.safetensors")),
        &stored.join("later/weights.safetensors"),
        bound,
    );
    let actual = project.json_lines("run/metrics.jsonl");
    assert_eq!(actual.len(), last);
    for (actual, expected) in actual.iter().zip(&expected) {
        for key in ["format", "step", "images", "stage", "batch_size"] {
            assert_eq!(actual[key], expected[key], "{key}");
        }
        for key in ["loss", "grad_norm"] {
            let [actual, expected] = [actual, expected].map(|line| line[key].as_object().unwrap());
            assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
            for (name, value) in expected {
                assert_close(name, actual[name].as_f64().unwrap(), value.as_f64().unwrap(), bound);
            }
        }
    }
    let preview = project.path(&format!("run/samples/step-{last:08}.png"));
    assert_same_picture(&preview, &stored.join("later/preview.png"));
    project.run("report run").exits(0);
}

fn check_every_release_of(recipe: &str) {
    let releases = folders(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases"));
    let mut runs = Vec::from_iter(releases.iter().flat_map(|release| folders(release)));
    runs.retain(|run| run.file_name().unwrap().to_str().unwrap().starts_with(recipe));
    assert!(!runs.is_empty());
    runs.iter().for_each(|run| check(run));
}

macro_rules! recipes {
    ($($recipe:ident),*) => {$(
        #[test]
        fn $recipe() {
            check_every_release_of(stringify!($recipe));
        }
    )*};
}

recipes!(pggan, pix2pix, cyclegan, lofgan, hisd, ddpm);
