//! Holds a parent's checkpoint for a branch that starts later, in a sweep or a job. The parent may
//! train on meanwhile, and delete its own.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use gantrain_host::files::{hidden_sibling, resolved_path};

/// The file that says whose checkpoint it is.
const SOURCE: &str = "source";

fn place(out: &Path) -> PathBuf {
    hidden_sibling(out, "parent")
}

fn label(parent: &Path, step: u64) -> String {
    format!("{}@{step}", resolved_path(parent).display())
}

/// Links the files beside the branch's folder. On another file system the parent has to keep them.
pub fn hold(checkpoint: &Path, (parent, step): (&Path, u64), out: &Path) {
    let link = || -> io::Result<()> {
        fs::create_dir_all(place(out))?;
        for file in fs::read_dir(checkpoint)? {
            let file = file?;
            fs::hard_link(file.path(), place(out).join(file.file_name()))?;
        }
        fs::write(place(out).join(SOURCE), label(parent, step))
    };
    if find((parent, step), out).is_none() {
        release(out);
        link().unwrap_or_else(|_| release(out));
    }
}

pub fn find((parent, step): (&Path, u64), out: &Path) -> Option<PathBuf> {
    (fs::read_to_string(place(out).join(SOURCE)).ok()? == label(parent, step)).then(|| place(out))
}

pub fn release(out: &Path) {
    let _ = fs::remove_dir_all(place(out));
}
