//! What Linux and macOS share: signals, child processes and files.

use std::ffi::{CStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Once};
use std::sync::atomic::AtomicBool;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::*;
use signal_hook::flag;
use signal_hook::iterator::Signals;

use super::{End, Finished, Request, Stopper, system};

pub const SCRATCH_FOLDERS: &[&str] = &["/tmp", "/var/tmp"];

/// A write past `ulimit -f` then fails with an error that names its file, and kills nothing.
fn survive_file_size_limit() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| drop(flag::register(SIGXFSZ, Arc::default())));
}

pub fn run_main(main: fn() -> u8) -> u8 {
    survive_file_size_limit();
    main()
}

pub fn arguments() -> impl Iterator<Item = OsString> {
    std::env::args_os()
}

/// One word of a command, for pasting into a shell.
pub fn quote(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}

pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the call writes at most so many bytes, which leaves a zero at the end.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

pub fn page_size() -> usize {
    // SAFETY: this only returns a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether a part of a mapping can be given back, and so used, by itself.
pub const SPLITS_MAPPINGS: bool = true;

/// Fresh pages of zeros, or null.
pub fn map(len: usize) -> *mut u8 {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping, at a place that the system chooses, touches no other.
    let pages = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
    if pages == libc::MAP_FAILED { std::ptr::null_mut() } else { pages.cast() }
}

/// # Safety
/// These must be mapped pages that nothing uses again.
pub unsafe fn unmap(pages: *mut u8, len: usize) {
    // SAFETY: the caller vouches for them.
    unsafe { libc::munmap(pages.cast(), len) };
}

/// The abort that follows a failed allocation says enough here.
pub fn declare_refusal() {}

/// Skips the exit handlers.
pub fn exit_at_once(code: u8) -> ! {
    signal_hook::low_level::exit(code.into())
}

/// Loads a library for good. With `is_global`, those that are loaded later see its symbols.
///
/// # Safety
/// The library's initialisers must be sound.
pub unsafe fn load_library(
    path: &Path,
    is_global: bool,
) -> Result<&'static libloading::Library, libloading::Error> {
    // SAFETY: the caller vouches for the library.
    let library = unsafe {
        match is_global {
            true => Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL)?,
            false => Library::new(path)?,
        }
    };
    Ok(Box::leak(Box::new(library.into())))
}

pub fn open_file(path: &Path) -> io::Result<File> {
    let file = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

pub fn free_space(path: &Path) -> Option<u64> {
    rustix::fs::statvfs(path).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// A file with no name.
pub fn scratch_file(folder: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder)
}

pub fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

pub fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Waits for the folder's lock, and holds it until the file is closed. Not every file system has locks.
pub fn lock_folder(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|folder| folder.lock().is_ok())
}

/// On macOS, `sync_all` also flushes the disk's own cache, which a network share cannot do.
pub fn sync_file(file: &File) -> io::Result<()> {
    match file.sync_all() {
        Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) => Ok(rustix::fs::fsync(file)?),
        synced => synced,
    }
}

pub fn sync_folder(path: &Path) {
    let _ = File::open(path).and_then(|folder| folder.sync_all());
}

/// An open file stops no rename or removal here.
pub fn is_held_open(_: &io::Error) -> bool {
    false
}

/// Sets or lifts `ulimit -f`, with which tests stand in for a full disk.
pub fn limit_file_size(bytes: Option<u64>) -> io::Result<()> {
    survive_file_size_limit();
    let mut limit = getrlimit(Resource::Fsize);
    limit.current = bytes.into_iter().chain(limit.maximum).min();
    Ok(setrlimit(Resource::Fsize, limit)?)
}

/// The signals that ask a job to end. A hang-up is left alone if it is being ignored, as under `nohup`.
fn stopping() -> impl Iterator<Item = i32> {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    let ignored = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    };
    [SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU].into_iter().chain((!ignored).then_some(SIGHUP))
}

