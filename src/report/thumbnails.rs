//! Some of the run's previews, made small enough to go in the page.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;

const MOST: usize = 12;
const LONGEST_SIDE: usize = 800;
const QUALITY: u8 = 90;

pub fn write(folder: &Path, page: &mut dyn Write) -> Result<()> {
    let step_of = |path: &PathBuf| {
        path.file_name()?.to_str()?.strip_prefix("step-")?.strip_suffix(".png")?.parse::<u64>().ok()
    };
    let paths =
        fs::read_dir(folder).into_iter().flatten().filter_map(|entry| Some(entry.ok()?.path()));
    let mut previews = Vec::from_iter(paths.filter_map(|path| Some((step_of(&path)?, path))));
    previews.sort();
    let all = previews.len();
    let shown = previews.len().min(MOST);
    if all == 0 {
        return Ok(());
    }
    writeln!(
        page,
        "<h2>Samples</h2>\n<p class=\"note\">{shown} of the {all} previews in samples/, which has them at full size.</p>\n<div class=\"grid\">"
    )?;
    for (step, path) in (0..shown).map(|index| &previews[index * (all - 1) / (shown - 1).max(1)]) {
        let picture = picture(path, &format!("Samples at step {step}"))
            .unwrap_or_else(|_| "<p>This preview cannot be read.</p>".to_owned());
        writeln!(page, "<figure><figcaption>Step {step}</figcaption>{picture}</figure>")?;
    }
    Ok(writeln!(page, "</div>")?)
}

/// An `img` element that holds a PNG file's picture.
pub fn picture(path: &Path, description: &str) -> Result<String> {
    let (alt, jpeg) = (super::html::escape(description), BASE64_STANDARD.encode(shrink(path)?));
    Ok(format!("<img alt=\"{alt}\" src=\"data:image/jpeg;base64,{jpeg}\">"))
}

/// Averages squares of pixels, holding one row of the original at a time.
fn shrink(path: &Path) -> Result<Vec<u8>> {
    let mut decoder = png::Decoder::new(BufReader::new(File::open(path)?));
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    let mut reader = decoder.read_info()?;
    let [width, height] = [reader.info().width, reader.info().height].map(|side| side as usize);
    let stored = reader.output_color_type().0.samples();
    let factor = width.max(height).div_ceil(LONGEST_SIDE);
    let [across, down] = [width, height].map(|side| side.div_ceil(factor));
    let mut pixels = Vec::with_capacity(3 * across * down);
    for top in (0..height).step_by(factor) {
        let mut sums = vec![(0, 0); 3 * across];
        for _ in top..height.min(top + factor) {
            let row = reader.next_row()?.context("it ends early")?;
            for (x, pixel) in row.data().chunks_exact(stored).enumerate() {
                for (channel, (sum, count)) in sums[x / factor * 3..][..3].iter_mut().enumerate() {
                    (*sum, *count) =
                        (*sum + u64::from(pixel[if stored < 3 { 0 } else { channel }]), *count + 1);
                }
            }
        }
        pixels.extend(sums.iter().map(|(sum, count)| (sum / count.max(&1)) as u8));
    }
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, QUALITY).encode(
        &pixels,
        across as u32,
        down as u32,
        ExtendedColorType::Rgb8,
    )?;
    Ok(jpeg)
}
