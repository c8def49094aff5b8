//! Zip archives, read in place.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::read::{DeflateDecoder, GzDecoder};
use gantrain_host::error::bad_input;
use rawzip::{
    CompressionMethod, FileReader, RECOMMENDED_BUFFER_SIZE, ZipArchive, ZipArchiveEntryWayfinder,
};

const ENCRYPTED: u16 = 1;

pub struct Archive {
    path: PathBuf,
    zip: ZipArchive<FileReader>,
}

#[derive(Clone, Copy)]
pub struct Member {
    place: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
}

pub fn is_zip(path: &Path) -> bool {
    let mut magic = [0; 2];
    File::open(path)
        .and_then(|mut file| file.read_exact(&mut magic))
        .is_ok_and(|()| magic == *b"PK")
}

/// Whether a file is a tar archive, gzipped or not, or is named like one.
pub fn is_tar(path: &Path) -> bool {
    let is_marked = |file: &mut dyn Read| {
        let mut header = [0; 262];
        file.read_exact(&mut header).is_ok() && header.ends_with(b"ustar")
    };
    let is_named =
        Path::new(path.file_stem().unwrap_or_default()).extension() == Some("tar".as_ref());
    (is_named && path.exists())
        || File::open(path).is_ok_and(|mut file| is_marked(&mut file))
        || File::open(path).is_ok_and(|file| is_marked(&mut GzDecoder::new(file)))
}

pub fn is_other(path: &Path) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && [b"Rar!", b"7z\xbc\xaf"].contains(&&magic)
}

impl Archive {
    pub fn open_file(path: &Path) -> Result<Self> {
        let zip = ZipArchive::from_file(File::open(path)?, &mut vec![0; RECOMMENDED_BUFFER_SIZE]);
        Ok(Self { path: path.to_owned(), zip: zip.map_err(|error| unreadable(path, error))? })
    }

    /// Calls `visit` with each file's relative name, its entry and its uncompressed length.
    pub fn for_each(&self, mut visit: impl FnMut(&Path, Member, u64) -> Result<()>) -> Result<()> {
        let mut buffer = vec![0; 4 * RECOMMENDED_BUFFER_SIZE];
        let mut entries = self.zip.entries(&mut buffer);
        while let Some(entry) =
            entries.next_entry().map_err(|error| unreadable(&self.path, error))?
        {
            let name = readable(entry.file_path().as_bytes()).replace('\\', "/");
            let method = entry.compression_method();
            if entry.flags().bits() & ENCRYPTED != 0
                || ![CompressionMethod::STORE, CompressionMethod::DEFLATE].contains(&method)
            {
                return Err(bad_input!(
                    "{name} in {} is encrypted, or packed in an unusual way; make the archive again with plain `zip -r`",
                    self.path.display()
                ));
            }
            if !entry.is_dir() {
                let name =
                    PathBuf::from_iter(name.split('/').filter(|part| !["", "."].contains(part)));
                visit(
                    &name,
                    Member { place: entry.wayfinder(), method },
                    entry.uncompressed_size_hint(),
                )?;
            }
        }
        Ok(())
    }

    /// Opens a member for reading. The reader verifies the checksum when it reaches the end.
    pub fn open(&self, member: Member) -> io::Result<impl Read> {
        let entry = self
            .zip
            .get_entry(member.place)
            .map_err(|error| io::Error::other(error.to_string()))?;
        let unpacked: Box<dyn Read> = if member.method == CompressionMethod::STORE {
            Box::new(entry.reader())
        } else {
            Box::new(DeflateDecoder::new(entry.reader()))
        };
        Ok(entry.verifying_reader(unpacked))
    }
}

/// Percent-escapes a name that is not UTF-8, so that names in older encodings stay distinct.
fn readable(name: &[u8]) -> String {
    str::from_utf8(name).map_or_else(
        |_| {
            name.iter()
                .map(|&byte| {
                    if byte.is_ascii() {
                        char::from(byte).to_string()
                    } else {
                        format!("%{byte:02X}")
                    }
                })
                .collect()
        },
        str::to_owned,
    )
}

fn unreadable(path: &Path, error: rawzip::Error) -> anyhow::Error {
    bad_input!(
        "cannot read {} as a zip archive: {error}; copy or download it again",
        path.display()
    )
}
