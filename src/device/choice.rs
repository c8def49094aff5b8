//! `--device`, and opening what it names.

use std::fmt;
use std::rc::Rc;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use super::backend::Backend;
use super::cpu::{self, Cpu};
use super::host_budget::HostBudget;
use super::{Device, HostLimits, Limit, Precision, process};
use crate::error::bad_input;
use crate::size::MIB;

/// Each thread has its own workspace, so a small budget cannot feed many.
const BUDGET_PER_THREAD: u64 = 32 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    Cpu,
    Cuda(usize),
    Wgpu(usize),
}

impl FromStr for Choice {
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

impl fmt::Display for Choice {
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
pub struct Request {
    pub choice: Choice,
    pub precision: Precision,
    /// For the device, which may be the CPU.
    pub budget: Option<Limit>,
    pub host_budget: Option<Limit>,
}

impl Device {
    /// Call this once, on the thread that will train. Computations halt once `stop` is set.
    /// `note` hears why `auto` passed over a kind of card.
    pub fn open(
        request: Request,
        stop: Arc<AtomicBool>,
        note: &mut dyn FnMut(String),
    ) -> Result<Self> {
        process::tame_heap();
        let card = find_card(request, note)?;
        if let Some(card) =
            card.as_ref().filter(|card| request.precision == Precision::Bf16 && !card.has_bf16())
        {
            return Err(bad_input!(
                "{} cannot compute in bf16. Set `train.precision = \"f32\"`, or use an NVIDIA card from Ampere on with --device cuda",
                card.describe()
            ));
        }
        let for_host =
            request.host_budget.into_iter().chain(request.budget.filter(|_| card.is_none()));
        let limits = HostLimits::of_this_process(for_host.min_by_key(|limit| limit.bytes));
        cpu::start_threads((limits.tightest(0).bytes / BUDGET_PER_THREAD).max(2) as usize);
        Ok(Self::assemble(request.precision, card, limits, stop))
    }

    pub(super) fn assemble(
        precision: Precision,
        card: Option<Rc<dyn Backend>>,
        limits: HostLimits,
        stop: Arc<AtomicBool>,
    ) -> Self {
        let host = Rc::new(HostBudget::new(limits, rayon::current_num_threads()));
        Self {
            precision,
            backend: card.unwrap_or_else(|| Rc::new(Cpu::new(precision, host.clone()))),
            host,
            stop,
            peak: Rc::default(),
            launches: Rc::default(),
            scratch: None,
            parked_bytes: Rc::default(),
            pretended: None,
            is_strict: false,
            uncounted: 0,
            activity: Default::default(),
            #[cfg(test)]
            on_reserve: None,
        }
    }
}

fn find_card(request: Request, note: &mut dyn FnMut(String)) -> Result<Option<Rc<dyn Backend>>> {
    match (request.choice, request.precision) {
        (Choice::Cpu, _) | (Choice::Auto, Precision::F64) => Ok(None),
        (choice, Precision::F64) => {
            Err(bad_input!("cannot use {choice}: `train.precision = \"f64\"` needs --device cpu"))
        }
        (Choice::Auto, _) => {
            let built = [
                (cfg!(feature = "cuda"), Choice::Cuda(0)),
                (cfg!(feature = "wgpu"), Choice::Wgpu(0)),
            ];
            let mut candidates =
                built.into_iter().filter_map(|(built, choice)| built.then_some(choice));
            Ok(candidates.find_map(|choice| {
                open_card(choice, request)
                    .map_err(|why| note(format!("not using {choice}: {why}")))
                    .ok()
            }))
        }
        (choice, _) => open_card(choice, request)
            .map(Some)
            .map_err(|why| bad_input!("cannot use {choice}: {why}")),
    }
}

#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(unused_variables))]
fn open_card(choice: Choice, request: Request) -> Result<Rc<dyn Backend>, String> {
    match choice {
        #[cfg(feature = "cuda")]
        Choice::Cuda(index) => Ok(Rc::new(super::gpu::cuda::open(index, request.budget)?)),
        #[cfg(feature = "wgpu")]
        Choice::Wgpu(index) => Ok(Rc::new(super::gpu::wgpu::open(
            index,
            request.budget,
            request.choice == Choice::Auto,
        )?)),
        _ => {
            let feature = if matches!(choice, Choice::Cuda(_)) { "cuda" } else { "wgpu" };
            Err(format!(
                "this gantrain was built without it; build with `--features {feature}`, or use --device cpu"
            ))
        }
    }
}
