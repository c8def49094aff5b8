//! Collectives between NVIDIA cards, through NCCL, on a stream of their own.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use cubecl::server::{Handle, ServerStorage};
use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cudarc::driver::sys::{self, CUresult};
use gantrain_host::error::bad_input;
use gantrain_ranks::{Ranks, with_start_limit};

use super::cudnn::{Server, stream_of};
use super::error_hook::{self, Failure};
use super::memory::Gpu;
use super::python;
use crate::backend::{Backend, CardCall, CardCollectives};
use crate::{RawTensor, Result};

/// The library's file, or `off`.
const VARIABLE: &str = "GANTRAIN_NCCL";
const FILE: &str = "libnccl.so.2";
/// `ncclFloat32` and `ncclSum`, of nccl.h.
const FLOAT: c_int = 7;
const SUM: c_int = 0;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// The source, the target, their length and type, the operation or the root, the communicator, and
/// the stream.
type Collective = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, usize, usize) -> c_int;

#[derive(Clone, Copy)]
struct Library {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut usize, c_int, UniqueId, c_int) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    all_reduce: Collective,
    broadcast: Collective,
    async_error: unsafe extern "C" fn(usize, *mut c_int) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// The handles live as long as the process. They are numbers so that they can cross threads.
#[derive(Clone, Copy)]
struct Communicator {
    library: Library,
    handle: usize,
    compute_stream: usize,
    stream: usize,
    /// Recorded on the compute stream before a group of calls, and on NCCL's stream after it.
    ready: usize,
    done: usize,
}

pub struct Nccl {
    device: DeviceHandle<Server>,
    communicator: Communicator,
}

fn check(result: CUresult) -> std::result::Result<(), String> {
    result.result().map_err(|error| format!("the driver answered {:?} on NCCL's stream", error.0))
}

impl Library {
    fn load() -> std::result::Result<Self, libloading::Error> {
        let in_python = || Some(python::folder_with(&["nvidia/nccl/lib"], FILE)?.join(FILE));
        let path = std::env::var_os(VARIABLE).map(PathBuf::from).or_else(in_python);
        // SAFETY: this is NVIDIA's library, which is never unloaded, and the types are nccl.h's.
        unsafe {
            let library = libloading::Library::new(path.unwrap_or(FILE.into()))?;
            let library = Box::leak(Box::new(library));
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                group_start: *library.get("ncclGroupStart")?,
                group_end: *library.get("ncclGroupEnd")?,
                all_reduce: *library.get("ncclAllReduce")?,
                broadcast: *library.get("ncclBroadcast")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                error_string: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, status: c_int) -> std::result::Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(format!(
            "NCCL answered: {text}. NCCL_DEBUG=WARN shows more, and {VARIABLE}=off goes without"
        ))
    }
}

impl Nccl {
    /// Starts NCCL if every rank has it. `card` tells this rank's card from the others on its host.
    pub fn connect(
        gpu: &Gpu,
        card: String,
        ranks: &Ranks,
        note: &mut dyn FnMut(String),
    ) -> anyhow::Result<Option<Self>> {
        let rank = ranks.rank();
        let is_off = std::env::var_os(VARIABLE).is_some_and(|value| value == "off");
        let library = match (!is_off).then(Library::load) {
            Some(Err(error)) if std::env::var_os(VARIABLE).is_some() => {
                let error = anyhow!(error);
                return Err(bad_input!(
                    "cannot load the file that {VARIABLE} names: {error:#}. Name a {FILE}, or `off`"
                ));
            }
            loaded => loaded.and_then(std::result::Result::ok),
        };
        let mut id = UniqueId([0; 128]);
        if let Some(library) = library.filter(|_| rank.is_leader()) {
            // SAFETY: the pointer is to a live id.
            library
                .check(unsafe { (library.unique_id)(&raw mut id) })
                .map_err(|why| anyhow!(why))?;
        }
        let all = ranks.all_gather("NCCL", &(card, library.map(|_| id.0.to_vec())))?;
        let place = |index: usize| (ranks.host(index), &all[index].0);
        let mut pairs =
            (0..rank.count).flat_map(|second| (0..second).map(move |first| (first, second)));
        if let Some((first, second)) = pairs.find(|&(first, second)| place(first) == place(second))
        {
            return Err(bad_input!(
                "rank {first} and {} have the same card; start one rank for each card",
                ranks.name(second)
            ));
        }
        if let Some(lacking) = all.iter().position(|(_, id)| id.is_none()) {
            if !is_off {
                note(format!(
                    "WARNING: {} has no {FILE}, so gradients go through host memory, which is slower. Run `pip install nvidia-nccl-cu12`, or set {VARIABLE} to that file",
                    ranks.name(lacking)
                ));
            }
            return Ok(None);
        }
        let library = library.context("every rank has NCCL")?;
        id.0.copy_from_slice(all[0].1.as_ref().context("every rank has NCCL")?);

        let device = DeviceHandle::<Server>::new(gpu.queue.client.service_id().device);
        let start = |server: &mut Server| {
            let compute_stream = stream_of(server).map_err(|refusal| refusal.0)?;
            let (mut handle, mut stream) = (0, std::ptr::null_mut());
            let mut events = [std::ptr::null_mut(); 2];
            // SAFETY: this thread has the card's context, and each pointer is to a live variable.
            unsafe {
                check(sys::cuStreamCreate(
                    &raw mut stream,
                    sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
                ))?;
                for event in &mut events {
                    check(sys::cuEventCreate(
                        event,
                        sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32,
                    ))?;
                }
                let (count, index) = (rank.count as c_int, rank.index as c_int);
                library.check((library.init_rank)(&raw mut handle, count, id, index))?;
            }
            let [ready, done] = events.map(|event| event as usize);
            Ok(Communicator {
                library,
                handle,
                compute_stream,
                stream: stream as usize,
                ready,
                done,
            })
        };
        let started = with_start_limit("NCCL", || device.submit_blocking(start).unwrap_or_resume());
        let communicator = started.unwrap_or_else(|cause: String| ranks.give_up(&cause));
        Ok(Some(Self { device, communicator }))
    }
}

