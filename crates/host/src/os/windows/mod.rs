//! Windows: files, libraries and the command line. Memory and processes have a file each.

mod memory;
mod process;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

pub use memory::*;
pub use process::*;
use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION, ERROR_USER_MAPPED_FILE};
use windows_sys::Win32::Storage::FileSystem::{FILE_FLAG_DELETE_ON_CLOSE, GetDiskFreeSpaceExW};

use super::Nvidia;

pub const HAS_UNIFIED_MEMORY: bool = false;
pub const IGNORES_CASE: bool = true;
/// An allocation fails instead.
pub const KILLS_WHEN_SHORT: bool = false;
/// `\tmp` would be on whichever drive is current.
pub const SCRATCH_FOLDERS: &[&str] = &[];
pub const NVIDIA: Nvidia = Nvidia {
    driver: "nvcuda.dll",
    cudnn: "cudnn64_9.dll",
    cublas_lt: "cublasLt64_#.dll",
    // `python3` only opens the Microsoft Store.
    python: "python",
    cudnn_packages: &["nvidia/cudnn/bin", "torch/lib"],
    cublas_packages: &["../../cublas/bin", "../../cu#/bin/x86_64"],
    installed,
    toolkits: &[],
};

fn installed(cuda: usize) -> Vec<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).into_iter();
    let cudnn = variable("ProgramFiles").flat_map(|programs| cudnn_under(&programs, cuda));
    let toolkit = variable("CUDA_PATH").map(|toolkit| toolkit.join("bin"));
    // CUDA 13 moved the libraries one folder down.
    cudnn.chain(toolkit).flat_map(|folder| [folder.join("x64"), folder]).collect()
}

/// The folders that cuDNN's installer makes, such as `v9.8\bin\12.8`, with the newest first.
fn cudnn_under(programs: &Path, cuda: usize) -> Vec<PathBuf> {
    let by_version = |folder: PathBuf| {
        let version = |path: &Path| {
            let name = path.file_name()?.to_str()?.trim_start_matches('v');
            name.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<usize>>>()
        };
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut found = Vec::from_iter(paths.filter_map(|path| Some((version(&path)?, path))));
        found.sort();
        found.into_iter().rev()
    };
    by_version(programs.join(r"NVIDIA\CUDNN"))
        .flat_map(|(_, release)| by_version(release.join("bin")))
        .filter_map(|(version, folder)| (version[0] <= cuda).then_some(folder))
        .collect()
}

/// Loads a library for good. Its folder joins `PATH`, since cuDNN loads its parts by name.
///
/// # Safety
/// The library's initialisers must be sound.
pub unsafe fn load_library(
    path: &Path,
    _is_global: bool,
) -> Result<&'static libloading::Library, libloading::Error> {
    // The loader takes only backslashes.
    let full = std::path::absolute(path).ok().filter(|_| path.components().count() > 1);
    if let Some(folder) = full.as_ref().filter(|full| full.is_file()).and_then(|full| full.parent())
    {
        let known = std::env::var_os("PATH").unwrap_or_default();
        let folders = [folder.to_owned()].into_iter().chain(std::env::split_paths(&known));
        // SAFETY: on Windows, any thread may set a variable at any time.
        unsafe { std::env::set_var("PATH", std::env::join_paths(folders).unwrap_or(known.clone())) };
    }
    // SAFETY: the caller vouches for the library.
    let library = unsafe { libloading::Library::new(full.as_deref().unwrap_or(path))? };
    Ok(Box::leak(Box::new(library)))
}

/// With `*` and a leading `~` expanded, which the shells leave to each program.
pub fn arguments() -> impl Iterator<Item = OsString> {
    let at_home = |word: &OsString| {
        Some(std::env::home_dir()?.join(Path::new(word).strip_prefix("~").ok()?).into_os_string())
    };
    let matches = |word: &OsString| {
        let parts = word.to_str().filter(|word| word.contains('*'))?.split('*');
        let pattern = Vec::from_iter(parts.map(glob::Pattern::escape)).join("*");
        let paths = glob::glob_with(&pattern, glob::MatchOptions::default()).ok()?.flatten();
        Some(Vec::from_iter(paths.map(OsString::from))).filter(|paths| !paths.is_empty())
    };
    let words = std::env::args_os().map(move |word| at_home(&word).unwrap_or(word));
    words.flat_map(move |word| matches(&word).unwrap_or(vec![word]))
}

