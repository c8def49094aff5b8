//! `gantrain submit`: freezes a config, and hands its runs to Slurm.

use std::fs;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gantrain_cluster::slurm::{JobCommand, JobRecord, Script, sbatch};
use gantrain_config::{Override, Sweep};
use gantrain_fit::FitFile;
use gantrain_host::error::bad_input;
use gantrain_host::files::{prepare_folder, write_text};
use gantrain_host::size::MIB;
use gantrain_recipe::Experiment;
use gantrain_train::{Branch, check_ranks};

use super::branch::{BranchFlags, flags_for};
use super::setup::Setup;
use super::sweep;
use super::terminal::{print, quoted, say};

const EXAMPLES: &str = "\
Examples:
  gantrain submit paper.toml --time 24:00:00 --mem 16G --gpus 1
  gantrain submit paper.toml --time 24:00:00 --nodes 2 --gpus 4    eight ranks";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    setup: Setup,

    /// The run folder, or for a sweep the folder of its runs [default: runs/<config name>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Print the job script, and submit nothing
    #[arg(long)]
    dry_run: bool,

    /// Run only the preflight, as `gantrain plan` does, on a compute node
    #[arg(long, conflicts_with_all = ["fit", "from"])]
    plan: bool,

    /// A run for each value, as a job array; repeat it for every combination
    #[arg(long, value_name = "KEY=A,B,C")]
    sweep: Vec<Sweep>,

    /// Stop after step N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,

    /// Start from the plans in this fit.toml, and keep to them unless --auto-fit is given
    #[arg(long, value_name = "FILE")]
    fit: Option<PathBuf>,

    /// Change plans on running out of memory, which is the default without --fit
    #[arg(long)]
    auto_fit: bool,

    /// Resume although the data has changed, which marks the run as not exact
    #[arg(long, conflicts_with = "plan")]
    allow_changed_data: bool,

    #[command(flatten)]
    branch: BranchFlags,

    #[command(flatten, next_help_heading = "Resources (each replaces its key in [cluster])")]
    resources: Resources,
}

#[derive(clap::Args)]
struct Resources {
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    #[arg(long, value_name = "NAME")]
    qos: Option<String>,
    /// The time limit of one job, as sbatch takes it: 90, 12:00:00 or 2-00
    #[arg(long)]
    time: Option<String>,
    /// Host memory, such as 16G, or 16000 for mebibytes
    #[arg(long, value_name = "SIZE")]
    mem: Option<String>,
    #[arg(long, value_name = "N", visible_alias = "cpus-per-task")]
    cpus: Option<usize>,
    /// A count, or a type and a count: a100:1, or gpu:a100:1 as for --gres
    #[arg(long, value_name = "[TYPE:]N", alias = "gres", alias = "gpus-per-node")]
    gpus: Option<String>,
    /// Train on N nodes, with a rank for each card; --mem and --gpus are then for each node, and --cpus for each rank
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroU16>,
    /// The ranks on each node [default: one for each card]
    #[arg(long, value_name = "N", visible_alias = "ntasks-per-node")]
    ranks_per_node: Option<NonZeroU16>,
}