impl Communicator {
    /// # Safety
    /// The buffers must have the calls' lengths, and be left alone until `done` has happened.
    unsafe fn run(self, calls: &[CardCall]) -> std::result::Result<(), String> {
        let Self { library, handle, compute_stream, stream, ready, done } = self;
        // SAFETY: the handles are live, and the caller vouches for the buffers.
        unsafe {
            check(sys::cuEventRecord(ready as _, compute_stream as _))?;
            check(sys::cuStreamWaitEvent(stream as _, ready as _, 0))?;
            library.check((library.group_start)())?;
            for &CardCall { root, source, target, len } in calls {
                let (collective, argument) = root
                    .map_or((library.all_reduce, SUM), |root| (library.broadcast, root as c_int));
                library.check(collective(source, target, len, FLOAT, argument, handle, stream))?;
            }
            library.check((library.group_end)())?;
            check(sys::cuEventRecord(done as _, stream as _))
        }
    }
}

impl Gpu {
    fn connected(&self) -> &Nccl {
        self.nccl.get().expect("`Backend::nccl` has checked that")
    }
}

impl CardCollectives for Gpu {
    fn addresses(&self, tensors: &[&RawTensor]) -> Result<Vec<u64>> {
        let mut addresses = Vec::new();
        self.guard(&mut || {
            let buffers = self.queue.buffers(tensors);
            let handles = Vec::from_iter(buffers.iter().map(|buffer| buffer.handle.clone()));
            let find = |server: &mut Server| {
                let address = |handle: Handle| {
                    let stream = handle.stream;
                    server.get_resource(handle.binding(), stream).map(|own| own.resource().ptr)
                };
                let found = handles.into_iter().map(address);
                found.map(|own| own.map_err(|error| error.to_string())).collect()
            };
            match self.connected().device.submit_blocking(find).unwrap_or_resume() {
                Ok(found) => addresses = found,
                Err::<_, String>(text) => {
                    error_hook::raise(Failure { lost_results: true, ..Failure::from_text(&text) })
                }
            }
        })?;
        self.verify(tensors).map(|()| addresses)
    }

    fn enqueue(&self, calls: Vec<CardCall>) -> std::result::Result<(), String> {
        let &Nccl { ref device, communicator } = self.connected();
        // SAFETY: the addresses are those of tensors that the caller keeps until `has_finished`.
        device.submit_blocking(move |_| unsafe { communicator.run(&calls) }).unwrap_or_resume()
    }

    /// Any other answer than "not yet" is a failure that the next result from the card shows.
    fn has_finished(&self) -> std::result::Result<bool, String> {
        let Communicator { library, handle, done, .. } = self.connected().communicator;
        let mut status = 0;
        // SAFETY: the handles are live, and this thread has the card's context. No other call to
        // NCCL is under way, since this thread waits for each.
        let answer = unsafe {
            library.check((library.async_error)(handle, &raw mut status))?;
            sys::cuEventQuery(done as _)
        };
        library.check(status)?;
        Ok(answer != CUresult::CUDA_ERROR_NOT_READY)
    }
}
