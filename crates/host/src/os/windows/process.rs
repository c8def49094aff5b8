//! Windows' console events and child processes.
//!
//! An exit code is all that a dead process leaves, and whoever kills it chooses that code. So a
//! worker and its supervisor also share three named events. A Job Object is not used to tie them
//! together, since it would hide the limits of a job that the user has put them in.

use std::io;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::sleep;
use std::time::Duration;

use windows_sys::Win32::Foundation::*;
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::Diagnostics::Debug::*;
use windows_sys::Win32::System::Threading::*;
use windows_sys::core::BOOL;

use crate::os::{End, Finished, Request, Stopper};

/// The main thread's size on Linux and macOS. Here it would be 1 MiB.
const STACK: usize = 8 << 20;
const POLL_MILLISECONDS: u32 = 20;
const EVENT_DELAY: Duration = Duration::from_millis(100);
const TIME_TO_SAVE: Duration = Duration::from_secs(60);
/// The code with which Rust ends after a panic.
const PANICKED: i32 = 101;

static STOP: OnceLock<Arc<AtomicBool>> = OnceLock::new();
static EXIT_CODE_ON_STOP: OnceLock<u8> = OnceLock::new();
/// In a worker, the events that it shares with its supervisor.
static SHARED: OnceLock<Events> = OnceLock::new();

pub fn run_main(main: fn() -> u8) -> u8 {
    match std::thread::Builder::new().name("main".into()).stack_size(STACK).spawn(main) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => main(),
    }
}

fn terminate(code: u32) -> ! {
    // SAFETY: this only ends the process.
    unsafe { TerminateProcess(GetCurrentProcess(), code) };
    std::process::abort()
}

pub fn exit_at_once(code: u8) -> ! {
    declare_ending();
    terminate(code.into())
}

fn request_stop() {
    match (EXIT_CODE_ON_STOP.get(), STOP.get()) {
        (Some(&code), _) => exit_at_once(code),
        (None, Some(stop)) => stop.store(true, SeqCst),
        (None, None) => terminate(STATUS_CONTROL_C_EXIT.cast_unsigned()),
    }
}

/// Runs on a thread of its own. For a closed window, a log-off or a shutdown, Windows ends the
/// process when this returns, or after about five seconds.
extern "system" fn on_console_event(event: u32) -> BOOL {
    request_stop();
    if event > CTRL_BREAK_EVENT {
        loop {
            std::thread::park();
        }
    }
    TRUE
}

fn handle_console_events() -> io::Result<()> {
    // SAFETY: the handler is a plain function, which any thread may run.
    match unsafe { SetConsoleCtrlHandler(Some(on_console_event), TRUE) } {
        0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    let stop = STOP.get_or_init(Arc::default).clone();
    handle_console_events().map(|()| stop)
}

pub fn exit_on_signals(code: u8) -> io::Result<()> {
    EXIT_CODE_ON_STOP.get_or_init(|| code);
    handle_console_events()
}

/// # Safety
/// The handle must be null, or one that nothing else owns.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: the caller vouches for it.
    unsafe { HandleOrNull::from_raw_handle(handle) }.try_into().map_err(|_| io::Error::last_os_error())
}

/// It stays set until it is taken.
struct Event(OwnedHandle);

impl Event {
    fn set(&self) {
        // SAFETY: the handle is live.
        unsafe { SetEvent(self.0.as_raw_handle()) };
    }

    fn take(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { WaitForSingleObject(self.0.as_raw_handle(), 0) == WAIT_OBJECT_0 }
    }
}

struct Events {
    stop: Event,
    /// The worker is about to exit by itself.
    ending: Event,
    /// An allocation has failed in the worker.
    refusal: Event,
}

impl Events {
    fn of(supervisor: u32) -> io::Result<Self> {
        let event = |name: &str| {
            let name = super::wide(format!(r"Local\gantrain-{supervisor}-{name}"));
            // SAFETY: the name ends in a zero, and the handle is new even if the event is not.
            unsafe { owned(CreateEventW(std::ptr::null(), FALSE, FALSE, name.as_ptr())) }.map(Event)
        };
        Ok(Self { stop: event("stop")?, ending: event("ending")?, refusal: event("refusal")? })
    }
}

