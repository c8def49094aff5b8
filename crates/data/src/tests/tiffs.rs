//! TIFF files in the layouts that instruments and GIS programs write.

use super::*;

/// A page: its tags, and its strips or tiles.
pub type Page = (Vec<(u16, Vec<u32>)>, Vec<Vec<u8>>);

pub fn page([width, height]: [u32; 2], bands: u32, bits: u32, chunks: Vec<Vec<u8>>) -> Page {
    let tags = [(256, width), (257, height), (258, bits), (262, 1), (277, bands), (278, height)];
    (tags.map(|(tag, value)| (tag, vec![value])).into(), chunks)
}

pub fn with((mut tags, chunks): Page, more: &[(u16, u32)]) -> Page {
    tags.retain(|(tag, _)| more.iter().all(|(own, _)| own != tag));
    tags.extend(more.iter().map(|&(tag, value)| (tag, vec![value])));
    (tags, chunks)
}

pub fn tiff(pages: Vec<Page>) -> Vec<u8> {
    let mut file = b"II*\0\0\0\0\0".to_vec();
    let mut link = 4;
    for (mut tags, chunks) in pages {
        let mut append = |bytes: &[u8]| {
            file.extend(bytes);
            (file.len() - bytes.len()) as u32
        };
        let is_tiled = tags.iter().any(|(tag, _)| *tag == 322);
        let [starts, lens] = if is_tiled { [324, 325] } else { [273, 279] };
        tags.push((starts, chunks.iter().map(|chunk| append(chunk)).collect()));
        tags.push((lens, chunks.iter().map(|chunk| chunk.len() as u32).collect()));
        tags.sort();
        let mut directory = (tags.len() as u16).to_le_bytes().to_vec();
        for (tag, values) in tags {
            let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
            let value = if values.len() == 1 { values[0] } else { append(&bytes) };
            // GDAL's no-data value is text, and `ExtraSamples` must have 16 bits.
            let (kind, count): (u16, u32) = match tag {
                42113 => (2, 4),
                338 => (3, 1),
                _ => (4, values.len() as u32),
            };
            directory.extend([tag.to_le_bytes(), kind.to_le_bytes()].concat());
            directory.extend([count.to_le_bytes(), value.to_le_bytes()].concat());
        }
        let start = append(&[directory, vec![0; 4]].concat());
        file[link..link + 4].copy_from_slice(&start.to_le_bytes());
        link = file.len() - 4;
    }
    file
}

pub fn whole(count: usize, channels: usize) -> BatchRequest {
    let shape = Shape { channels, size: [4; 2], resize: Resize::Whole(ResizeTo::Original) };
    BatchRequest::new(count, shape, Sampler::KeepingLast { shuffled: false })
}

/// The values in the data's units, and the warnings.
fn read(pages: Vec<Page>, channels: usize) -> (Vec<f64>, Vec<String>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.tif"), tiff(pages)).unwrap();
    let mut loader = loader(folder.path(), whole(9, channels));
    let range = loader.ranges().of_part(0).unwrap_or(ValueRange::BYTES);
    let values = loader.load(whole(9, channels), &device()).unwrap().all_values();
    (values.into_iter().map(|own| range.to_units(own).round()).collect(), loader.take_warnings())
}

#[test]
fn planes_and_tiles_of_five_bands_land_in_their_places() {
    let value = |band: u32, x: u32, y: u32| (band * 800 + y * 20 + x) as u16;
    let tile = |bands: std::ops::Range<u32>, place: u32| {
        let pixels = (0..256).map(|own| (place % 2 * 16 + own % 16, place / 2 * 16 + own / 16));
        let values = pixels.flat_map(|(x, y)| bands.clone().map(move |band| value(band, x, y)));
        Vec::from_iter(values.flat_map(u16::to_le_bytes))
    };
    let expected = Vec::from_iter(
        (0..5 * 360).map(|own| f64::from(value(own / 360, own % 20, own / 20 % 18))),
    );
    let planar = (0..20).map(|own| tile(own / 4..own / 4 + 1, own % 4)).collect();
    for (layout, tiles) in [(2, planar), (1, (0..4).map(|own| tile(0..5, own)).collect())] {
        let page = with(page([20, 18], 5, 16, tiles), &[(284, layout), (322, 16), (323, 16)]);
        assert_eq!(read(vec![page], 5).0, expected);
    }
}

