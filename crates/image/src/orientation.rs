//! Which way up an image is.

use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};

/// EXIF's orientation, or else XMP's, as Pillow takes them.
pub fn of(decoder: &mut impl ImageDecoder, format: ImageFormat) -> Orientation {
    let found = match format {
        ImageFormat::Png | ImageFormat::WebP => {
            let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
            // Some writers keep JPEG's marker in front.
            Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif))
                .or_else(|| in_xmp(&decoder.xmp_metadata().ok()??))
        }
        _ => decoder.orientation().ok(),
    };
    found.unwrap_or(Orientation::NoTransforms)
}

/// It is an attribute or an element.
fn in_xmp(xmp: &[u8]) -> Option<Orientation> {
    let rest = str::from_utf8(xmp).ok()?.split_once("tiff:Orientation")?.1;
    let digit = rest.trim_start_matches(['=', '"', '\'', '>', ' ']).get(..1)?;
    Orientation::from_exif(digit.parse().ok()?)
}

/// Turns HWC values upright, and gives their new width and height.
pub fn apply<T: Copy>(values: &mut Vec<T>, size: [u32; 2], orientation: Orientation) -> [u32; 2] {
    let exif = orientation.to_exif();
    if exif == 1 {
        return size;
    }
    let [width, height] = size.map(|side| side as usize);
    let bands = values.len() / (width * height);
    let is_transposed = exif > 4;
    let [across, down] = if is_transposed { [height, width] } else { [width, height] };
    let mut upright = Vec::with_capacity(values.len());
    for (row, column) in (0..down).flat_map(|row| (0..across).map(move |column| (row, column))) {
        let [x, y] = if is_transposed { [row, column] } else { [column, row] };
        let x = if matches!(exif, 2 | 3 | 7 | 8) { width - 1 - x } else { x };
        let y = if matches!(exif, 3 | 4 | 6 | 7) { height - 1 - y } else { y };
        upright.extend_from_slice(&values[(y * width + x) * bands..][..bands]);
    }
    *values = upright;
    [across as u32, down as u32]
}

#[test]
fn every_orientation_agrees_with_the_image_crates() {
    for orientation in (1..=8).filter_map(Orientation::from_exif) {
        let mut values = Vec::from_iter(0..18u8);
        let mut expected =
            image::DynamicImage::from(image::RgbImage::from_raw(3, 2, values.clone()).unwrap());
        expected.apply_orientation(orientation);
        assert_eq!(apply(&mut values, [3, 2], orientation), [expected.width(), expected.height()]);
        assert_eq!(values, expected.as_bytes());
    }
    for xmp in [r#"<a tiff:Orientation="6"/>"#, "<tiff:Orientation>6</tiff:Orientation>"] {
        assert_eq!(in_xmp(xmp.as_bytes()), Some(Orientation::Rotate90));
    }
}