impl Resources {
    fn overrides(&self) -> Vec<Override> {
        let Self { partition, account, qos, time, mem, cpus, gpus, nodes, ranks_per_node } = self;
        // Slurm takes a bare number as mebibytes. One that is too large for that has always been bytes.
        let mem = &mem.clone().map(|own| match own.parse::<u64>() {
            Ok(..MIB) => format!("{own}M"),
            _ => own,
        });
        let flags = [
            ("partition", "partition", partition),
            ("account", "account", account),
            ("qos", "qos", qos),
            ("time", "time", time),
            ("mem", "memory", mem),
            ("gpus", "gpus", gpus),
        ];
        let texts = flags.into_iter().filter_map(|(flag, key, value)| {
            Some(Override::from_flag(
                &format!("--{flag}"),
                &format!("cluster.{key}"),
                value.as_ref()?,
            ))
        });
        let [nodes, each] = [nodes, ranks_per_node].map(|own| own.map(|own| own.get().into()));
        let counts = [("cpus", *cpus), ("nodes", nodes), ("ranks_per_node", each)];
        let counts = counts
            .into_iter()
            .filter_map(|(key, count)| format!("cluster.{key}={}", count?).parse().ok());
        texts.chain(counts).collect()
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let out = std::path::absolute(arguments.setup.folder(arguments.out.clone())?)?;
    let mut branch = arguments.branch.branch()?;
    let runs = runs(&arguments, &out, &mut branch)?;
    // Each submission has a folder of its own, so that none changes a job that is queued.
    let folder = (1..)
        .map(|count| out.join("slurm").join(count.to_string()))
        .find(|folder| !folder.exists())
        .unwrap_or_default();
    let config = |index: usize| {
        folder.join(if runs.len() > 1 {
            format!("config-{index}.toml")
        } else {
            "config.toml".to_owned()
        })
    };
    let tasks = Vec::from_iter(
        runs.iter()
            .enumerate()
            .map(|(index, (run, _))| JobCommand { config: config(index), run: run.clone() }),
    );
    let path = folder.join("job.sh");
    let fit = arguments.fit.as_deref().map(FitFile::read).transpose()?;

    let mut words = Vec::from_iter(if arguments.plan {
        Some("plan".to_owned())
    } else {
        (arguments.auto_fit || fit.is_none()).then(|| "--auto-fit".to_owned())
    });
    words.extend(arguments.allow_changed_data.then(|| "--allow-changed-data".to_owned()));
    words.extend(branch.as_ref().map(flags_for).transpose()?.into_iter().flatten());
    words.extend(arguments.setup.device_flags());
    words
        .extend(arguments.steps.iter().flat_map(|steps| ["--steps".to_owned(), steps.to_string()]));
    words.extend(
        fit.iter()
            .flat_map(|_| ["--fit".to_owned(), folder.join("fit.toml").display().to_string()]),
    );
    let name = out.file_name().unwrap_or_default().to_string_lossy();
    let program = std::env::current_exe()?;
    let script = Script {
        cluster: &runs[0].1.config.cluster,
        name: &name,
        path: &path,
        program: &program,
        arguments: &words,
        tasks: &tasks,
        trains: !arguments.plan,
    }
    .text()?;
    if !cfg!(feature = "gpu") && script.contains("#SBATCH --gres=gpu") {
        say(
            "WARNING: the job asks for GPUs, and this gantrain would train on the CPU. Build it with --features cuda",
        );
    }
    let cluster = &runs[0].1.config.cluster;
    if cluster.gpu_count() > 1 && cluster.layout().is_none() {
        say(
            "WARNING: the job asks for several GPUs, and would train on one. Add --nodes 1 to use them all",
        );
    }
    if arguments.dry_run {
        print(script.trim_end());
        return Ok(());
    }
    if let Some((run, job_record)) = runs
        .iter()
        .find_map(|(run, _)| Some((run, JobRecord::read(run).filter(JobRecord::is_queued)?)))
    {
        return Err(bad_input!(
            "{} already has job {}. Wait for it or cancel it, or choose another folder with --out",
            run.display(),
            job_record.id
        ));
    }

    prepare_folder(&folder)?;
    for (task, (_, experiment)) in tasks.iter().zip(&runs) {
        write_text(&task.config, &toml::to_string(&experiment.resolved)?)?;
    }
    fit.iter().try_for_each(|fit| write_text(&folder.join("fit.toml"), &fit.to_toml()?))?;
    write_text(&path, &script)?;
    let id = sbatch(&[], &path, &[]).inspect_err(|_| discard(&folder))?;
    for (index, (run, _)) in runs.iter().enumerate() {
        let id = if runs.len() > 1 { format!("{id}_{index}") } else { id.clone() };
        // A job that starts at once has written a fuller `JobRecord` itself.
        if JobRecord::read(run).is_none_or(|job_record| job_record.id != id) {
            JobRecord::new(id.clone())
                .write(run)
                .with_context(|| format!("job {id} is submitted, but not recorded"))?;
        }
    }
    print(&id);
    say(&format!(
        "Submitted job {id}. Its script and logs are in {}\nWatch it with: gantrain status {}",
        folder.display(),
        quoted(&out)
    ));
    Ok(())
}

/// Each run's folder and experiment, checked as far as a login node can.
fn runs(
    arguments: &Arguments,
    out: &Path,
    branch: &mut Option<Branch>,
) -> Result<Vec<(PathBuf, Experiment)>> {
    let runs = sweep::runs(&arguments.sweep, out)?;
    branch.iter_mut().for_each(|branch| branch.follow(runs.iter().map(|(run, _)| &**run)));
    let check = |(run, changes): (PathBuf, Vec<Override>)| {
        let changes = [arguments.resources.overrides(), changes].concat();
        let experiment = sweep::check(&arguments.setup, &run, &changes, branch.as_mut())?;
        // Set-up lines may copy the data to the node first.
        if experiment.config.cluster.setup.is_empty() && !arguments.dry_run {
            sweep::check_data_exists(&experiment)?;
        }
        if let Some((nodes, each)) = experiment.config.cluster.layout() {
            check_ranks(&*experiment.recipe, nodes * each, arguments.steps)?;
        }
        Ok((run, experiment))
    };
    let runs = runs.into_iter().map(check).collect::<Result<Vec<_>>>()?;
    if let Some(branch) = branch.as_ref().filter(|_| !arguments.dry_run) {
        runs.iter().for_each(|(run, _)| branch.hold_for(run));
    }
    Ok(runs)
}

/// Removes a refused submission, and the folders that were made only for it.
fn discard(folder: &Path) {
    let _ = fs::remove_dir_all(folder);
    let _ = folder.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
}
