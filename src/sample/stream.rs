//! Translates raw video frames, as ffmpeg's `-f rawvideo -pix_fmt rgb24` reads and writes them.

use std::io::{ErrorKind, Read, Write};
use std::str::FromStr;

use anyhow::{Context, Result};
use gantrain_data::{ChwImage, MOST_PIXELS};
use gantrain_device::meter;
use gantrain_eval::pipeline::Pipeline;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_recipe::Seed;

use super::shape_for;

/// Height and width.
#[derive(Clone, Copy)]
pub struct FrameSize([usize; 2]);

impl FromStr for FrameSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = text
            .split_once(['x', 'X', '×'])
            .and_then(|(width, height)| Some([height.parse().ok()?, width.parse().ok()?]));
        let is_sound = |&[height, width]: &[usize; 2]| {
            (1..=MOST_PIXELS).contains(&(height.saturating_mul(width) as u64))
        };
        size.filter(is_sound).map(Self).ok_or("write WIDTHxHEIGHT, such as 320x240")
    }
}

/// Translates frames until the input ends, and returns their count. All have the same seed, so that
/// dropout does not flicker.
pub fn stream(
    pipeline: &mut Pipeline,
    FrameSize(size): FrameSize,
    seed: Seed,
    mut input: impl Read,
    mut output: impl Write,
) -> Result<u64> {
    let len = 3 * size[0] * size[1];
    let channels = shape_for(pipeline, false).channels;
    pipeline
        .retry("holding a frame", |device| Ok(device.reserve_on_host(meter::footprint(len))?))?;
    let mut frame = Vec::with_capacity(len);
    let mut count = 0;
    loop {
        frame.clear();
        match input
            .by_ref()
            .take(len as u64)
            .read_to_end(&mut frame)
            .context("cannot read standard input")?
        {
            0 => return Ok(count),
            read if read < len => {
                return Err(bad_input!(
                    "the input ends {read} bytes into frame {}, which should have {len}; check that --stream is the video's size, and that it is rgb24",
                    count + 1
                ));
            }
            _ => {}
        }
        let image = pipeline.retry("holding a frame", |device| {
            ChwImage::from_rgb(&frame, size, channels, device)
        })?;
        pipeline.make((1, &|_| seed), &[image], &drop, &mut |pipeline, _, translated| {
            Ok(translated.write_rgb(&mut frame, pipeline.executor.device())?)
        })?;
        match output.write_all(&frame).and_then(|()| output.flush()) {
            // The viewer's window was closed.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(count),
            written => written.context("cannot write standard output")?,
        }
        count += 1;
    }
}
