//! The format of a golden case. `tests/golden/README.md` describes it.

use gantrain_graph::Tensor;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gantrain_config::{Document, Override};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Deserialize)]
pub struct Case {
    pub model: String,
    pub config: Map<String, Value>,
    pub draws: Map<String, Value>,
    pub tensors: Vec<TensorSpec>,
    pub phases: Vec<Phase>,
    #[serde(default)]
    pub trajectory: Vec<BTreeMap<String, f64>>,
}

/// How to rebuild a tensor.
#[derive(Deserialize)]
pub struct TensorSpec {
    pub name: String,
    pub shape: Vec<usize>,
    scale: f64,
    offset: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Phase {
    pub name: String,
    pub losses: BTreeMap<String, f64>,
    pub outputs: BTreeMap<String, Summary>,
    pub grads: BTreeMap<String, Summary>,
    #[serde(default)]
    pub buffers: BTreeMap<String, Summary>,
    pub grad_norm: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Summary {
    pub norm: f64,
    pub probe: f64,
}

impl Case {
    pub fn batch_size(&self) -> Result<usize> {
        self.option("batch_size")
    }

    pub fn option<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        T::deserialize(self.config.get(name).unwrap_or(&Value::Null))
            .with_context(|| format!("the option `{name}`"))
    }

    pub fn draw<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        T::deserialize(self.draws.get(name).unwrap_or(&Value::Null))
            .with_context(|| format!("the draw `{name}`"))
    }

    pub fn allow_draws(&self, known: &[&str]) -> Result<()> {
        self.draws.keys().try_for_each(|key| {
            ensure!(known.contains(&key.as_str()), "the draw `{key}` is not supported");
            Ok(())
        })
    }

    pub fn input_values(&self, name: &str) -> Result<(&[usize], Vec<f64>)> {
        let tensor = self.tensors.iter().find(|own| own.name.strip_prefix("input.") == Some(name));
        let tensor = tensor.with_context(|| format!("the case has no input `{name}`"))?;
        Ok((&tensor.shape, tensor.values()))
    }

    /// Any dimensions between the batch and the last three count as channels.
    pub fn input(&self, name: &str) -> Result<Tensor> {
        let (shape, values) = self.input_values(name)?;
        let len = values.len() / shape[0];
        let [height, width] =
            if shape.len() > 3 { [2, 1].map(|back| shape[shape.len() - back]) } else { [1; 2] };
        let shape = [len / (height * width), height, width];
        Ok(Tensor::from_fn(shape, move |sample, index| values[sample * len + index]))
    }

    /// Reads settings from the case's options. `translate` gives the `KEY=VALUE`s for each, or
    /// `None` if it is unknown. Nested options come with dotted names.
    pub fn settings<T>(
        &self,
        translate: impl Fn(&str, &Value) -> Option<Vec<String>>,
        read: impl FnOnce(&mut Document) -> Result<T>,
    ) -> Result<T> {
        let mut options =
            Vec::from_iter(self.config.iter().map(|(key, value)| (key.clone(), value)));
        let mut changes: Vec<Override> = Vec::new();
        while let Some((key, value)) = options.pop() {
            match value {
                Value::Object(inner) => options
                    .extend(inner.iter().map(|(name, value)| (format!("{key}.{name}"), value))),
                _ => changes.extend(
                    translate(&key, value)
                        .with_context(|| format!("the option {key} = {value} is not supported"))?
                        .iter()
                        .map(|change| change.parse::<Override>().unwrap()),
                ),
            }
        }
        let mut document = Document::parse(Path::new("the case"), "", &changes)?;
        let settings = read(&mut document)?;
        document.reject_unknown_keys().map(|()| settings)
    }
}

/// Translates an option that is only renamed.
pub fn renamed(names: &[(&str, &str)], key: &str, value: &Value) -> Option<Vec<String>> {
    names.iter().find(|(theirs, _)| *theirs == key).map(|(_, ours)| vec![format!("{ours}={value}")])
}

impl TensorSpec {
    pub fn values(&self) -> Vec<f64> {
        let rounded = |unit: f64| f64::from((self.offset + self.scale * unit) as f32);
        units(&self.name).take(self.shape.iter().product()).map(rounded).collect()
    }
}

impl Summary {
    pub fn of(name: &str, values: &[f64]) -> Self {
        let probe = values
            .iter()
            .zip(units(&format!("probe.{name}")))
            .map(|(value, unit)| value * unit)
            .sum();
        Self { norm: norm(values.iter().copied()), probe }
    }
}

pub fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Values in [−1, 1) that depend only on the name: FNV-1a seeds SplitMix64.
fn units(name: &str) -> impl Iterator<Item = f64> + use<> {
    let seed = name.bytes().fold(0xCBF2_9CE4_8422_2325u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01B3)
    });
    (1u64..).map(move |count| {
        let z = gantrain_host::random::split_mix(seed, count);
        (z >> 40) as f64 / f64::from(1 << 23) - 1.0
    })
}

#[test]
fn golden_tensors_follow_the_worked_example() {
    let values =
        TensorSpec { name: "input.real".into(), shape: vec![4], scale: 1.0, offset: 0.0 }.values();
    assert_eq!(values[..2], [0.9442100524902344, -0.8783606290817261]);
    let summary = Summary::of("input.real", &values);
    assert!(
        (summary.norm - 1.397221887375739).abs() < 1e-14
            && (summary.probe + 0.4950600588578027).abs() < 1e-14
    );
}
