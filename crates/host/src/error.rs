//! The error that the user can fix by changing their input.

/// Bad arguments, config or data. The text names the file or key, and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// Formats a [`BadInput`] as an `anyhow::Error`.
#[macro_export]
macro_rules! bad_input {
    ($($argument:tt)*) => {
        anyhow::Error::new($crate::error::BadInput(format!($($argument)*)))
    };
}
pub use bad_input;

/// The candidate that `typed` is most likely a typo of, if any is close.
pub fn closest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&typed, candidate), candidate));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
