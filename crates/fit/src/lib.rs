//! Decides which plan to use: runs work, and answers running out of memory with a remedy.

mod agreement;
mod event;
mod executor;
mod leak;
mod other_plans;
mod record;
mod recovery;
mod remedy;
mod scratch;
mod shortage;

pub use agreement::{conclude, ending_of, explained};
pub use event::{Cause, Event, Listener, NoListener};
pub use executor::{Executor, FitPolicy, Task};
pub use leak::Leak;
pub use record::{Deviation, FitFile};
pub use recovery::AuxTask;
pub use scratch::{check_scratch, scratch_needed};
pub use shortage::DoesNotFit;

/// The name of the pass that makes previews and samples.
pub const SAMPLE: &str = "sample";
/// The passes of an evaluation, which make images and then measure them.
pub const EVAL: &str = "eval";
pub const INCEPTION: &str = "inception";
pub const DINOV2: &str = "eval-dinov2";
pub const LPIPS: &str = "eval-lpips";
