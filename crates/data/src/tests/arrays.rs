use super::*;

/// A file whose element at each index is `value(index)`.
pub fn npy(
    descr: &str,
    fortran: bool,
    shape: &[usize],
    value: impl Fn(&[usize]) -> Vec<u8>,
) -> Vec<u8> {
    let lens: String = shape.iter().map(|len| format!("{len}, ")).collect();
    let header = format!(
        "{{'descr': '{descr}', 'fortran_order': {}, 'shape': ({lens})}}\n",
        if fortran { "True" } else { "False" }
    );
    let index = |flat: usize| {
        let faster = |axis: usize| if fortran { &shape[..axis] } else { &shape[axis + 1..] };
        Vec::from_iter(
            (0..shape.len())
                .map(|axis| flat / faster(axis).iter().product::<usize>() % shape[axis]),
        )
    };
    let values = (0..shape.iter().product()).flat_map(|flat| value(&index(flat)));
    [&b"\x93NUMPY\x01\x00"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes()]
        .concat()
        .into_iter()
        .chain(values)
        .collect()
}

fn read(bytes: &[u8], count: usize) -> anyhow::Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("set.npy");
    let request =
        BatchRequest { order: Sampler::KeepingLast { shuffled: false }, ..request(count, 3, 5, 5) };
    fs::write(&path, bytes).unwrap();
    Ok(arranged(&path, DatasetKind::Single, request)?.load(request, &device())?.all_pixels())
}

#[test]
fn every_usual_type_and_layout_gives_the_same_pixels() {
    let shade = |image: usize, channel: usize, y: usize, x: usize| {
        (40 * image + 16 * channel + 5 * y + x) as u8
    };
    let expected = Vec::from_iter(
        (0..6 * 75).map(|flat| shade(flat / 75, flat / 25 % 3, flat / 5 % 5, flat % 5)),
    );
    type Encoder = fn(u8) -> Vec<u8>;
    let types: [(&str, Encoder); 7] = [
        ("|u1", |value| vec![value]),
        ("<u2", |value| (257 * u16::from(value)).to_le_bytes().into()),
        ("<i8", |value| i64::from(value).to_le_bytes().into()),
        ("<f2", |value| half::f16::from_f32(f32::from(value) / 255.0).to_le_bytes().into()),
        ("<f4", |value| (f32::from(value) / 255.0).to_le_bytes().into()),
        (">f4", |value| (f32::from(value) / 127.5 - 1.0).to_be_bytes().into()),
        ("<f8", |value| f64::from(value).to_le_bytes().into()),
    ];
    for ((descr, encode), fortran) in
        types.into_iter().flat_map(|kind| [(kind, false), (kind, true)])
    {
        for bytes in [
            npy(descr, fortran, &[2, 3, 5, 5, 3], |at| {
                encode(shade(3 * at[0] + at[1], at[4], at[2], at[3]))
            }),
            npy(descr, fortran, &[6, 3, 5, 5], |at| encode(shade(at[0], at[1], at[2], at[3]))),
            npy(descr, fortran, &[6, 5, 5, 4], |at| {
                encode(if at[3] == 3 { 255 } else { shade(at[0], at[3], at[1], at[2]) })
            }),
        ] {
            assert_eq!(read(&bytes, 6).unwrap(), expected, "{descr}, {fortran}");
        }
    }
    assert_eq!(
        read(&npy("|u1", false, &[2, 5, 5], |at| vec![at[0] as u8]), 2).unwrap(),
        [[0; 75], [255; 75]].concat()
    );
}

#[test]
fn a_bad_array_is_named_with_its_fault() {
    let valid = npy("|u1", false, &[2, 5, 5], |_| vec![0]);
    for (bytes, fault) in [
        (valid[..valid.len() - 1].to_vec(), "ends too early"),
        (valid[..20].to_vec(), "cannot read"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "too long"),
        ([&b"\x93NUMPY\x01\x00\x40\x00"[..], &[b'['; 64]].concat(), "one plain array"),
        (npy("|u1", false, &[7], |_| vec![0]), "shape [7]"),
        (npy("|u1", false, &[0, 5, 5], |_| vec![0]), "shape [0, 5, 5]"),
        (npy("<c8", false, &[1, 5, 5], |_| vec![0; 8]), "not pixels"),
        (npy("<f4", false, &[1, 5, 5], |_| f32::NAN.to_le_bytes().into()), "not numbers"),
    ] {
        let error = read(&bytes, 1).unwrap_err().to_string();
        assert!(error.contains("set.npy") && error.contains(fault), "{error}");
    }
}
