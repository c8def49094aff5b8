//! Checks the training code against losses and gradients from the reference implementations.

mod case;
mod subject;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use case::{Case, TensorSpec, renamed};
use case::{Phase, Summary, norm};
pub use subject::Subject;

use gantrain_device::{Device, Precision};
use gantrain_engine::{Offload, PENALTY, Plan, Plans};

use crate::stylegan2::{PATH_PENALTY, R1_PENALTY};

const SAMPLE: &str = "sample";

/// What a phase gave, under the case's own names and layouts.
#[derive(Default)]
pub struct Computed {
    pub losses: BTreeMap<String, f64>,
    pub outputs: BTreeMap<String, Vec<f64>>,
    pub grads: BTreeMap<String, Vec<f64>>,
}

impl Computed {
    /// Adds the weighted sum of those terms that are there, if any are.
    pub fn total(&mut self, name: &str, terms: &[(&str, f64)]) {
        let found =
            terms.iter().filter_map(|(term, weight)| Some(self.losses.get(*term)? * weight));
        self.losses.extend(found.reduce(|a, b| a + b).map(|sum| (name.to_owned(), sum)));
    }

    /// Drops `d_` and `g_` from the losses' names, and adds their `total`.
    pub fn drop_prefixes(&mut self) {
        let total = self.losses.values().sum();
        let their_term = |(name, value): (String, f64)| {
            (name.trim_start_matches("d_").trim_start_matches("g_").to_owned(), value)
        };
        self.losses = std::mem::take(&mut self.losses)
            .into_iter()
            .map(their_term)
            .chain([("total".to_owned(), total)])
            .collect();
    }

    pub fn add_input_gradient_norms(&mut self, batch_size: usize) {
        if let Some(gradient) = self.outputs.get("input_grad") {
            let norms = gradient
                .chunks(gradient.len() / batch_size)
                .map(|sample| norm(sample.iter().copied()));
            self.outputs.insert("input_grad_norms".to_owned(), norms.collect());
        }
    }
}

pub fn plans_of(plan_for: PlanFor) -> Plans {
    [
        super::DISCRIMINATOR,
        PENALTY,
        super::GENERATOR,
        super::ddpm::DENOISER,
        PATH_PENALTY,
        R1_PENALTY,
        SAMPLE,
    ]
    .map(|pass| (pass.to_owned(), plan_for(pass)))
    .into()
}

/// The plan for each pass.
pub type PlanFor<'p> = &'p dyn Fn(&str) -> Plan;

struct Tolerance {
    value: f64,
    /// The bound for the losses of a trajectory, after its first iteration.
    drifted: f64,
    gradient: f64,
    /// A share of the phase's largest gradient. It is added to every bound, and is the bound for a zero.
    floor: f64,
    zero: f64,
}

const F64: Tolerance =
    Tolerance { value: 1e-5, drifted: 1e-5, gradient: 1e-5, floor: 1e-12, zero: 1e-10 };
/// One flipped ReLU moves a gradient by up to 2% in networks this small.
const F32: Tolerance =
    Tolerance { value: 1e-4, drifted: 1e-2, gradient: 2e-2, floor: 1e-6, zero: 1e-5 };
/// NVIDIA's tensor cores keep 10 of an f32's 23 mantissa bits.
const TF32: Tolerance =
    Tolerance { value: 1e-2, drifted: 1e-1, gradient: 1e-1, floor: 1e-3, zero: 1e-3 };
const BETWEEN_PLANS: f64 = 1e-9;

fn tolerance(device: &Device) -> Tolerance {
    match device.precision() {
        Precision::F64 => F64,
        Precision::F32 if device.name().starts_with("cuda") => TF32,
        _ => F32,
    }
}

type ReadSubject = fn(&Case) -> Result<Box<dyn Subject>>;

/// Each recipe's cases are a test of their own, named for the recipe.
macro_rules! recipes {
    ($($recipe:ident),*) => {
        const SUBJECTS: &[(&str, ReadSubject)] =
            &[$((stringify!($recipe), crate::$recipe::golden::subject)),*];

        mod golden_cases {$(
            #[test]
            fn $recipe() {
                super::check_cases(|model| model == stringify!($recipe));
            }
        )*}
    };
}

recipes!(pggan, lofgan, pix2pix, cyclegan, hisd, ddpm, stylegan2);

fn subject(case: &Case) -> Result<Box<dyn Subject>> {
    match SUBJECTS.iter().find(|(name, _)| *name == case.model) {
        Some((_, read)) => read(case),
        None => bail!("there is no recipe called `{}`", case.model),
    }
}

