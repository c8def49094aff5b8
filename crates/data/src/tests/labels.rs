//! `dataset.json`, and subsets.

use super::arrangements::{corners, fails, save, shaped};
use super::*;

const LABELS: [usize; 6] = [3, 0, 3, 1, 0, 3];

fn name(image: usize) -> String {
    format!("0000{}/img{image:08}.png", image / 4)
}

fn listed(labels: &[impl ToString]) -> String {
    let entry = |(image, label): (usize, &_)| {
        format!("[{:?}, {}]", name(image), ToString::to_string(label))
    };
    format!(
        r#"{{"labels": [{}]}}"#,
        Vec::from_iter(labels.iter().enumerate().rev().map(entry)).join(", ")
    )
}

/// The folder `set`, and `set.zip` with the same files under `inside`. An image's colour is its number.
fn write(json: &str, inside: &str) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let set = root.path().join("set");
    (0..6).for_each(|image| save(&set, &name(image), [4; 2], |_, _| [image as u8; 3]));
    fs::write(set.join("dataset.json"), json).unwrap();
    let mut zip =
        rawzip::ZipArchiveWriter::new(fs::File::create(set.with_extension("zip")).unwrap());
    for file in (0..6).map(name).chain(["dataset.json".to_owned()]) {
        let path = format!("{inside}{file}");
        let (mut entry, config) = zip.new_file(path.as_str()).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(&fs::read(set.join(file)).unwrap()).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    zip.finish().unwrap();
    root
}

fn load(path: &Path, subset: Option<usize>) -> anyhow::Result<ImageBatch> {
    let (options, request) =
        (DataOptions { subset, ..DataOptions::default() }, shaped(12, 4, Resize::Nearest));
    arranged_with(path, options, DatasetKind::labeled(4), request)?.load(request, &device())
}

#[test]
fn each_image_has_its_label_in_a_folder_or_a_zip_and_a_subset_keeps_them() {
    let windows = format!("\u{feff}{}\r\n", listed(&LABELS).replace('/', r"\\"));
    for (json, inside) in [(listed(&LABELS), ""), (windows, "set/")] {
        let root = write(&json, inside);
        for (path, subset) in
            [("set", None), ("set.zip", None), ("set.zip", Some(3)), ("set", Some(9))]
        {
            let images = load(&root.path().join(path), subset).unwrap();
            let shown = Vec::from_iter(corners(&images, 0).iter().map(|own| usize::from(own[0])));
            assert!((0..12).all(|sample| images.label(sample) == LABELS[shown[sample]]));
            assert_eq!(BTreeSet::from_iter(&shown).len(), subset.unwrap_or(6).min(6));
        }
    }
}

#[test]
fn a_fakes_label_is_that_of_a_random_image() {
    let images = load(&write(&listed(&LABELS), "").path().join("set"), None).unwrap();
    let mut counts = [0usize; 4];
    (0..6000).for_each(|seed| counts[images.random_label(RngKey::new(0).at(seed as usize))] += 1);
    assert_eq!(counts.map(|count| (count + 100) / 200), [10, 5, 0, 15]);
}

#[test]
fn labels_that_cannot_be_used_are_refused_by_name() {
    for (json, words) in [
        (r#"{"labels": null}"#.to_owned(), "has no labels"),
        (listed(&LABELS[..5]), "no label for"),
        (listed(&["[0.5, 1]"; 6]), "no whole number"),
        (listed(&[-1; 6]), "no whole number"),
        (r#"{"labels": [["#.to_owned(), "cannot be read"),
    ] {
        fails(load(&write(&json, "").path().join("set.zip"), None), &["dataset.json", words]);
    }
}