/// A repeated signal does no more than the first, since schedulers and `cargo run` send several.
pub fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::<AtomicBool>::default();
    for signal in stopping() {
        flag::register(signal, stop.clone())?;
    }
    Ok(stop)
}

/// Exits at once on a signal, for work that has nothing to save and may be waiting for input.
pub fn exit_on_signals(code: u8) -> io::Result<()> {
    for signal in stopping() {
        flag::register_conditional_shutdown(signal, code.into(), Arc::new(true.into()))?;
    }
    Ok(())
}

/// A worker's status already tells an exit from a kill.
pub fn declare_ending() {}

pub fn describe_crash(signal: i32) -> String {
    format!("signal {signal}")
}

pub fn signal_launcher(launcher: &mut Child, request: Request) {
    let signal = match request {
        Request::StopRanks => SIGUSR1,
        Request::Terminate => SIGTERM,
        Request::Kill => SIGKILL,
    };
    if let Ok(None) = launcher.try_wait() {
        // SAFETY: the launcher has not been reaped, so the id is still its own.
        unsafe { libc::kill(launcher.id().cast_signed(), signal) };
    }
}

/// A supervisor's view of the requests to stop, and of its workers.
pub struct Watch {
    signals: Signals,
    received: Vec<i32>,
}

impl Watch {
    pub fn new() -> io::Result<Self> {
        Ok(Self { signals: Signals::new(stopping().chain([SIGCHLD]))?, received: Vec::new() })
    }

    /// Whether a request has come since the last call.
    pub fn poll(&mut self) -> bool {
        let before = self.received.len();
        self.received.extend(self.signals.pending().filter(|&signal| signal != SIGCHLD));
        self.received.len() > before
    }

    pub fn stopped_by(&self) -> Option<Stopper> {
        let stopper = |&signal: &i32| match signal {
            SIGUSR1 => Stopper::TimeLimit,
            SIGTERM => Stopper::Scheduler,
            _ => Stopper::User,
        };
        self.received.iter().map(stopper).max()
    }

    /// Runs a worker to its end, and passes the requests on.
    pub fn run(&mut self, command: &mut Command) -> io::Result<Finished> {
        let kills = system::kills_for_memory();
        command.arg0(std::env::args_os().next().unwrap_or_default());
        let id = command.spawn()?.id().cast_signed();
        let (status, usage) = loop {
            for signal in self.signals.wait().filter(|&signal| signal != SIGCHLD) {
                self.received.push(signal);
                // SAFETY: the worker has not been reaped, so the id is still its own.
                unsafe { libc::kill(id, signal) };
            }
            // SAFETY: all zeros is a valid `rusage`, and both pointers are to live locals.
            let (reaped, status, usage) = unsafe {
                let mut status = 0;
                let mut usage = std::mem::zeroed::<libc::rusage>();
                (libc::wait4(id, &raw mut status, libc::WNOHANG, &raw mut usage), status, usage)
            };
            match reaped {
                0 => {}
                -1 => return Err(io::Error::last_os_error()),
                _ => break (ExitStatus::from_raw(status), usage),
            }
        };
        let end = match status.signal() {
            None => End::Exited(status.code().unwrap_or_default() as u8),
            Some(signal) if stopping().any(|stopping| stopping == signal) => End::Interrupted,
            Some(SIGKILL) if system::kills_for_memory() > kills => End::KilledInCgroup,
            Some(SIGKILL) => End::Killed,
            Some(SIGABRT) => End::Aborted,
            Some(signal) => End::Crashed(signal),
        };
        Ok(Finished {
            end,
            peak_resident: usage.ru_maxrss.unsigned_abs() * system::MAXRSS_UNIT,
            exhausted_cpu_seconds: exhausted_cpu_time(&usage),
        })
    }
}

fn exhausted_cpu_time(usage: &libc::rusage) -> Option<u64> {
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let used = seconds(usage.ru_utime) + seconds(usage.ru_stime);
    // The kernel enforces the limit by a coarser clock than the one that it reports.
    getrlimit(Resource::Cpu).current.filter(|&limit| used >= 0.95 * limit as f64 - 0.1)
}
