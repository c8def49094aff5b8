//! Damaged files are refused or read, and never panic or ask for unbounded memory.

use gantrain_host::testing::mangled;

use super::*;

fn try_all(name: &str, original: &[u8], count: usize, dataset_kind: &DatasetKind) {
    let folder = tempfile::tempdir().unwrap();
    let request = request(1, 3, 4, 4);
    let limit = device().limit();
    let tight = device().on_reserve(move |needed| {
        if needed > 64 << 20 { Err(DeviceError::OutOfMemory { needed, limit }) } else { Ok(()) }
    });
    RgbImage::new(4, 4).save(folder.path().join(".a b.png")).unwrap();
    let is_alone = !name.ends_with(".txt") && !name.starts_with("picture");
    let works = |bytes: Vec<u8>| {
        fs::write(folder.path().join(name), bytes).unwrap();
        let path =
            DataPath::Path(if is_alone { folder.path().join(name) } else { folder.path().into() });
        let dataset = Dataset::open(&path, &DataOptions::default(), dataset_kind.clone(), &tight);
        dataset
            .and_then(|dataset| {
                Loader::start(dataset, RngKey::new(1), request.shape, &tight)?
                    .load_preview(request, &tight)
            })
            .is_ok()
    };
    assert!(works(original.to_vec()), "{name}");
    assert!(mangled(original, count).filter(|bytes| !works(bytes.clone())).count() > 0, "{name}");
}

#[test]
fn arrays_and_lists() {
    try_all("set.idx", &idx_bytes(&[2, 2, 2], &[7; 8]), 400, &DatasetKind::Single);
    try_all(
        "set.npy",
        &super::arrays::npy("<f4", false, &[2, 2, 2], |_| 0.5f32.to_le_bytes().into()),
        400,
        &DatasetKind::Single,
    );
    let lists =
        DatasetKind::Lists(vec![TagLists { conditions: 2, lists: vec!["list.txt".to_owned()] }]);
    try_all("list.txt", "\u{feff}.a b.png 1 -1\r\n\n\".a b.png\"\t0.5 1\n".as_bytes(), 400, &lists);
}

#[test]
fn images_and_archives() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/images");
    for name in
        ["plain.png", "progressive.jpeg", "palette.tif", "grey-float.tif", "web.webp", "paint.bmp"]
    {
        try_all(
            &format!("picture-{name}"),
            &fs::read(examples.join("kinds").join(name)).unwrap(),
            100,
            &DatasetKind::Single,
        );
    }
    try_all("set.zip", &fs::read(examples.join("small.zip")).unwrap(), 300, &DatasetKind::Single);
}