#[test]
fn packed_bits_come_out_in_their_order() {
    let twelve = page([3, 1], 1, 12, vec![vec![0x00, 0x1A, 0xBC, 0xFF, 0xF0]]);
    assert_eq!(read(vec![twelve], 1).0, [1.0, 2748.0, 4095.0]);
    let reversed = with(page([3, 1], 1, 1, vec![vec![0b011]]), &[(266, 2)]);
    assert_eq!(read(vec![reversed], 1).0, [255.0, 255.0, 0.0]);
}

#[test]
fn a_fourth_band_is_data_alpha_or_left_out_with_a_warning() {
    let rgb_and =
        |extra| with(page([1, 1], 4, 8, vec![vec![100, 50, 25, 128]]), &[(262, 2), (338, extra)]);
    for (extra, expected, warning) in [
        (0, [100.0, 50.0, 25.0], "only its colours"),
        (1, [227.0, 177.0, 152.0], "marked as alpha"),
        (2, [177.0, 152.0, 140.0], "marked as alpha"),
    ] {
        let (values, warnings) = read(vec![rgb_and(extra)], 3);
        assert_eq!(values, expected);
        assert!(warnings[0].contains(warning) && warnings[0].contains("a.tif"), "{warnings:?}");
        assert_eq!(read(vec![rgb_and(extra)], 4), (vec![100.0, 50.0, 25.0, 128.0], Vec::new()));
    }
}

#[test]
fn pages_are_images_and_overviews_are_not() {
    let slice = |shade| page([2, 1], 1, 8, vec![vec![shade, 200]]);
    let pages =
        vec![slice(1), with(slice(2), &[(254, 1)]), page([1, 1], 1, 8, vec![vec![3]]), slice(4)];
    assert_eq!(read(pages, 1).0, [1.0, 200.0, 4.0, 200.0]);
}

#[test]
fn signed_values_keep_their_sign_and_no_data_stays_out_of_the_range() {
    let values = [-900i16, 1000, -1, 7].map(i16::to_le_bytes).concat();
    let signed = with(page([4, 1], 1, 16, vec![values]), &[(339, 2)]);
    assert_eq!(read(vec![signed], 1).0, [-900.0, 1000.0, -1.0, 7.0]);
    let values = [500f32, 700.0, -99.0, f32::NAN].map(f32::to_le_bytes).concat();
    let heights = with(
        page([4, 1], 1, 32, vec![values]),
        &[(339, 3), (42113, u32::from_le_bytes(*b"-99\0"))],
    );
    assert_eq!(read(vec![heights], 1), (vec![500.0, 700.0, 500.0, 500.0], Vec::new()));
}

#[test]
fn pages_that_are_lost_or_may_be_bands_are_reported() {
    let slice = |shade| page([2, 1], 1, 8, vec![vec![shade, 200]]);
    let thumbnail = || page([1, 1], 1, 8, vec![vec![3]]);
    assert_eq!(read(vec![with(thumbnail(), &[(254, 1)]), slice(4)], 1).0, [4.0, 200.0]);

    let warnings = |file: &[u8]| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.tif"), file).unwrap();
        loader(folder.path(), whole(1, 1)).reader.dataset.warnings.concat()
    };
    let described = |text: &str, pages: usize| {
        let mut file = std::io::Cursor::new(Vec::new());
        let mut encoder = ::tiff::encoder::TiffEncoder::new(&mut file).unwrap();
        for _ in 0..pages {
            let mut page = encoder.new_image::<::tiff::encoder::colortype::Gray8>(2, 1).unwrap();
            page.encoder().write_tag(::tiff::tags::Tag::ImageDescription, text).unwrap();
            page.write_data(&[1, 200]).unwrap();
        }
        file.into_inner()
    };
    let stack = tiff(vec![slice(1), slice(2), slice(3)]);
    assert_eq!(warnings(&stack) + &warnings(&described("ImageJ=1\nimages=2\n", 2)), "");
    for (file, expected) in [
        (stack[..stack.len() - 20].to_vec(), "2 can be read"),
        (tiff(vec![slice(1), thumbnail()]), "several sizes"),
        (tiff(vec![with(slice(1), &[(32997, 16)])]), "a volume"),
        (described("ImageJ=1\nimages=10\n", 1), "1 can be read"),
        (described("ImageJ=1\nimages=2\nchannels=2\n", 2), "bands"),
        (described("{\"shape\": [3, 1, 2]}", 3), "bands"),
    ] {
        assert!(warnings(&file).contains(expected), "{expected}");
    }
}