/// Also has this process follow the supervisor's requests to stop.
pub fn die_with(supervisor: u32) {
    // SAFETY: the handle is new.
    let parent = unsafe { owned(OpenProcess(PROCESS_SYNCHRONIZE, FALSE, supervisor)) };
    let (Ok(parent), Ok(events)) = (parent, Events::of(supervisor)) else { terminate(1) };
    let events = SHARED.get_or_init(|| events);
    let _ = std::thread::Builder::new().stack_size(1 << 16).spawn(move || {
        let handles = [parent.as_raw_handle(), events.stop.0.as_raw_handle()];
        // SAFETY: there are two handles, and both are live.
        while unsafe { WaitForMultipleObjects(2, handles.as_ptr(), FALSE, INFINITE) }
            == WAIT_OBJECT_0 + 1
        {
            request_stop();
        }
        // With its output in a pipe, PowerShell kills the supervisor on Ctrl-C, which this process
        // gets at about the same time.
        sleep(EVENT_DELAY);
        if STOP.get().is_some_and(|stop| stop.load(SeqCst)) {
            sleep(TIME_TO_SAVE);
        }
        terminate(1)
    });
}

/// Tells the supervisor that the exit code which follows is this process's own.
pub fn declare_ending() {
    SHARED.get().inspect(|events| events.ending.set());
}

/// It allocates nothing.
pub fn declare_refusal() {
    SHARED.get().inspect(|events| events.refusal.set());
}

pub fn describe_crash(code: i32) -> String {
    format!("exception {code:#010X}")
}

fn end_of(code: i32, is_own_code: bool, was_refused: bool) -> End {
    match code {
        0..=255 if is_own_code || code == PANICKED => End::Exited(code as u8),
        STATUS_CONTROL_C_EXIT => End::Interrupted,
        STATUS_NO_MEMORY | STATUS_COMMITMENT_LIMIT => End::Refused,
        // Every abort has this code.
        STATUS_STACK_BUFFER_OVERRUN if was_refused => End::Refused,
        // `taskkill` and Task Manager kill with 1, and PowerShell with -1.
        -1.. => End::Killed,
        _ => End::Crashed(code),
    }
}

pub struct Watch {
    stop: Arc<AtomicBool>,
    events: Events,
}

impl Watch {
    pub fn new() -> io::Result<Self> {
        // A dead worker would otherwise wait for someone to close a dialog. It inherits the mode.
        // SAFETY: this only sets flags of the process.
        unsafe { SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX) };
        Ok(Self { stop: stop_flag()?, events: Events::of(std::process::id())? })
    }

    /// Passing a request on twice does no harm here.
    pub fn poll(&mut self) -> bool {
        self.stop.load(SeqCst)
    }

    pub fn stopped_by(&self) -> Option<Stopper> {
        self.stop.load(SeqCst).then_some(Stopper::User)
    }

    pub fn run(&mut self, command: &mut Command) -> io::Result<Finished> {
        let mut worker = command.spawn()?;
        let handle = worker.as_raw_handle();
        let (mut peak_resident, mut is_running) = (0, true);
        while is_running {
            // SAFETY: the handle lives as long as `worker`.
            is_running = unsafe { WaitForSingleObject(handle, POLL_MILLISECONDS) } == WAIT_TIMEOUT;
            peak_resident = peak_resident.max(super::memory::peak_of(handle).unwrap_or(0));
            // The console tells the worker too, unless that had not started yet.
            if self.poll() {
                self.events.stop.set();
            }
        }
        let code = worker.wait()?.code().unwrap_or_default();
        let end = end_of(code, self.events.ending.take(), self.events.refusal.take());
        Ok(Finished { end, peak_resident, exhausted_cpu_seconds: None })
    }
}

pub fn program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

pub fn allowed_cores() -> String {
    String::new()
}

pub fn prepare_launcher() -> Option<fn(&mut Command)> {
    None
}

pub fn signal_launcher(launcher: &mut Child, _: Request) {
    let _ = launcher.kill();
}

#[test]
fn a_failed_allocation_is_told_from_other_deaths() {
    assert_eq!(end_of(STATUS_STACK_BUFFER_OVERRUN, false, true), End::Refused);
    assert_eq!(end_of(STATUS_COMMITMENT_LIMIT, false, false), End::Refused);
    for crash in [STATUS_STACK_BUFFER_OVERRUN, STATUS_ACCESS_VIOLATION, STATUS_STACK_OVERFLOW] {
        assert_eq!(end_of(crash, false, false), End::Crashed(crash));
    }
    assert_eq!([1, -1, 0].map(|code| end_of(code, false, false)), [End::Killed; 3]);
    assert_eq!(end_of(1, true, true), End::Exited(1));
    assert_eq!(describe_crash(STATUS_ACCESS_VIOLATION), "exception 0xC0000005");
}