/// One word of a command, for PowerShell. cmd takes it too, unless it has one of `$`"%`.
pub fn quote(word: &str) -> String {
    const SINGLE_QUOTES: [char; 5] = ['\'', '‘', '’', '‚', '‛'];
    let is_plain = |letter: char| letter.is_alphanumeric() || r"\/:._-".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    // A backslash would escape the closing quote. PowerShell reads curly quotes as straight ones.
    let word = word.trim_end_matches('\\');
    if !word.contains(['$', '`', '"', '“', '”', '„']) {
        return format!("\"{word}\"");
    }
    let doubled = |letter| std::iter::repeat_n(letter, 1 + usize::from(SINGLE_QUOTES.contains(&letter)));
    format!("'{}'", String::from_iter(word.chars().flat_map(doubled)))
}

pub fn host_name() -> String {
    std::env::var("COMPUTERNAME").unwrap_or("this machine".to_owned())
}

fn wide(text: impl Into<OsString>) -> Vec<u16> {
    text.into().encode_wide().chain([0]).collect()
}

pub fn open_file(path: &Path) -> io::Result<File> {
    File::open(path)
}

pub fn free_space(folder: &Path) -> Option<u64> {
    // This form of a path has no limit on its length, and a share's needs the final backslash.
    let folder = wide(folder.canonicalize().ok()?.join(""));
    let mut free = 0;
    // SAFETY: the name ends in a zero, and the totals that are not wanted may be null.
    let is_known =
        unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &raw mut free, null_mut(), null_mut()) };
    (is_known != 0).then_some(free)
}

/// A file that only this handle can have open, and that goes when it is closed.
fn exclusive(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(true);
    options.share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE).open(path)
}

/// Unlike a file that is marked as temporary, this one is written out, so that it frees memory.
pub fn scratch_file(folder: &Path) -> io::Result<File> {
    let mut builder = tempfile::Builder::new();
    Ok(builder.disable_cleanup(true).make_in(folder, exclusive)?.into_file())
}

pub fn read_at(file: &File, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = file.seek_read(bytes, offset)?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        (offset, bytes) = (offset + count as u64, &mut bytes[count..]);
    }
    Ok(())
}

pub fn write_at(file: &File, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = file.seek_write(bytes, offset)?;
        if count == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        (offset, bytes) = (offset + count as u64, &bytes[count..]);
    }
    Ok(())
}

/// A folder itself cannot be locked here.
pub fn lock_folder(folder: &Path) -> Option<File> {
    crate::files::when_released(|| exclusive(&folder.join(".lock"))).ok()
}

pub fn sync_file(file: &File) -> io::Result<()> {
    file.sync_all()
}

/// NTFS journals a rename by itself.
pub fn sync_folder(_: &Path) {}

pub fn is_in_memory(_: &File) -> bool {
    false
}

/// Whether a change to a file may have failed only because a program has a file open.
pub fn is_held_open(error: &io::Error) -> bool {
    let code = error.raw_os_error().map(i32::cast_unsigned);
    matches!(code, Some(ERROR_ACCESS_DENIED | ERROR_SHARING_VIOLATION | ERROR_USER_MAPPED_FILE))
        || error.kind() == io::ErrorKind::DirectoryNotEmpty
}

pub fn limit_file_size(_: Option<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[test]
fn words_are_quoted_for_powershell() {
    for (word, quoted) in [
        (r"C:\données\run.toml", r"C:\données\run.toml"),
        (r"my runs\a (1)\", r#""my runs\a (1)""#),
        ("it's;&,@", r#""it's;&,@""#),
        ("$HOME's ’x", "'$HOME''s ’’x'"),
    ] {
        assert_eq!(quote(word), quoted);
    }
}

#[test]
fn the_newest_cudnn_that_the_driver_supports_comes_first() {
    let programs = tempfile::tempdir().unwrap();
    let folders = [r"v9.17\bin\13.1", r"v9.17\bin\12.9", r"v9.8\bin\12.8", r"v9.8\bin\notes"]
        .map(|folder| programs.path().join(r"NVIDIA\CUDNN").join(folder));
    folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    assert_eq!(cudnn_under(programs.path(), 13), folders[..3]);
    assert_eq!(cudnn_under(programs.path(), 12), folders[1..3]);
}
