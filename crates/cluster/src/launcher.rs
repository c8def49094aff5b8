//! Runs several ranks through `mpiexec`, or through `srun` in a Slurm job.
//!
//! Launchers lose exit codes, and kill their ranks on most signals. So the ranks report on standard
//! output, and are stopped with USR1, which every launcher passes on.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gantrain_host::error::bad_input;
use gantrain_ranks::{LAUNCHER, MpiFamily};
use signal_hook::consts::{SIGCHLD, SIGKILL, SIGTERM, SIGUSR1};

use crate::WorkerExit;
use crate::supervisor::{REPORT, Report, SUPERVISED};
use crate::worker::{self, Watch};

const POLL: Duration = Duration::from_millis(20);
/// So long after the first rank has ended, a launcher that is still there gets these signals.
const LAST_RESORTS: [(Duration, i32); 2] =
    [(Duration::from_secs(15), SIGTERM), (Duration::from_secs(20), SIGKILL)];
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
    worker::set_defaults(&mut command, &FOR_MPIEXEC);
    Ok(command)
}

/// Runs the ranks once. The report is that of the rank whose end caused the others'.
pub fn run(count: usize, worker_exit: Option<&WorkerExit>, watch: &mut Watch) -> Result<Report> {
    let mut command = command_for(count)?;
    command
        .args(["-n", &count.to_string()])
        .arg(worker::program())
        .args(std::env::args_os().skip(1));
    command.env(SUPERVISED, serde_json::to_string(&worker_exit)?);
    // In a group of its own, the launcher does not get the terminal's Ctrl-C.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0);
    let supervisor = std::process::id();
    // SAFETY: the closure makes only system calls that may follow a fork.
    unsafe {
        command.pre_exec(move || {
            worker::die_with(supervisor, SIGTERM);
            Ok(())
        })
    };
    let name = command.get_program().display().to_string();
    let mut launcher =
        command.spawn().map_err(|error| bad_input!("cannot start {name}: {error}"))?;
    let inbox = read_reports(&mut launcher)?;

    let (mut reports, mut ended_at, mut resorts) =
        (Vec::new(), None, LAST_RESORTS.iter().peekable());
    let id = launcher.id().cast_signed();
    // SAFETY: it is called only while the launcher has not been reaped, so the id is still its own.
    let send = |signal| unsafe { libc::kill(id, signal) };
    while launcher.try_wait().context("cannot wait for the launcher")?.is_none() {
        for signal in watch.signals.pending().filter(|&signal| signal != SIGCHLD) {
            watch.received.push(signal);
            send(SIGUSR1);
        }
        match inbox.recv_timeout(POLL) {
            Ok(report) => reports.push(report),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => std::thread::sleep(POLL),
        }
        ended_at = ended_at.or((!reports.is_empty()).then(Instant::now));
        let is_due = |(after, _): &&(Duration, _)| ended_at.is_some_and(|at| at.elapsed() > *after);
        resorts.next_if(is_due).map(|&(_, signal)| send(signal));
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
                        let _ = outbox.send(Report { code: Some(1), ..Report::default() });
                    }
                }
            }
        }
    };
    std::thread::Builder::new().stack_size(1 << 17).spawn(read).context("cannot start a thread")?;
    Ok(inbox)
}
