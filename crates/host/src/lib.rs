//! Measures and limits the process: its allocator, its memory budget and its files. It also holds
//! the few things that every other crate needs: errors, sizes and keyed random numbers.

mod budget;
pub mod error;
pub mod files;
mod limit;
mod memory;
pub mod meter;
pub mod os;
mod pixel_buffer;
mod precision;
pub mod protobuf;
pub mod random;
mod rank;
pub mod scratch;
pub mod size;
mod spare;
mod striped_file;
mod system_limits;
pub mod testing;

pub use budget::HostBudget;
pub use limit::{Limit, LimitSource, Memory};
pub use memory::{DeviceError, Ending, HostMemory};
pub use pixel_buffer::{LARGE_PICTURE, PixelBuffer, PixelFile, PixelValues, shade};
pub use precision::{Half, Precision, pixel_value};
pub use rank::Rank;
pub use system_limits::HostLimits;
