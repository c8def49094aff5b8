//! Reading a picture takes no more than the readers' allowance, whatever its depth.

use gantrain_host::meter;
use gantrain_host::testing::in_own_process;
use gantrain_image::{Part, Read};

use super::arrays::npy;
use super::tiffs::{page, tiff, with};
use super::*;

const SIZE: [u32; 2] = [768, 512];

/// Each file's name, bands and bytes.
fn files() -> Vec<(&'static str, usize, Vec<u8>)> {
    let [width, height] = SIZE;
    let plane = |bits: u32| vec![1; (width * height * bits / 8) as usize];
    let strip = |bands, bits| page(SIZE, bands, bits, vec![plane(bands * bits)]);
    let planar = with(page(SIZE, 5, 16, vec![plane(16); 5]), &[(284, 2)]);
    let array = |descr, fortran, bytes| {
        npy(descr, fortran, &[height as usize, width as usize, 2], |_| vec![1; bytes])
    };
    let mut png = std::io::Cursor::new(Vec::new());
    let deep = image::ImageBuffer::from_pixel(width, height, image::Rgba([9000u16; 4]));
    deep.write_to(&mut png, image::ImageFormat::Png).unwrap();
    vec![
        ("bytes.tif", 3, tiff(vec![strip(3, 8)])),
        ("packed.tif", 1, tiff(vec![strip(1, 12)])),
        ("bands.tif", 16, tiff(vec![strip(16, 16)])),
        ("planar.tif", 5, tiff(vec![planar])),
        ("turned.tif", 4, tiff(vec![with(strip(4, 32), &[(339, 3), (274, 6)])])),
        ("double.tif", 1, tiff(vec![with(strip(1, 64), &[(339, 3)])])),
        ("stack.tif", 2, tiff(vec![strip(2, 16); 3])),
        ("alpha.png", 3, png.into_inner()),
        ("short.npy", 2, array("<i2", false, 2)),
        ("double.npy", 2, array("<f8", true, 8)),
    ]
}

#[test]
fn reading_stays_inside_the_allowance_at_any_depth() {
    in_own_process(|| {
        for (name, channels, bytes) in files() {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join(name), bytes).unwrap();
            let enlarged = Resize::Crop(ResizeTo::ShortSide(600));
            for resize in [Resize::Pyramid { full_side: 256 }, enlarged] {
                let shape = Shape { channels, size: [128; 2], resize };
                let request = BatchRequest::new(1, shape, Sampler::Epochs);
                let options = DataOptions { channels: [channels; 2], ..DataOptions::default() };
                let path = DataPath::Path(folder.path().into());
                let data = Dataset::open(&path, &options, DatasetKind::Single, &device()).unwrap();
                let allowance = data.usual_need(shape, u64::MAX);
                let rendering = data.rendering(request, 0);
                let pixels = Vec::with_capacity(rendering.bytes());
                let mut parts = [Part { pixels, ..Part::default() }];
                let item = data.pick(request, RngKey::new(1), 0).1.remove(0);

                meter::take_highest();
                let before = meter::live();
                let read = item.read(None, [rendering; 2], allowance, &mut parts).unwrap();
                let taken = meter::take_highest() - before;
                assert_eq!(read, Read::Done, "{name}");
                assert!(
                    (allowance / 8..=allowance).contains(&taken),
                    "{name}, {resize:?}: {taken} of {allowance}"
                );
            }
        }
    });
}
