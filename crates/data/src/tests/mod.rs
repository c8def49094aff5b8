mod arrangements;
mod arrays;
mod deep;
mod labels;
mod layouts;
mod mangled;
mod memory;
mod tiffs;

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use gantrain_device::{Device, DeviceError, Precision};
use gantrain_host::random::RngKey;
use image::{Rgb, RgbImage};

use super::idx::Idx;
use super::*;
use crate::DataPath;

fn device() -> Device {
    Device::for_tests(Precision::F32)
}

fn request(batch_size: usize, channels: usize, side: usize, full_side: usize) -> BatchRequest {
    BatchRequest::new(
        batch_size,
        Shape { channels, size: [side; 2], resize: Resize::Pyramid { full_side } },
        Sampler::Epochs,
    )
}

fn arranged(
    path: &Path,
    dataset_kind: DatasetKind,
    request: BatchRequest,
) -> anyhow::Result<Loader> {
    arranged_with(path, DataOptions::default(), dataset_kind, request)
}

fn arranged_with(
    path: &Path,
    options: DataOptions,
    dataset_kind: DatasetKind,
    request: BatchRequest,
) -> anyhow::Result<Loader> {
    let options =
        DataOptions { channels: [0, 1].map(|own| request.shape_of(own).channels), ..options };
    let dataset = Dataset::open(&DataPath::Path(path.into()), &options, dataset_kind, &device())?;
    Loader::start(dataset, RngKey::new(1), request.shape, &device())
}

fn loader(path: &Path, request: BatchRequest) -> Loader {
    arranged(path, DatasetKind::Single, request).unwrap()
}

impl ImageBatch {
    fn all_pixels(&self) -> Vec<u8> {
        self.all_values().into_iter().map(gantrain_host::shade).collect()
    }

    fn all_values(&self) -> Vec<f64> {
        let parts = (0..self.len()).flat_map(|own| (0..self.parts()).map(move |part| (own, part)));
        let values = parts.flat_map(|(sample, part)| {
            let all = 0..self.dims(part).iter().product();
            let values =
                self.read(sample, part, all.clone(), &Device::for_tests(Precision::F32)).unwrap();
            all.map(move |index| values.at(index))
        });
        values.collect()
    }
}

fn idx_bytes(dims: &[u32], values: &[u8]) -> Vec<u8> {
    let header = [0, 0, 8, dims.len() as u8]
        .into_iter()
        .chain(dims.iter().flat_map(|dim| dim.to_be_bytes()));
    header.chain(values.iter().copied()).collect()
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn an_epoch_shows_each_image_once_whatever_the_batch_size() {
    let picks = |batch_size: usize| -> Vec<_> {
        let batches = std::iter::successors(
            Some(BatchRequest { mirror: true, ..request(batch_size, 1, 4, 4) }),
            |last| Some(last.next(10)),
        );
        batches
            .flat_map(|batch| {
                (0..batch_size).map(move |sample| {
                    (
                        batch.item(RngKey::new(1), sample, 10),
                        batch.augmentation(RngKey::new(1), sample).flipped,
                    )
                })
            })
            .take(20)
            .collect()
    };
    assert_eq!(picks(3), picks(16));
    let (indices, flips): (Vec<_>, BTreeSet<_>) = picks(3).into_iter().unzip();
    assert!(indices.chunks(10).all(|epoch| BTreeSet::from_iter(epoch).len() == 10));
    assert_ne!(indices[..10], indices[10..]);
    assert_eq!(flips.len(), 2);
}

#[test]
fn an_epochs_last_batch_is_short_or_left_out() {
    let batches = |order| {
        let requests =
            std::iter::successors(Some(BatchRequest { order, ..request(4, 1, 4, 4) }), |last| {
                Some(last.next(10))
            });
        Vec::from_iter(requests.take(4).map(|batch| {
            Vec::from_iter(
                (0..batch.samples(10)).map(|sample| batch.item(RngKey::new(1), sample, 10)),
            )
        }))
    };
    assert_eq!(
        batches(Sampler::KeepingLast { shuffled: false }),
        [&[0, 1, 2, 3][..], &[4, 5, 6, 7], &[8, 9], &[0, 1, 2, 3]]
    );
    let kept = batches(Sampler::KeepingLast { shuffled: true });
    let dropped = batches(Sampler::DroppingLast);
    assert_eq!(BTreeSet::from_iter(kept[..3].concat()).len(), 10);
    assert_eq!(dropped[..3], [&kept[..2], &kept[3..]].concat());
}

#[test]
fn a_subset_repeats_no_image() {
    for images_seen in [0, 7, 14] {
        let request = BatchRequest { images_seen, order: Sampler::Subsets, ..request(7, 1, 4, 4) };
        assert_eq!(
            (0..7)
                .map(|sample| request.item(RngKey::new(1), sample, 10))
                .collect::<BTreeSet<_>>()
                .len(),
            7
        );
    }
}

#[test]
fn idx_files_load_plain_or_gzipped_and_lower_resolutions_are_averages() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = idx_bytes(&[1, 4, 4], &std::array::from_fn::<u8, 16, _>(|index| 10 * index as u8));
    for (name, bytes) in [("plain", bytes.clone()), ("train-images-idx3-ubyte.gz", gzipped(&bytes))]
    {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    for path in [folder.path().join("plain"), folder.path().into()] {
        let request = request(1, 3, 2, 4);
        assert_eq!(
            loader(&path, request).load(request, &device()).unwrap().all_pixels(),
            [25, 45, 105, 125].repeat(3)
        );
    }
}

#[test]
fn a_bad_idx_file_is_named_with_its_fault() {
    let mut corrupt = gzipped(&idx_bytes(&[1, 2, 2], &[1; 4]));
    let checksum = corrupt.len() - 8;
    corrupt[checksum] ^= 1;
    for (bytes, fault) in [
        (idx_bytes(&[2, 4, 4], &[0; 20]), "ends too early"),
        (idx_bytes(&[60_000_000, 28, 28], &[]), "ends too early"),
        (idx_bytes(&[5], &[0; 5]), "holds labels"),
        (idx_bytes(&[u32::MAX; 3], &[]), "claims"),
        (idx_bytes(&[0, 4, 4], &[]), "claims 0 images"),
        (b"hello, world".to_vec(), "not an IDX file"),
        (corrupt, "checksum"),
    ] {
        let error =
            Idx::read(&bytes[..], Path::new("faces.idx"), &device()).err().unwrap().to_string();
        assert!(error.contains("faces.idx") && error.contains(fault), "{error}");
    }
}

#[test]
fn a_wide_image_is_cropped_to_its_center_and_laid_out_as_chw() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("nested")).unwrap();
    let center = |x, _| if (40..120).contains(&x) { Rgb([200, 100, 50]) } else { Rgb([0; 3]) };
    RgbImage::from_fn(160, 16, center).save(folder.path().join("nested/wide.png")).unwrap();
    fs::write(folder.path().join("._wide.png"), "not a picture").unwrap();
    for (channels, expected) in [(3, vec![200, 100, 50]), (1, vec![124])] {
        let request = request(1, channels, 4, 8);
        let expected: Vec<u8> = expected.into_iter().flat_map(|value| [value; 16]).collect();
        assert_eq!(
            loader(folder.path(), request).load(request, &device()).unwrap().all_pixels(),
            expected
        );
    }
}

