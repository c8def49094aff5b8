//! The arithmetic of each metric, which runs on the host.

pub mod distances;
pub mod neighbours;
pub mod pixels;
pub mod pyramid;
pub mod swd;
