//! The snapshot in `tests/weights` is from `scripts/interop/snapshot.py`.

use std::io::Cursor;

use gantrain_host::testing::mangled;

use crate::snapshot::Snapshot;

const SNAPSHOT: &[u8] = include_bytes!("../../../tests/weights/network-snapshot.pkl");

/// The number of tensors, each of which is read.
fn read(bytes: &[u8]) -> anyhow::Result<usize> {
    let tensors = Snapshot::read(Cursor::new(bytes))?.unwrap_or_default().tensors;
    for tensor in tensors.values().filter(|own| own.shape.iter().product::<usize>() < 1 << 16) {
        let values = tensor.read(Cursor::new(bytes))?;
        assert_eq!(values.len(), tensor.shape.iter().product::<usize>() * tensor.kind.bytes());
    }
    Ok(tensors.len())
}

#[track_caller]
fn is_refused(bytes: &[u8], words: &str) {
    let message = format!("{:#}", read(bytes).unwrap_err());
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_damaged_snapshot_is_read_or_refused() {
    assert_eq!(read(SNAPSHOT).unwrap(), 89);
    let count = std::env::var("GANTRAIN_FUZZ").map_or(300, |count| count.parse().unwrap());
    let refused = mangled(SNAPSHOT, count).filter(|bytes| read(bytes).is_err()).count();
    assert!((count / 4..count).contains(&refused), "{refused}");
}

#[test]
fn other_pickles_are_refused_as_what_they_are() {
    is_refused(b"\x80\x03cdnnlib.tflib.network\nNetwork\n)\x81.", "TensorFlow");
    is_refused(b"\x80\x03cos\nsystem\nX\x02\0\0\0ls\x85R.", "without StyleGAN2's");
    is_refused(&SNAPSHOT[..SNAPSHOT.len() / 2], "cut short");
    let at = SNAPSHOT.windows(4).position(|own| own == b"\x8c\x02b4").unwrap();
    is_refused(&[&SNAPSHOT[..at], b"\x8c\x05input", &SNAPSHOT[at + 4..]].concat(), "StyleGAN3");
}

#[test]
fn size_and_nesting_have_limits() {
    let nested = |depth: usize| [&b"\x80\x04)"[..], &vec![0x85; depth], b"."].concat();
    is_refused(&nested(500_000), "without StyleGAN2's");
    is_refused(&nested(1_000_000), "more objects");
    is_refused(b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\xff.", "cut short");
    // A module that is its own child.
    let start = b"\x80\x04}U\x01Gctorch_utils.persistence\n_reconstruct_persistent_obj\n";
    let rest = b"}U\x05state}U\x08_modules}q\x00ss\x85Rq\x01h\x00U\x01ah\x01s0s.";
    is_refused(&[&start[..], rest].concat(), "nest too deep");
}