#[test]
fn an_image_beyond_the_readers_allowance_is_read_only_if_the_budget_allows() {
    let folder = tempfile::tempdir().unwrap();
    for index in 0..40 {
        let side = if index == 1 { 700 } else { 8 };
        RgbImage::from_pixel(side, side, Rgb([index + 1; 3]))
            .save(folder.path().join(format!("{index:02}.png")))
            .unwrap();
    }
    let request = request(40, 1, 4, 4);
    let images = loader(folder.path(), request).load(request, &device()).unwrap();
    assert_eq!(BTreeSet::from_iter(images.all_pixels()), (1..=40).collect());

    let limit = device().limit();
    let tight = device().on_reserve(move |needed| {
        if needed > 700 * 700 * 3 {
            Err(DeviceError::OutOfMemory { needed, limit })
        } else {
            Ok(())
        }
    });
    assert!(
        loader(folder.path(), request).load(request, &tight).err().unwrap().is::<DeviceError>()
    );
}

#[test]
fn prefetching_never_changes_a_batch() {
    let open = || {
        Loader::start(
            Dataset::open(
                &DataPath::Builtin,
                &DataOptions::default(),
                DatasetKind::Single,
                &device(),
            )
            .unwrap(),
            RngKey::new(1),
            request(1, 1, 32, 32).shape,
            &device(),
        )
        .unwrap()
    };
    let first = BatchRequest { mirror: true, ..request(8, 1, 16, 32) };
    let grown = BatchRequest { shape: request(1, 1, 32, 32).shape, ..first.next(10).next(10) };
    let mut running = open();
    for request in [first, first.next(10), grown, first] {
        assert_eq!(
            running.load(request, &device()).unwrap().all_pixels(),
            open().load(request, &device()).unwrap().all_pixels()
        );
    }
}

#[test]
fn resizing_is_within_one_level_of_pillows() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/images/resized");
    for (name, size, resize) in [
        ("bicubic", [13, 17], Resize::Whole(ResizeTo::Fixed([13, 17]))),
        ("enlarged", [70, 90], Resize::Whole(ResizeTo::Fixed([70, 90]))),
        ("bilinear", [13, 17], Resize::Whole(ResizeTo::Stretched([13, 17]))),
        ("lanczos", [16, 16], Resize::Pyramid { full_side: 16 }),
    ] {
        let request = BatchRequest::new(1, Shape { channels: 3, size, resize }, Sampler::Epochs);
        let ours = loader(&folder.join("original"), request)
            .load(request, &device())
            .unwrap()
            .all_pixels();
        let theirs = image::open(folder.join(name).with_extension("png")).unwrap().into_rgb8();
        let planes = (0..3).flat_map(|channel| theirs.pixels().map(move |pixel| pixel[channel]));
        let worst = planes.zip(ours).map(|(theirs, ours)| theirs.abs_diff(ours)).max();
        assert!(worst <= Some(1), "{name}: {worst:?}");
    }
}

#[test]
fn a_small_copy_is_kept_and_changes_no_batch() {
    let folder = tempfile::tempdir().unwrap();
    for index in 0..4 {
        RgbImage::from_fn(8, 8, |x, _| Rgb([30 * x as u8, index, 0]))
            .save(folder.path().join(format!("{index}.png")))
            .unwrap();
    }
    let first = BatchRequest { mirror: true, ..request(4, 3, 4, 8) };
    let later = BatchRequest { images_seen: 40, ..first };
    let mut warm = loader(folder.path(), first);
    let expected = loader(folder.path(), later).load(later, &device()).unwrap().all_pixels();
    warm.load(first, &device()).unwrap();
    folder.close().unwrap();
    assert_eq!(warm.load(later, &device()).unwrap().all_pixels(), expected);
}
