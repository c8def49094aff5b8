//! TensorBoard's event files: protocol buffers in checksummed records.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

/// Each is a field's number and wire type, from TensorFlow's `event.proto` and `summary.proto`.
mod tag {
    pub const WALL_TIME: u8 = 1 << 3 | 1;
    pub const STEP: u8 = 2 << 3;
    pub const FILE_VERSION: u8 = 3 << 3 | 2;
    pub const SUMMARY: u8 = 5 << 3 | 2;
    pub const SESSION_LOG: u8 = 7 << 3 | 2;
    pub const SESSION_STATUS: u8 = 1 << 3;
    pub const VALUE: u8 = 1 << 3 | 2;
    pub const VALUE_NAME: u8 = 1 << 3 | 2;
    pub const VALUE_NUMBER: u8 = 2 << 3 | 5;
}
const SESSION_START: u8 = 1;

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
        let value = |(name, number): (String, f64)| {
            let number = (number as f32).to_le_bytes();
            field(
                tag::VALUE,
                &[&field(tag::VALUE_NAME, name.as_bytes())[..], &[tag::VALUE_NUMBER], &number]
                    .concat(),
            )
        };
        let event = record(step, &field(tag::SUMMARY, &Vec::from_iter(scalars.flat_map(value))));
        self.file()
            .and_then(|file| file.write_all(&event))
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
        file.write_all(&record(0, &field(tag::FILE_VERSION, b"brain.Event:2")))?;
        // TensorBoard then forgets the steps that a killed process logged and this one takes again.
        file.write_all(&record(
            self.first_step,
            &field(tag::SESSION_LOG, &[tag::SESSION_STATUS, SESSION_START]),
        ))?;
        Ok(self.file.insert(file))
    }
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn record(step: u64, content: &[u8]) -> Vec<u8> {
    let event = [
        &[tag::WALL_TIME][..],
        &now().as_secs_f64().to_le_bytes(),
        &[tag::STEP],
        &varint(step),
        content,
    ]
    .concat();
    let len = (event.len() as u64).to_le_bytes();
    [&len[..], &checksum(&len), &event, &checksum(&event)].concat()
}

fn field(tag: u8, content: &[u8]) -> Vec<u8> {
    [&[tag][..], &varint(content.len() as u64), content].concat()
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
