//! `gantrain plan`: what a run will take, before it is started.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_device::{Device, GPU_CONTEXT, Limit, LimitSource, Precision, Ranks, Traffic};
use gantrain_host::error::bad_input;
use gantrain_host::size::{GIB, MIB, Size};
use gantrain_host::{HostMemory, Rank};
use gantrain_recipe::Experiment;
use gantrain_train::{RunForecast, plan};

use super::setup::Setup;
use super::terminal::{ConsoleListener, duration, print, say, table};

/// An estimate of what the driver and the kernel compiler take on the host.
const HOST_FOR_A_GPU: u64 = 4 * GIB;
/// A job holds the supervisor's process too.
const SUPERVISOR: u64 = 12 * MIB;
/// What an MPI library takes of a rank's budget. Open MPI 4.1 was seen to take 10 MiB.
const FOR_MPI: u64 = 12 * MIB;
const FOR_LAUNCHER: u64 = 36 * MIB;
/// An estimate of NCCL's buffers on each card.
const FOR_NCCL: u64 = 512 * MIB;

const EXAMPLES: &str = "\
Examples:
  gantrain plan paper.toml --memory 6GiB
  gantrain plan paper.toml --data synthetic --dry-run
  gantrain plan paper.toml --for-gpu 8GiB --ranks 4";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    setup: Setup,

    /// The run folder to write fit.toml in [default: runs/<config name>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Plan only as far as step N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,

    /// Compute nothing: this gives plans and peaks at once, but no times
    #[arg(long)]
    dry_run: bool,

    /// Make a dry run for an NVIDIA card of this size, which need not be here
    #[arg(long, value_name = "SIZE", conflicts_with_all = ["device", "memory"])]
    for_gpu: Option<Size>,

    /// Plan for one of N ranks, which need not be here; the memory is then that of each
    #[arg(long, value_name = "N", value_parser = super::ranks::how_many(), default_value_t = 1)]
    ranks: usize,
}

pub fn run(Arguments { setup, out, steps, dry_run, for_gpu, ranks }: Arguments) -> Result<()> {
    let (experiment, device) = match for_gpu {
        Some(size) => open_for_gpu(&setup, size, outside_budget(ranks))?,
        None => setup.open()?,
    };
    let device = device.with_ranks(Ranks::pretended(Rank { index: 0, count: ranks }));
    if ranks > 1 {
        device.set_aside(FOR_MPI)?;
    }
    let measures = !dry_run && for_gpu.is_none();
    say(&format!(
        "{}; {}; memory limit {}",
        experiment.recipe.describe(),
        device.describe(),
        device.limit()
    ));
    let forecast =
        plan(&experiment, &setup.folder(out)?, steps, measures, &device, &mut ConsoleListener)?;
    print(&format!("{}\n\n{}", passes(&forecast), totals(&forecast, &device)));
    Ok(())
}

/// What a card holds besides tensors.
fn outside_budget(ranks: usize) -> u64 {
    GPU_CONTEXT + if ranks > 1 { FOR_NCCL } else { 0 }
}

fn open_for_gpu(setup: &Setup, Size(card): Size, taken: u64) -> Result<(Experiment, Device)> {
    let Some(bytes) = card.checked_sub(taken).filter(|&bytes| bytes > 0) else {
        return Err(bad_input!(
            "--for-gpu {} is too small: CUDA and cuDNN take about {}. Give the card's whole memory, such as 8GiB",
            Size(card),
            Size(taken)
        ));
    };
    let (experiment, cpu) = setup.open_on_cpu_for_gpu()?;
    if cpu.precision() == Precision::F64 {
        return Err(bad_input!(
            "a GPU cannot train with `train.precision = \"f64\"`; set it to \"f32\""
        ));
    }
    let configured = experiment.config.fit.memory.filter(|&Size(own)| own < bytes);
    let limit = configured.map_or(Limit::on_host(bytes, LimitSource::ForGpu), |Size(own)| {
        Limit::on_host(own, LimitSource::Config)
    });
    Ok((experiment, cpu.absent_gpu(limit)))
}

fn passes(RunForecast { record, timed, .. }: &RunForecast) -> String {
    let rows = record.passes.iter().map(|pass| {
        let seconds = timed
            .as_ref()
            .filter(|(stage, _)| *stage == pass.stage)
            .and_then(|(_, seconds)| seconds.get(pass.name.as_str()));
        let time = seconds.map_or("-".to_owned(), |&seconds| {
            if seconds < 60.0 { format!("{seconds:.2}s") } else { duration(seconds) }
        });
        vec![
            pass.stage.clone(),
            pass.name.clone(),
            Size(pass.peak_bytes).to_string(),
            time,
            pass.plan().to_string(),
        ]
    });
    table(&Vec::from_iter(
        [["stage", "pass", "peak", "time", "plan"].map(String::from).into()]
            .into_iter()
            .chain(rows),
    ))
}

fn totals(
    RunForecast {
        record,
        fit_file,
        steps,
        checkpoint_bytes,
        offloaded_bytes,
        total_seconds,
        traffic,
        ..
    }: &RunForecast,
    device: &Device,
) -> String {
    let peak = record.passes.iter().map(|pass| pass.peak_bytes).max().unwrap_or(0);
    // Of a limit that it finds for itself, gantrain leaves 3% to the kernel.
    let request = |bytes: u64| (bytes + bytes / 10).div_ceil(MIB);
    let memory = match device.is_on_gpu() {
        true => format!(
            "a card with {} MiB free, and --mem={}M",
            (peak + outside_budget(device.rank().count)).div_ceil(MIB),
            request(HOST_FOR_A_GPU + device.occupied_on_host() + offloaded_bytes)
        ),
        false if traffic.is_some() => {
            format!("--mem={}M", request(peak + SUPERVISOR + FOR_LAUNCHER))
        }
        false => format!("--mem={}M", request(peak + SUPERVISOR)),
    };
    let time = total_seconds
        .map(|seconds| format!("about {}, for ", duration(seconds)))
        .unwrap_or_default();
    let mut rows = vec![
        ("duration", format!("{time}{steps} steps")),
        ("request", memory),
        ("checkpoint", format!("{} each", Size(*checkpoint_bytes))),
    ];
    if let Some(&Traffic { collectives, bytes }) = traffic.as_ref() {
        rows[1].1 += " for each rank";
        rows.push((
            "traffic",
            format!("{} in {collectives} collectives at each step", Size(bytes)),
        ));
    }
    let uses_disk = *offloaded_bytes > 0 && !device.is_on_gpu();
    let scratch = Size(gantrain_fit::scratch_needed(*offloaded_bytes));
    rows.extend(uses_disk.then(|| ("scratch", format!("{scratch} in `fit.scratch_dir`"))));
    rows.extend(record.sharded.then(|| ("sharded", "the optimizer state and the EMA".to_owned())));
    rows.extend(
        record
            .deviations
            .iter()
            .map(|deviation| ("exact", format!("NO: {} at {}", deviation.change, deviation.stage))),
    );
    rows.extend(record.deviations.is_empty().then(|| ("exact", "yes".to_owned())));
    rows.push(("plan", format!("{}; train with it through --fit", fit_file.display())));
    table(&Vec::from_iter(rows.into_iter().map(|(label, text)| vec![label.to_owned(), text])))
}
