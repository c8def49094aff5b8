//! Tells training, validation and test pictures apart by their folders' names.

use std::path::Path;

const PHASES: [(&str, Phase); 9] = [
    ("evaluation", Phase::Validation),
    ("eval", Phase::Validation),
    ("training", Phase::Train),
    ("train", Phase::Train),
    ("validation", Phase::Validation),
    ("valid", Phase::Validation),
    ("val", Phase::Validation),
    ("testing", Phase::Test),
    ("test", Phase::Test),
];
/// What may follow a phase's name without a separator, besides a number.
const ATTACHED: [&str; 9] = ["a", "b", "x", "y", "set", "data", "dataset", "images", "imgs"];
pub const SEPARATORS: [char; 4] = ['_', '-', '.', ' '];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Unnamed,
    Train,
    Validation,
    Test,
}

/// Splits a folder's name such as `trainA`, `test_input` or `gt-val`.
pub fn split_phase(name: &str) -> (Phase, String) {
    let name = name.to_lowercase();
    let is_attached =
        |rest: &str| ATTACHED.contains(&rest) || rest.bytes().all(|byte| byte.is_ascii_digit());
    let found = PHASES.iter().find_map(|&(word, phase)| {
        let after = name
            .strip_prefix(word)
            .and_then(|rest| rest.strip_prefix(SEPARATORS).or(is_attached(rest).then_some(rest)));
        let before = || name.strip_suffix(word)?.strip_suffix(SEPARATORS);
        Some((phase, after.or_else(before)?.to_owned()))
    });
    found.unwrap_or((Phase::Unnamed, name))
}

pub fn folders_of(file: &Path) -> impl Iterator<Item = (Phase, String)> {
    file.parent().into_iter().flatten().map(|name| split_phase(&name.to_string_lossy()))
}

/// The outermost folder that holds pictures out decides, even inside one for training.
pub fn phase_of(file: &Path) -> Phase {
    folders_of(file).fold(Phase::Unnamed, |outer, (phase, _)| match phase {
        Phase::Unnamed => outer,
        _ if outer.is_held_out() => outer,
        _ => phase,
    })
}

impl Phase {
    pub fn is_held_out(self) -> bool {
        matches!(self, Self::Validation | Self::Test)
    }
}