/// Pairs of plans: the penalty's, and every other pass's. The first is unsplit.
fn plans(batch_size: usize) -> Vec<(Plan, Plan)> {
    let uneven = (2..batch_size).find(|&chunk| !batch_size.is_multiple_of(chunk));
    let chunks = [None, Some(1)].into_iter().chain(uneven.map(Some));
    let plan = |chunk, recompute, offload| Plan { chunk, recompute, offload, ..Plan::default() };
    let uniform = chunks.flat_map(|chunk| {
        (0..=Plan::DEEPEST).map(move |recompute| plan(chunk, recompute, Offload::Nothing))
    });
    let offloading = [
        plan(None, 1, Offload::Activations),
        plan(Some(1), 2, Offload::Activations),
        Plan { tile: Some(1500), ..plan(None, 0, Offload::Nothing) },
        Plan { tile: Some(700), ..plan(uneven.or(Some(1)), 2, Offload::Weights) },
    ];
    let mixed = (plan(Some(2), 1, Offload::State), plan(uneven.or(Some(1)), 0, Offload::Nothing));
    uniform.chain(offloading).map(|plan| (plan, plan)).chain([mixed]).collect()
}

/// `GANTRAIN_GOLDEN_PLANS` takes the first so many plans, since a GPU compiles kernels for every
/// chunk size. Without it, the CPU takes them all in f64, and in f32 the first and the last three.
fn plans_for(device: &Device, batch_size: usize) -> Vec<(Plan, Plan)> {
    let mut plans = plans(batch_size);
    match std::env::var("GANTRAIN_GOLDEN_PLANS") {
        Ok(count) => plans.truncate(count.parse().unwrap()),
        Err(_) if device.is_on_gpu() || device.precision() == Precision::F64 => {}
        Err(_) => drop(plans.drain(1..plans.len() - 3)),
    }
    plans
}

fn check_losses(
    computed: &BTreeMap<String, f64>,
    expected: &BTreeMap<String, f64>,
    tolerance: f64,
) -> Result<()> {
    for (name, expected) in expected {
        let actual = computed.get(name).with_context(|| format!("no loss called `{name}`"))?;
        ensure!(
            (actual - expected).abs() <= tolerance * expected.abs().max(0.01),
            "`{name}` is {actual}, not {expected}"
        );
    }
    Ok(())
}

fn check_against_file(computed: &Computed, phase: &Phase, tolerance: &Tolerance) -> Result<()> {
    let check = |name: &str, actual: Summary, expected: Summary, bound: f64| {
        let close = (actual.norm - expected.norm).abs() <= bound
            && (actual.probe - expected.probe).abs() <= bound;
        ensure!(close, "`{name}` is {actual:?}, not within {bound:e} of {expected:?}");
        Ok(())
    };
    ensure!(
        phase.losses.len() + phase.outputs.len() + phase.grads.len() > 0,
        "the phase expects nothing"
    );
    check_losses(&computed.losses, &phase.losses, tolerance.value)?;
    for (name, &expected) in phase.outputs.iter().chain(&phase.buffers) {
        let values =
            computed.outputs.get(name).with_context(|| format!("no output called `{name}`"))?;
        check(name, Summary::of(name, values), expected, tolerance.value * expected.norm)?;
    }
    let top = phase.grads.values().map(|summary| summary.norm).fold(0.0, f64::max);
    for name in phase.grads.keys().chain(computed.grads.keys()) {
        let expected = phase.grads.get(name).copied().unwrap_or(Summary { norm: 0.0, probe: 0.0 });
        let is_zero = expected.norm < tolerance.zero * top;
        let bound = if is_zero {
            tolerance.zero * top
        } else {
            tolerance.gradient * expected.norm + tolerance.floor * top
        };
        check(
            name,
            Summary::of(name, computed.grads.get(name).map_or(&[], Vec::as_slice)),
            expected,
            bound,
        )?;
    }
    if let Some(expected) = phase.grad_norm {
        let actual = norm(computed.grads.values().flatten().copied());
        ensure!(
            (actual - expected).abs() <= tolerance.gradient * expected,
            "the gradient's norm is {actual}, not {expected}"
        );
    }
    Ok(())
}

/// Compares element by element, which the file's summaries cannot do.
fn check_against_unsplit(computed: &Computed, unsplit: &Computed) -> Result<()> {
    for (name, expected) in &unsplit.losses {
        ensure!(
            (computed.losses[name] - expected).abs() <= BETWEEN_PLANS * expected.abs().max(0.01),
            "`{name}` differs between plans"
        );
    }
    for (actual, expected) in
        [(&computed.outputs, &unsplit.outputs), (&computed.grads, &unsplit.grads)]
    {
        ensure!(actual.keys().eq(expected.keys()), "the plans give different sets of results");
        let rounding = 1e-14 * norm(expected.values().flatten().copied());
        for (name, expected) in expected {
            let error = norm(actual[name].iter().zip(expected).map(|(a, b)| a - b));
            ensure!(
                error <= BETWEEN_PLANS * norm(expected.iter().copied()) + rounding,
                "`{name}` differs between plans by {error:e}"
            );
        }
    }
    Ok(())
}

