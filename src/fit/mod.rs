//! Decides which plan to use: runs work, and answers running out of memory with a remedy.

mod contrast;
mod event;
mod executor;
mod leak;
mod record;
mod recovery;
mod remedy;
mod shortage;

pub use event::{Cause, Deaf, Event, Listener};
pub use executor::{Executor, Policy, Task};
pub use leak::Leak;
pub use record::{Deviation, Record};
pub use recovery::Chore;
pub use shortage::DoesNotFit;
