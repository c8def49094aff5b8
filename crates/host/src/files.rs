//! Reading people's text files, and writing files so that a crash or a full disk leaves none half done.

use std::fs::{self, File};
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::error::bad_input;
use crate::os;
use crate::size::{MIB, Size};

const MOST_TOML_ITEMS: usize = 20_000;
/// How long a scanner may take over a large checkpoint, and the longest pause between tries.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);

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
pub fn open(path: &Path) -> io::Result<File> {
    os::open_file(path)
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
    let written = write_durably(&temporary, write).and_then(|()| Ok(rename(&temporary, path)?));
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
    os::sync_file(&file.into_inner().map_err(io::IntoInnerError::into_error)?)?;
    Ok(result)
}

/// Makes renames in a folder survive a power cut, where the file system can.
pub fn sync_folder(path: &Path) {
    os::sync_folder(path)
}

/// `a/b` becomes `a/.b.<suffix>`.
pub fn hidden_sibling(path: &Path, suffix: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{suffix}", path.file_name().unwrap_or_default().display()))
}

pub fn free_space(folder: &Path) -> Option<u64> {
    os::free_space(folder)
}

/// Whether a path is that of a folder, or was typed as one.
pub fn names_folder(path: &Path) -> bool {
    let last = path.as_os_str().as_encoded_bytes().last();
    path.is_dir() || last.is_some_and(|&byte| std::path::is_separator(byte.into()))
}

/// The absolute path with links followed, as users write it: on Windows, without `\\?\` where that is safe.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    dunce::canonicalize(path)
}

/// The absolute path with links followed, as far as it exists.
pub fn resolved_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let real = path
        .ancestors()
        .find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
    real.map_or(path, |real| real.components().collect())
}

/// Renames, removes or opens a file, and waits for a program that has it open. On Windows that can
/// stop each of them, and a virus scanner opens every new file.
pub fn when_released<T>(mut change: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match change() {
            Err(error) if os::is_held_open(&error) && started.elapsed() < PATIENCE => {
                std::thread::sleep((started.elapsed() / 4).max(Duration::from_millis(5)).min(POLL))
            }
            Err(error) if os::is_held_open(&error) => {
                let advice = "Close the program that has it open, or check its permissions";
                return Err(io::Error::new(error.kind(), format!("{error}. {advice}")));
            }
            outcome => return outcome,
        }
    }
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match to.is_dir() {
        // Windows answers as if the folder were open, and no wait would help.
        true => fs::rename(from, to),
        false => when_released(|| fs::rename(from, to)),
    }
}

/// Whether a path starts with a drive letter, on a system that has none.
pub fn is_on_foreign_drive(path: &Path) -> bool {
    let has_drive = matches!(path.as_os_str().as_encoded_bytes(), [drive, b':', b'\\' | b'/', ..] if drive.is_ascii_alphabetic());
    has_drive && !path.is_absolute()
}
