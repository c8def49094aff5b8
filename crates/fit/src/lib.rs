//! Decides which plan to use: runs work, and answers running out of memory with a remedy.

mod contrast;
mod event;
mod executor;
mod leak;
mod record;
mod recovery;
mod remedy;
mod shortage;

pub use event::{Cause, Event, Listener, NoListener};
pub use executor::{Executor, FitPolicy, Task};
pub use leak::Leak;
pub use record::{Deviation, FitFile};
pub use recovery::AuxTask;
pub use shortage::DoesNotFit;
