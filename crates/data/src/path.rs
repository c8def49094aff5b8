//! Where the data is.

use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataPath {
    Missing,
    Synthetic,
    Builtin,
    Path(PathBuf),
}

impl DataPath {
    pub const SYNTHETIC: &str = "synthetic";
    pub const BUILTIN: &str = "builtin:fashion-mnist";

    /// Parses a path as typed on the command line.
    pub fn named(path: &Path) -> Self {
        match path.to_str() {
            Some(Self::SYNTHETIC) => Self::Synthetic,
            Some(Self::BUILTIN) => Self::Builtin,
            _ => Self::Path(expand_home(Path::new(""), path)),
        }
    }
}

/// Where a path leads from `folder`, or from the home folder if it starts with `~`.
pub fn expand_home(folder: &Path, path: &Path) -> PathBuf {
    match path.strip_prefix("~").ok().zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => folder.join(path),
    }
}
