//! Reading people's text files, and writing files so that a crash or a full disk leaves none half done.

use std::fs::{self, File};
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::error::bad_input;
use crate::size::{MIB, Size};

const MOST_TOML_ITEMS: usize = 20_000;

/// Decodes UTF-8, or what a byte-order mark says. Lines come back ending in LF. A binary file gives
/// `None`.
pub fn decode_text(bytes: Vec<u8>) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    (!is_malformed && !text.contains('\0')).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Reads a file of settings, where a large file is a mistake.
pub fn read_small_text(path: &Path) -> Result<String> {
    let name = path.display();
    let no_text =
        || bad_input!("{name} is not a text file of settings; pass weights with --weights");
    let bytes = read_at_most(path, MIB).map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => no_text(),
        _ => bad_input!("cannot read {name}: {error}"),
    })?;
    let is_binary = bytes.contains(&0);
    decode_text(bytes).ok_or_else(|| match is_binary {
        true => no_text(),
        false => bad_input!("{name} is not UTF-8 text; save it as UTF-8"),
    })
}

/// Unlike [`File::open`], this does not wait for a pipe to get a writer, which no signal could end.
#[cfg(unix)]
pub fn open(path: &Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    let file = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

#[cfg(not(unix))]
pub fn open(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Appends the next line with its ending, and says whether there was one. A line of over 1 MiB comes
/// in pieces.
pub fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    reader.take(MIB).read_until(b'\n', line).map(|bytes| bytes > 0)
}

/// Reads a whole file, or fails with [`io::ErrorKind::FileTooLarge`].
pub fn read_at_most(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        let problem = format!("it is over {}", Size(most));
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    Ok(bytes)
}

/// Parsing takes kilobytes for each table, so the size of a file does not bound it enough.
pub fn check_toml_size(path: &Path, text: &str) -> Result<()> {
    // A line that starts like a comment may end a multi-line string, and go on with values.
    let is_comment = |line: &&str| {
        line.trim_start().starts_with('#') && !line.contains("\"\"\"") && !line.contains("'''")
    };
    let lines = text.lines().filter(|line| !is_comment(line));
    let marks = lines.flat_map(str::bytes).filter(|byte| b"=.,[{".contains(byte)).count();
    if marks > MOST_TOML_ITEMS {
        return Err(bad_input!(
            "{} has over {MOST_TOML_ITEMS} keys, values and tables, so it is not a file of settings",
            path.display()
        ));
    }
    Ok(())
}

pub fn starts_with(path: &Path, text: &str) -> bool {
    let mut start = vec![0; text.len()];
    open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == text.as_bytes()
}

/// Makes the folder of a file that `--out` names, and checks that it can be written to.
pub fn prepare_parent(file: &Path) -> Result<()> {
    prepare_folder(file.parent().filter(|folder| *folder != "").unwrap_or(Path::new(".")))
}

/// Makes a folder that `--out` names, and checks that it can be written to.
pub fn prepare_folder(folder: &Path) -> Result<()> {
    let tried = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    tried.map(drop).map_err(|error| {
        bad_input!(
            "cannot write in {}: {}; choose another place with --out",
            folder.display(),
            error.kind()
        )
    })
}

pub fn write_text(path: &Path, text: &str) -> Result<()> {
    write_atomically(path, |file| Ok(file.write_all(text.as_bytes())?))
}

/// Readers see the old file or the new one, even after a crash or on a full disk.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
) -> Result<()> {
    let temporary = hidden_sibling(path, "partial");
    let written = write_durably(&temporary, write).and_then(|()| Ok(fs::rename(&temporary, path)?));
    if written.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    written.with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_durably<T>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<T>,
) -> Result<T> {
    let mut file = BufWriter::new(File::create(path)?);
    let result = write(&mut file)?;
    file.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
    Ok(result)
}

/// Makes renames in a folder survive a power cut, where the file system can.
pub fn sync_folder(path: &Path) {
    let _ = File::open(path).and_then(|folder| folder.sync_all());
}

/// `a/b` becomes `a/.b.<suffix>`.
pub fn hidden_sibling(path: &Path, suffix: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{suffix}", path.file_name().unwrap_or_default().display()))
}

#[cfg(unix)]
pub fn free_space(path: &Path) -> Option<u64> {
    rustix::fs::statvfs(path).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
pub fn free_space(_: &Path) -> Option<u64> {
    None
}