fn check_case(text: &str) -> Result<()> {
    let case: Case = serde_json::from_str(text)?;
    ensure!(!case.phases.is_empty(), "the case has no phases");
    let subject = subject(&case)?;
    for device in Device::all_for_tests() {
        let precision = device.precision();
        let tolerance = tolerance(&device);
        let mut unsplit = BTreeMap::new();
        for (penalty, others) in plans_for(&device, case.batch_size()?) {
            let plan_for = |pass: &str| if pass.ends_with(PENALTY) { penalty } else { others };
            let context =
                |part: &str| format!("{part} in {precision:?} with {others} (penalty: {penalty})");
            for phase in &case.phases {
                let mut check = || {
                    let computed = device.retry_autotune(|| {
                        subject::compute(&*subject, &case, &phase.name, &device, &plan_for)
                    })?;
                    check_against_file(&computed, phase, &tolerance)?;
                    if let Some(unsplit) =
                        unsplit.get(&phase.name).filter(|_| precision == Precision::F64)
                    {
                        check_against_unsplit(&computed, unsplit)?;
                    }
                    unsplit.entry(&phase.name).or_insert(computed);
                    anyhow::Ok(())
                };
                check().with_context(|| context(&phase.name))?;
            }

            // WGAN's last bias has a gradient of zero. Summed over tiles in f32 it is about 1e-8,
            // which Adam's first step turns into most of the learning rate.
            if others.tile.is_some() && precision != Precision::F64 {
                continue;
            }
            let trajectory = device
                .retry_autotune(|| subject::trajectory(&*subject, &case, &device, &plan_for))?;
            for (iteration, (actual, expected)) in
                trajectory.iter().zip(&case.trajectory).enumerate()
            {
                check_losses(
                    actual,
                    expected,
                    if iteration == 0 { tolerance.value } else { tolerance.drifted },
                )
                .with_context(|| context(&format!("iteration {iteration}")))?;
            }
        }
    }
    Ok(())
}

fn own_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/golden")
}

#[test]
fn golden_folder_holds_no_other_cases() {
    check_cases(|model| SUBJECTS.iter().all(|(name, _)| *name != model));
}

/// A file that cannot be read has the model "".
fn check_cases(is_wanted: fn(&str) -> bool) {
    let folder = std::env::var_os("GANTRAIN_GOLDEN_DIR").map_or_else(own_folder, PathBuf::from);
    let entries =
        fs::read_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    });
    let only = std::env::var("GANTRAIN_GOLDEN_ONLY").unwrap_or_default();
    files.retain(|file| {
        only.split(',').any(|start| file.file_name().unwrap().to_string_lossy().starts_with(start))
    });
    files.sort();
    assert!(!files.is_empty(), "{} holds no cases", folder.display());
    files.retain(|file| {
        let case: Option<serde_json::Value> =
            fs::read(file).ok().and_then(|text| serde_json::from_slice(&text).ok());
        is_wanted(case.as_ref().and_then(|case| case["model"].as_str()).unwrap_or_default())
    });

    let check = |file: &PathBuf| {
        let result =
            fs::read_to_string(file).map_err(Into::into).and_then(|text| check_case(&text));
        println!("{}: {}", file.display(), if result.is_ok() { "ok" } else { "FAILED" });
        result.err().map(|error| format!("{}: {error:#}", file.display()))
    };
    // Cases would compete for a GPU's memory.
    let failures: Vec<_> = match Device::all_for_tests().iter().any(Device::is_on_gpu) {
        true => files.iter().filter_map(check).collect(),
        false => std::thread::scope(|scope| {
            let threads = Vec::from_iter(files.iter().map(|file| scope.spawn(|| check(file))));
            threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
        }),
    };
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn golden_check_fails_on_a_wrong_or_unknown_case() {
    let original: serde_json::Value =
        serde_json::from_slice(&fs::read(own_folder().join("pggan-wgangp-a.json")).unwrap())
            .unwrap();
    for (pointer, value) in [
        ("/phases/1/grads/dis.8x8.Conv0.bias/probe", serde_json::json!(0.00603)),
        ("/phases/0/outputs/d_real/norm", 0.9795.into()),
        ("/config/mbstd_group_size", 4.into()),
        ("/config/variant", "stylegan".into()),
        ("/model", "stylegan".into()),
        ("/phases/2/name", "encoder".into()),
        ("/tensors/0/name", "gen.4x4.Other.weight".into()),
    ] {
        let mut case = original.clone();
        *case.pointer_mut(pointer).unwrap() = value;
        assert!(check_case(&case.to_string()).is_err(), "{pointer}");
    }
}
