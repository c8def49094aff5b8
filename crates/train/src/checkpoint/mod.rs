//! What a run stores of its state, and reading that back.

pub mod choice;
pub mod export;
pub mod identity;
pub mod loaded_model;
pub mod manifest;
pub mod progress;
pub mod reader;
pub mod retention;
pub mod sharded;
pub mod store;
pub mod tensor_file;
