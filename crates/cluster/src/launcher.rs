//! Runs several ranks through `mpiexec`, or through `srun` in a Slurm job.
//!
//! Launchers lose exit codes, and kill their ranks on most signals. So the ranks report on standard
//! output, and are stopped with USR1, which every launcher passes on.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gantrain_host::error::bad_input;
use gantrain_host::os::{self, Request, Watch};
use gantrain_ranks::{LAUNCHER, MpiFamily};

use crate::WorkerExit;
use crate::supervisor::{REPORT, Report, SUPERVISED};

const POLL: Duration = Duration::from_millis(20);
/// So long after the first rank has ended, a launcher that is still there gets these signals.
const LAST_RESORTS: [(Duration, Request); 2] =
    [(Duration::from_secs(15), Request::Terminate), (Duration::from_secs(20), Request::Kill)];
/// Ranks are not pinned, since each divides the cores by itself. The names are those of Open MPI 4,
/// Open MPI 5 and Intel MPI.
const FOR_MPIEXEC: [(&str, &str); 7] = [
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("I_MPI_PIN", "0"),
];

pub fn set_defaults(command: &mut Command, defaults: &[(&str, &str)]) {
    command.envs(defaults.iter().copied().filter(|(name, _)| std::env::var_os(name).is_none()));
}

fn command_for(count: usize) -> Result<Command> {
    let variable = |name| std::env::var(name).ok();
    let tasks = variable("SLURM_NTASKS").and_then(|tasks| tasks.parse::<usize>().ok());
    if tasks.is_some_and(|tasks| tasks >= count) && variable(LAUNCHER).is_none() {
        let mut command = Command::new("srun");
        command.arg("--kill-on-bad-exit=1");
        if variable("SLURM_MPI_TYPE").is_none() {
            command.arg(match gantrain_ranks::installed_family()? {
                MpiFamily::OpenMpi => "--mpi=pmix",
                MpiFamily::Mpich => "--mpi=pmi2",
            });
        }
        // The shell of `srun --pty` holds the job's tasks.
        command.args(variable("SLURM_PTY_PORT").map(|_| "--overlap"));
        // Slurm 22.05 and 23.02 do not pass this on to a step.
        command.args(variable("SLURM_CPUS_PER_TASK").map(|cpus| format!("--cpus-per-task={cpus}")));
        return Ok(command);
    }
    let launcher = gantrain_ranks::launcher().ok_or_else(|| match variable(LAUNCHER) {
        Some(name) => bad_input!("{LAUNCHER} names {name}, and there is no such program"),
        None => bad_input!(
            "--ranks needs MPI, and there is no mpiexec or mpirun on the path. Install one, such as with `apt install openmpi-bin`, `conda install mpich` or `module load openmpi`"
        ),
    })?;
    let mut command = Command::new(launcher);
    set_defaults(&mut command, &FOR_MPIEXEC);
    Ok(command)
}

/// Runs the ranks once. The report is that of the rank whose end caused the others'.
pub fn run(
    count: usize,
    flags: &[String],
    worker_exit: Option<&WorkerExit>,
    watch: &mut Watch,
) -> Result<Report> {
    let prepare = os::prepare_launcher()
        .ok_or_else(|| bad_input!("several ranks need Linux; leave out --ranks"))?;
    let mut command = command_for(count)?;
    command
        .args(["-n", &count.to_string()])
        .arg(os::program()?)
        .args(flags)
        .args(std::env::args_os().skip(1));
    command.env(SUPERVISED, serde_json::to_string(&worker_exit)?);
    prepare(command.stdin(Stdio::null()).stdout(Stdio::piped()));
    let name = command.get_program().display().to_string();
    let mut launcher =
        command.spawn().map_err(|error| bad_input!("cannot start {name}: {error}"))?;
    let inbox = read_reports(&mut launcher)?;

    let (mut reports, mut ended_at, mut resorts) =
        (Vec::new(), None, LAST_RESORTS.iter().peekable());
    while launcher.try_wait().context("cannot wait for the launcher")?.is_none() {
        if watch.poll() {
            os::signal_launcher(&mut launcher, Request::StopRanks);
        }
        match inbox.recv_timeout(POLL) {
            Ok(report) => reports.push(report),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => std::thread::sleep(POLL),
        }
        ended_at = ended_at.or((!reports.is_empty()).then(Instant::now));
        let is_due = |(after, _): &&(Duration, _)| ended_at.is_some_and(|at| at.elapsed() > *after);
        if let Some(&(_, request)) = resorts.next_if(is_due) {
            os::signal_launcher(&mut launcher, request);
        }
    }
    reports.extend(std::iter::from_fn(|| inbox.recv_timeout(10 * POLL).ok()));
    Ok(reports.into_iter().next().unwrap_or_default())
}

/// Passes on whatever else the ranks print.
fn read_reports(launcher: &mut Child) -> Result<Receiver<Report>> {
    let (outbox, inbox) = channel();
    let output = BufReader::new(launcher.stdout.take().context("the launcher has a pipe")?);
    let read = move || {
        for line in output.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            match line.split_once(REPORT).and_then(|(_, json)| serde_json::from_str(json).ok()) {
                Some(report) => drop(outbox.send(report)),
                None => {
                    if let Err(error) = writeln!(std::io::stdout(), "{line}")
                        && error.kind() != ErrorKind::BrokenPipe
                    {
                        let _ =
                            writeln!(std::io::stderr(), "error: cannot write the output: {error}");
                        let _ = outbox.send(Report::exited(1));
                    }
                }
            }
        }
    };
    std::thread::Builder::new().stack_size(1 << 17).spawn(read).context("cannot start a thread")?;
    Ok(inbox)
}
