//! One job's turn at a run, and what goes wrong in it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use anyhow::anyhow;
use gantrain_device::{DeviceError, HostLimits, Precision, Ranks};
use gantrain_fit::DoesNotFit;
use gantrain_host::size::KIB;
use gantrain_ranks::on_threads;

use super::*;
use crate::tests::memory::PASSES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Session {
    pub auto_fit: bool,
    pub last_step: u64,
    /// The chunk, recomputation, offloading and tile that `--fit` gives every pass.
    pub plan: Option<(u64, u64, &'static str, Option<u64>)>,
    pub ranks: usize,
    pub is_sharded: bool,
    pub fault: Fault,
    /// The rank that the fault falls on, unless it is the disk's.
    pub faulty_rank: usize,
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
        Self {
            auto_fit: true,
            last_step,
            plan: None,
            ranks: 1,
            is_sharded: false,
            fault: Fault::None,
            faulty_rank: 0,
        }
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
        let offload = ["nothing", "state", "borders", "weights"][below("offload", 4) as usize];
        let tile =
            (below("tiled", 2) == 0).then(|| 200 + (below("tile", 4000) >> below("small", 3)));
        let plan = (1 + below("chunk", 3), below("recompute", 3), offload, tile);
        let ranks = [1, 1, 2, 3][below("ranks", 4) as usize];
        Self {
            ranks,
            is_sharded: below("sharded", 2) == 0,
            faulty_rank: below("faulty rank", ranks as u64) as usize,
            auto_fit: below("auto-fit", 4) > 0,
            last_step: oracle.last_step.min(1 + below("steps", 3 * oracle.last_step / 2)),
            plan: (below("plan", 3) == 0).then_some(plan),
            fault,
        }
    }

    /// Also gives the leader's number of reservations.
    pub fn run(
        self,
        open: &(dyn Fn() -> Experiment + Sync),
        out: &Path,
        stages: &[String],
    ) -> (u64, Result<()>) {
        let passes = self.plan.into_iter().flat_map(|(chunk, recompute, offload, tile)| {
            let tile = tile.map_or(String::new(), |bytes| format!("tile_bytes = {bytes}\n"));
            stages.iter().flat_map(move |stage| PASSES.map(|pass| {
                format!("[[pass]]\nname = '{pass}'\nstage = '{stage}'\nchunk = {chunk}\nrecompute = {recompute}\noffload = '{offload}'\n{tile}")
            }))
        });
        let is_sharded = self.is_sharded && self.ranks > 1;
        let fit_file = (self.plan.is_some() || is_sharded).then(|| {
            let file = out.with_file_name("plans.toml");
            let text = format!("format = 1\nsharded = {is_sharded}\n{}", String::from_iter(passes));
            fs::write(&file, text).map(|()| file).unwrap()
        });
        if let Fault::Damage(seed) = self.fault {
            damage(out, RngKey::new(seed));
        }
        let options = Options { auto_fit: self.auto_fit, fit_file, ..options(out, self.last_step) };
        let train = |ranks: Rc<Ranks>| {
            let (experiment, mut silent, count) = (open(), Silent, Rc::new(Cell::new(0)));
            // A deadlock should fail its history soon.
            ranks.set_stall_limit(20, Default::default());
            let is_faulty = ranks.rank().index == self.faulty_rank;
            let own = if is_faulty { self } else { Self { fault: Fault::None, ..self } };
            let device = own.faulty_device(count.clone()).with_ranks(ranks.clone());
            let trained = Trainer::start(&experiment, options.clone(), device, &mut silent)
                .and_then(|mut trainer| {
                    trainer.fewest_preflight_steps = 0;
                    trainer.run().1
                });
            (count.get(), gantrain_fit::conclude(&ranks, trained))
        };
        let ended = match self.ranks {
            1 => vec![catch_unwind(AssertUnwindSafe(|| train(Ranks::alone())))],
            count => on_threads(count, train),
        };
        limit_file_size(None);
        let (results, panics): (Vec<_>, Vec<_>) = ended.into_iter().partition(Result::is_ok);
        let panics = Vec::from_iter(panics.into_iter().filter_map(Result::err));
        let mut results = results.into_iter().flatten();
        match &panics[..] {
            [] => results.next().unwrap(),
            _ if panics.iter().any(|panic| panic.is::<Killed>()) => (0, Ok(())),
            _ => (0, Err(anyhow!("it panicked or stalled"))),
        }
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
                Fault::FullDisk { at, bytes } if count.get() == at => limit_file_size(Some(bytes)),
                Fault::Refuse { at, times } if (at..at + times).contains(&count.get()) => {
                    return Err(DeviceError::OutOfMemory { needed, limit });
                }
                _ => {}
            }
            Ok(())
        })
    }
}

fn limit_file_size(bytes: Option<u64>) {
    // Windows has no such limit, so there the disk does not fill.
    let limited = gantrain_host::os::limit_file_size(bytes).map_err(|error| error.kind());
    assert!(matches!(limited, Ok(()) | Err(std::io::ErrorKind::Unsupported)));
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
