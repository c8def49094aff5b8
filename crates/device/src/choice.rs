//! `--device`, and opening what it names.

use std::fmt;
use std::rc::Rc;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use gantrain_host::error::bad_input;
use gantrain_host::size::MIB;
use gantrain_host::{HostBudget, os};

use super::backend::Backend;
use super::cpu::Cpu;
use super::gpu_memory::AbsentGpu;
use super::{Device, Finding, HostLimits, Limit, Memory, Precision, Ranks};

/// Each thread has its own workspace, so a small budget cannot feed many.
const BUDGET_PER_THREAD: u64 = 32 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
    Wgpu(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        match (text, kind, index.parse()) {
            ("auto", ..) => Ok(Self::Auto),
            ("cpu", ..) => Ok(Self::Cpu),
            (_, "cuda", Ok(index)) => Ok(Self::Cuda(index)),
            (_, "wgpu", Ok(index)) => Ok(Self::Wgpu(index)),
            _ => Err("write auto, cpu, cuda, cuda:N, wgpu or wgpu:N"),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Wgpu(index) => write!(f, "wgpu:{index}"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct DeviceRequest {
    pub choice: DeviceChoice,
    pub precision: Precision,
    /// The memory budget of the device, which may be the CPU.
    pub budget: Option<Limit>,
    pub host_budget: Option<Limit>,
    pub allows_tf32: bool,
    /// How many ranks before this one see the same cards. It takes the card that is so many on.
    pub place: usize,
}

impl Default for DeviceRequest {
    fn default() -> Self {
        Self {
            choice: DeviceChoice::Auto,
            precision: Precision::F32,
            budget: None,
            host_budget: None,
            allows_tf32: true,
            place: 0,
        }
    }
}

impl Device {
    /// Call this once, on the thread that will train. Computations stop once `stop` is set. `note`
    /// is told why `auto` skipped a GPU backend.
    pub fn open(
        request: DeviceRequest,
        ranks: Rc<Ranks>,
        stop: Arc<AtomicBool>,
        note: &mut dyn FnMut(String),
    ) -> Result<Self> {
        os::configure_malloc();
        let gpu = find_gpu(DeviceRequest { place: ranks.on_cards().index, ..request }, note)?;
        if ranks.is_connected() {
            connect(gpu.as_deref(), &ranks, note)?;
        }
        if let Some(gpu) =
            gpu.as_ref().filter(|gpu| request.precision == Precision::Bf16 && !gpu.has_bf16())
        {
            return Err(bad_input!(
                "{} cannot compute in bf16. That takes compute capability 8.0. Set `train.precision` to \"fp16\" or \"f32\"",
                gpu.describe()
            ));
        }
        for Finding { state, fix, .. } in gpu.iter().flat_map(|gpu| gpu.findings()) {
            fix.into_iter().for_each(|fix| note(format!("WARNING: {state}. {fix}")));
        }
        let for_host = request
            .host_budget
            .into_iter()
            .chain(request.budget.filter(|_| gpu.as_ref().is_none_or(|gpu| gpu.is_unified())));
        let limits = HostLimits::of_this_process(for_host.min_by_key(|limit| limit.bytes));
        let limits = limits.divided_among(ranks.on_host().count);
        let threads = thread_count(&limits, ranks.on_cores().count, note);
        gantrain_kernels::start_threads(threads).with_context(|| {
            format!("cannot start {threads} threads; lower RAYON_NUM_THREADS, or raise `ulimit -u` and `ulimit -v`")
        })?;
        Ok(Self::assemble(request.precision, gpu, limits, stop).with_ranks(ranks))
    }

    /// Opens another device beside the CPU, or says what is known of it and why it cannot be used.
    pub fn beside(&self, choice: DeviceChoice) -> Result<Self, Vec<Finding>> {
        if choice == DeviceChoice::Cpu {
            return Ok(self.clone());
        }
        let opened = open_gpu(choice, DeviceRequest { choice, ..DeviceRequest::default() });
        let opened = opened.inspect(|gpu| gpu.share(&self.host));
        opened.map(|backend| Self { backend, ..self.clone() }).map_err(|why| {
            let (state, fix) = why.split_once("; ").unwrap_or((&why, "see docs/gpu.md"));
            let findings = [Finding::faulty("device", state, fix)].into_iter();
            #[cfg(feature = "cuda")]
            if matches!(choice, DeviceChoice::Cuda(_)) {
                return findings.chain(super::gpu::cuda::libraries()).collect();
            }
            findings.collect()
        })
    }

    /// In place of this device, an NVIDIA card with this limit, on which every run is a dry run.
    pub fn absent_gpu(&self, limit: Limit) -> Self {
        let limit = Limit { memory: Memory::Device, ..limit };
        let gpu = AbsentGpu { limit, counter: Default::default() };
        Self { backend: Rc::new(gpu), ..self.meta_with_limit(0, 0) }
    }

    /// The CPU, with no budget and no signals, for checking a recipe.
    pub fn unlimited(precision: Precision) -> Result<Self> {
        Self::assemble(precision, None, HostLimits::exactly(1 << 50), Arc::default())
            .with_scratch(None)
    }

    pub(super) fn assemble(
        precision: Precision,
        gpu: Option<Rc<dyn Backend>>,
        limits: HostLimits,
        stop: Arc<AtomicBool>,
    ) -> Self {
        let host = Rc::new(HostBudget::new(limits, rayon::current_num_threads()));
        gpu.iter().for_each(|gpu| gpu.share(&host));
        Self {
            precision,
            backend: gpu.unwrap_or_else(|| Rc::new(Cpu::new(precision, host.clone()))),
            host,
            stop,
            peak: Rc::default(),
            launches: Rc::default(),
            scratch: None,
            offloaded: Rc::default(),
            memo: Rc::default(),
            meta: None,
            is_strict: false,
            uncounted: 0,
            extra_limit: 0,
            activity: Default::default(),
            ranks: Ranks::alone(),
            #[cfg(any(test, feature = "testing"))]
            on_reserve: None,
            #[cfg(any(test, feature = "testing"))]
            on_conv: None,
        }
    }
}

/// A rank that had fallen back to the CPU would hold up all others.
fn connect(gpu: Option<&dyn Backend>, ranks: &Ranks, note: &mut dyn FnMut(String)) -> Result<()> {
    let names = ranks.all_gather("devices", &gpu.map_or("cpu".to_owned(), Backend::name))?;
    let kind = |name: &'_ String| name.split(':').next().map(str::to_owned);
    if let Some(odd) = names.iter().position(|name| kind(name) != kind(&names[0])) {
        return Err(bad_input!(
            "{} has {}, and {} has {}. Name one kind with --device, to see what a rank lacks",
            ranks.name(0),
            names[0],
            ranks.name(odd),
            names[odd]
        ));
    }
    gpu.map_or(Ok(()), |gpu| gpu.connect(ranks, note))
}

/// `ranks` may run on the same cores.
fn thread_count(limits: &HostLimits, ranks: usize, note: &mut dyn FnMut(String)) -> usize {
    let cores = (std::thread::available_parallelism().map_or(1, usize::from) / ranks).max(1);
    let usual = cores.min((limits.tightest(0).bytes / BUDGET_PER_THREAD).max(2) as usize);
    match std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok()) {
        None | Some(0) => usual,
        // The budget leaves address space only for the stacks of so many.
        Some(asked) if asked > usual.max(2) && limits.limits_address_space() => {
            note(format!(
                "WARNING: using {usual} threads, and not RAYON_NUM_THREADS={asked}, since their stacks count against `ulimit -v` and `ulimit -d`"
            ));
            usual
        }
        Some(asked) => asked,
    }
}

fn find_gpu(
    request: DeviceRequest,
    note: &mut dyn FnMut(String),
) -> Result<Option<Rc<dyn Backend>>> {
    match (request.choice, request.precision) {
        (DeviceChoice::Cpu, _) | (DeviceChoice::Auto, Precision::F64) => Ok(None),
        (choice, Precision::F64) => {
            Err(bad_input!("cannot use {choice}: `train.precision = \"f64\"` needs --device cpu"))
        }
        (DeviceChoice::Auto, _) => {
            let built = [
                (cfg!(feature = "cuda"), DeviceChoice::Cuda(0)),
                (cfg!(feature = "wgpu"), DeviceChoice::Wgpu(0)),
            ];
            let mut candidates =
                built.into_iter().filter_map(|(built, choice)| built.then_some(choice));
            Ok(candidates.find_map(|choice| {
                open_gpu(choice, request)
                    .map_err(|why| note(format!("not using {choice}: {why}")))
                    .ok()
            }))
        }
        (choice, _) => open_gpu(choice, request)
            .map(Some)
            .map_err(|why| bad_input!("cannot use {choice}: {why}")),
    }
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(unused_variables))]
fn open_gpu(choice: DeviceChoice, request: DeviceRequest) -> Result<Rc<dyn Backend>, String> {
    match choice {
        #[cfg(feature = "cuda")]
        DeviceChoice::Cuda(index) => Ok(Rc::new(super::gpu::cuda::open(index, request)?)),
        #[cfg(feature = "wgpu")]
        DeviceChoice::Wgpu(index) => Ok(Rc::new(super::gpu::wgpu::open(
            index + request.place,
            request.budget,
            request.choice == DeviceChoice::Auto,
        )?)),
        _ => {
            let feature = if matches!(choice, DeviceChoice::Cuda(_)) { "cuda" } else { "wgpu" };
            Err(format!(
                "this gantrain was built without it; build with `--features {feature}`, or use --device cpu"
            ))
        }
    }
}
