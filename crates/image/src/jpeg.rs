//! What a JPEG's markers say, and its decoder does not.

const SEQUENTIAL_FRAMES: [u8; 2] = [0xC0, 0xC1];
const START_OF_SCAN: u8 = 0xDA;
const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];

/// Whether the file has its end marker. The decoder fills the rest of a file that is cut short with
/// grey, and says nothing.
pub fn is_complete(bytes: &[u8]) -> bool {
    // A thumbnail has its own end, so the search starts at the image's data.
    let data = segments(bytes)
        .find(|(marker, _)| *marker == START_OF_SCAN)
        .map_or(bytes, |(_, data)| data);
    data.windows(2).rev().any(|pair| pair == END_OF_IMAGE)
}

/// Whether the JPEG is decoded row by row. One with several scans holds every coefficient until the
/// last.
pub fn is_single_scan(bytes: &[u8]) -> bool {
    let components = |wanted: &[u8], place| {
        segments(bytes).find(|(marker, _)| wanted.contains(marker))?.1.get(place)
    };
    components(&SEQUENTIAL_FRAMES, 5)
        .is_some_and(|in_frame| Some(in_frame) == components(&[START_OF_SCAN], 0))
}

/// Each marker up to the first scan, with everything after its length.
fn segments(bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut rest = bytes.get(2..);
    std::iter::from_fn(move || {
        let padded = rest.take()?;
        let [marker, high, low, ref body @ ..] =
            padded[padded.iter().position(|&byte| byte != 0xFF).filter(|&place| place > 0)?..]
        else {
            return None;
        };
        rest = body
            .get(usize::from(u16::from_be_bytes([high, low])).checked_sub(2)?..)
            .filter(|_| marker != START_OF_SCAN);
        Some((marker, body))
    })
}
