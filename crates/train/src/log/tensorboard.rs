//! TensorBoard's event files: protocol buffers in checksummed records.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use crc32c::Crc32cWriter;
use gantrain_host::protobuf::Message;
use gantrain_host::size::MIB;

/// The numbers of fields, from TensorFlow's `event.proto` and `summary.proto`.
mod field {
    pub const WALL_TIME: u8 = 1;
    pub const STEP: u8 = 2;
    pub const FILE_VERSION: u8 = 3;
    pub const SUMMARY: u8 = 5;
    pub const SESSION_LOG: u8 = 7;
    pub const SESSION_STATUS: u8 = 1;
    pub const VALUE: u8 = 1;
    pub const VALUE_NAME: u8 = 1;
    pub const VALUE_NUMBER: u8 = 2;
    pub const VALUE_IMAGE: u8 = 4;
    pub const IMAGE_HEIGHT: u8 = 1;
    pub const IMAGE_WIDTH: u8 = 2;
    pub const IMAGE_CHANNELS: u8 = 3;
    pub const IMAGE_FILE: u8 = 4;
}
const SESSION_START: i64 = 1;
/// TensorBoard holds its images in memory.
const LARGEST_IMAGE: u64 = 16 * MIB;

/// Each process begins a file of its own, when it first has something to write.
pub struct SummaryWriter {
    folder: PathBuf,
    first_step: u64,
    file: Option<File>,
}

impl SummaryWriter {
    pub fn new(folder: PathBuf, first_step: u64) -> Self {
        Self { folder, first_step, file: None }
    }

    pub fn write(&mut self, step: u64, scalars: impl Iterator<Item = (String, f64)>) -> Result<()> {
        let summary = scalars.fold(Message::default(), |summary, (name, number)| {
            summary.message(field::VALUE, &value(&name).float(field::VALUE_NUMBER, number as f32))
        });
        self.append(&event(step).message(field::SUMMARY, &summary), &mut io::empty(), 0)
    }

    /// Copies a PNG file into the log, unless it is too large.
    pub fn write_image(&mut self, step: u64, name: &str, path: &Path) -> Result<()> {
        let open = || {
            let mut file = File::open(path)?;
            let info = png::Decoder::new(BufReader::new(&file)).read_header_info()?.clone();
            file.rewind()?;
            anyhow::Ok((file.metadata()?.len(), file, info))
        };
        let (len, mut file, info) =
            open().with_context(|| format!("cannot read {}", path.display()))?;
        if len > LARGEST_IMAGE {
            return Ok(());
        }
        let image = Message::default()
            .integer(field::IMAGE_HEIGHT, info.height.into())
            .integer(field::IMAGE_WIDTH, info.width.into())
            .integer(field::IMAGE_CHANNELS, info.color_type.samples() as i64)
            .header(field::IMAGE_FILE, len);
        let value = value(name).open_message(field::VALUE_IMAGE, &image, len);
        let summary = Message::default().open_message(field::VALUE, &value, len);
        self.append(&event(step).open_message(field::SUMMARY, &summary, len), &mut file, len)
    }

    fn append(&mut self, start: &Message, rest: &mut dyn Read, rest_len: u64) -> Result<()> {
        self.file()
            .and_then(|file| write_record(file, start, rest, rest_len))
            .with_context(|| format!("cannot write in {}", self.folder.display()))
    }

    fn file(&mut self) -> io::Result<&mut File> {
        if let Some(file) = self.file.take() {
            return Ok(self.file.insert(file));
        }
        fs::create_dir_all(&self.folder)?;
        let now = now();
        let mut file = File::create(self.folder.join(format!(
            "events.out.tfevents.{}.{:06}.gantrain",
            now.as_secs(),
            now.subsec_micros()
        )))?;
        // TensorBoard then forgets the steps that a killed process logged and this one takes again.
        let restart = Message::default().integer(field::SESSION_STATUS, SESSION_START);
        for opening in [
            event(0).text(field::FILE_VERSION, "brain.Event:2"),
            event(self.first_step).message(field::SESSION_LOG, &restart),
        ] {
            write_record(&mut file, &opening, &mut io::empty(), 0)?;
        }
        Ok(self.file.insert(file))
    }
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn event(step: u64) -> Message {
    let stamped = Message::default().double(field::WALL_TIME, now().as_secs_f64());
    stamped.integer(field::STEP, step.cast_signed())
}

fn value(name: &str) -> Message {
    Message::default().text(field::VALUE_NAME, name)
}

fn write_record(
    file: &mut File,
    Message(start): &Message,
    rest: &mut dyn Read,
    rest_len: u64,
) -> io::Result<()> {
    let len = (start.len() as u64 + rest_len).to_le_bytes();
    file.write_all(&[&len[..], &masked(crc32c::crc32c(&len))].concat())?;
    let mut content = Crc32cWriter::new(&mut *file);
    io::copy(&mut start.chain(rest), &mut content)?;
    let checksum = masked(content.crc32c());
    file.write_all(&checksum)
}

/// TFRecord's form of a CRC-32C.
fn masked(checksum: u32) -> [u8; 4] {
    checksum.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
