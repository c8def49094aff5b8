//! `gantrain verify`: shows that the fitted plan gives the gradients of a very different one.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gantrain_config::Override;
use gantrain_train::{Comparison, verify};

use super::setup::Setup;
use super::terminal::{ConsoleListener, print, say};

const EXAMPLES: &str = "\
Examples:
  gantrain verify paper.toml --memory 6GiB";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    setup: Setup,

    /// Check the plans in this fit.toml, instead of finding some for the budget
    #[arg(long, value_name = "FILE")]
    fit: Option<PathBuf>,
}

pub fn run(Arguments { setup, fit }: Arguments) -> Result<()> {
    // Two plans may get different kernels, and TF32's rounding would hide a real difference.
    let without_tf32 = "train.tf32=false".parse::<Override>().map_err(anyhow::Error::msg)?;
    let (experiment, device) = setup.open_with(&[without_tf32])?;
    say(&format!(
        "{}; {}; memory limit {}",
        experiment.recipe.describe(),
        device.describe(),
        device.limit()
    ));
    let mut failed = Vec::new();
    verify(&experiment, fit.as_deref(), &device, &mut ConsoleListener, &mut |comparison| {
        print(&describe(comparison));
        failed.extend((!comparison.agrees()).then_some(comparison.update));
    })?;
    ensure!(
        failed.is_empty(),
        "the plans disagree in the {} update, by more than rounding explains{}",
        failed.join(" and the "),
        if device.precision().half().is_some() {
            ". Half precision is coarse, so confirm that with --set train.precision=f32"
        } else {
            ""
        }
    );
    print("The plans give the same gradients.");
    Ok(())
}

fn describe(comparison: &Comparison) -> String {
    let Comparison { update, stage, fitted, other, difference, jitter, .. } = comparison;
    let plans = fitted
        .iter()
        .map(|(pass, plan)| format!("  {pass} pass: {plan}\n    against {}\n", other[pass]));
    let jitter = jitter
        .map(|jitter| format!("; last-digit jitter of the input causes {jitter:.1e}"))
        .unwrap_or_default();
    let verdict = if comparison.agrees() { "ok" } else { "FAILED" };
    format!(
        "{update} update at {stage}\n{}  gradient difference {difference:.1e}{jitter}; bound {:.1e}: {verdict}",
        String::from_iter(plans),
        comparison.bound()
    )
}
