//! One process's turn at a run, and what goes wrong in it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use anyhow::anyhow;
use gantrain_device::{DeviceError, HostLimits, Precision};
use gantrain_fit::DoesNotFit;
use gantrain_host::size::KIB;

use super::*;

const PASSES: [&str; 5] = ["discriminator", "penalty", "generator", "denoiser", "sample"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Session {
    pub auto_fit: bool,
    pub last_step: u64,
    /// The chunk, recomputation and offloading that `--fit` gives every pass.
    pub plan: Option<(u64, u64, &'static str)>,
    pub fault: Fault,
}

/// `at` counts the session's reservations of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    Stop {
        at: u64,
    },
    Kill {
        at: u64,
    },
    Refuse {
        at: u64,
        times: u64,
    },
    /// A budget of this much more than the process holds at the start.
    Budget {
        kib: u64,
    },
    /// From then on, no file may grow past this size.
    FullDisk {
        at: u64,
        bytes: u64,
    },
    /// Before the session, a bit of the newest checkpoint is flipped. This seed says which.
    Damage(u64),
}

/// Unwinding past the trainer, which then saves nothing, stands in for a kill.
struct Killed;

pub fn device() -> Device {
    Device::for_tests(Precision::F64)
}

impl Fault {
    pub fn explains(self, error: &anyhow::Error) -> bool {
        match self {
            Self::Stop { .. } => error.downcast_ref() == Some(&DeviceError::Stopped),
            Self::Refuse { .. } | Self::Budget { .. } => {
                error.is::<DoesNotFit>() || format!("{error:#}").contains("memory")
            }
            Self::FullDisk { .. } => format!("{error:#}").contains("too large"),
            Self::None | Self::Kill { .. } | Self::Damage(_) => false,
        }
    }
}

impl Session {
    pub fn calm(last_step: u64) -> Self {
        Self { auto_fit: true, last_step, plan: None, fault: Fault::None }
    }

    pub fn draw(key: RngKey, oracle: &Oracle) -> Self {
        let below = |name: &str, count: u64| key.named(name).below(count);
        let at = 1 + (below("at", oracle.reservations) >> below("early", 3));
        let fault = match below("fault", 9) {
            0 | 1 => Fault::None,
            2 | 3 => Fault::Stop { at },
            4 => Fault::Kill { at },
            5 => Fault::Refuse { at, times: 1 + below("times", 4) },
            6 => Fault::Budget { kib: 1100 + (below("budget", 2000) >> below("tight", 3)) },
            7 => Fault::FullDisk { at, bytes: 64 << below("bytes", 9) },
            _ => Fault::Damage(below("bit", 1 << 32)),
        };
        let offload = ["nothing", "state", "borders"][below("offload", 3) as usize];
        let plan = (1 + below("chunk", 3), below("recompute", 3), offload);
        Self {
            auto_fit: below("auto-fit", 4) > 0,
            last_step: oracle.last_step.min(1 + below("steps", 3 * oracle.last_step / 2)),
            plan: (below("plan", 4) == 0).then_some(plan),
            fault,
        }
    }

    /// Also gives the number of reservations.
    pub fn run(self, experiment: &Experiment, out: &Path, stages: &[String]) -> (u64, Result<()>) {
        let fit_file = self.plan.map(|(chunk, recompute, offload)| {
            let passes = stages.iter().flat_map(|stage| PASSES.map(|pass| {
                format!("[[pass]]\nname = '{pass}'\nstage = '{stage}'\nchunk = {chunk}\nrecompute = {recompute}\noffload = '{offload}'\n")
            }));
            let file = out.with_file_name("plans.toml");
            fs::write(&file, format!("format = 1\n{}", String::from_iter(passes))).unwrap();
            file
        });
        if let Fault::Damage(seed) = self.fault {
            damage(out, RngKey::new(seed));
        }
        let count = Rc::new(Cell::new(0));
        let options = Options { auto_fit: self.auto_fit, fit_file, ..options(out, self.last_step) };
        let ended = catch_unwind(AssertUnwindSafe(|| {
            let mut silent = Silent;
            let device = self.faulty_device(count.clone());
            let mut trainer = Trainer::start(experiment, options, device, &mut silent)?;
            trainer.fewest_preflight_steps = 0;
            trainer.run().1
        }));
        limit_file_size(libc::RLIM_INFINITY);
        let after_panic = |panic: Box<dyn std::any::Any + Send>| match panic.is::<Killed>() {
            true => Ok(()),
            false => Err(anyhow!("it panicked")),
        };
        (count.get(), ended.unwrap_or_else(after_panic))
    }

    fn faulty_device(self, count: Rc<Cell<u64>>) -> Device {
        let mut device = device();
        if let Fault::Budget { kib } = self.fault {
            let budget = device.occupied() + kib * KIB;
            device = device.limited(HostLimits::exactly(budget));
        }
        let (stop, limit) = (device.stop_flag(), device.limit());
        device.on_reserve(move |needed| {
            count.set(count.get() + 1);
            match self.fault {
                Fault::Stop { at } if count.get() == at => stop.store(true, Ordering::Relaxed),
                Fault::Kill { at } if count.get() == at => resume_unwind(Box::new(Killed)),
                Fault::FullDisk { at, bytes } if count.get() == at => limit_file_size(bytes),
                Fault::Refuse { at, times } if (at..at + times).contains(&count.get()) => {
                    return Err(DeviceError::OutOfMemory { needed, limit });
                }
                _ => {}
            }
            Ok(())
        })
    }
}

fn limit_file_size(bytes: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only read or fill in a live local.
    unsafe {
        libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit);
        limit.rlim_cur = bytes.min(limit.rlim_max);
        libc::setrlimit(libc::RLIMIT_FSIZE, &raw const limit);
    }
}

fn damage(run: &Path, key: RngKey) {
    let Some(newest) = store::list(&run.join("checkpoints")).unwrap().pop() else { return };
    let files = [WEIGHTS, OPTIMIZER, "manifest.json", "config.toml"];
    let path = newest.join(files[key.named("file").below(4) as usize]);
    let mut bytes = fs::read(&path).unwrap();
    let place = key.named("byte").below(bytes.len() as u64) as usize;
    bytes[place] ^= 1 << key.named("bit").below(8);
    fs::write(path, bytes).unwrap();
}
