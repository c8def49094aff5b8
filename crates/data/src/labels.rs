//! The labels in a `dataset.json`, as StyleGAN's `dataset_tool.py` writes it.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::files::decode_text;
use gantrain_host::size::{GIB, Size};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::folder::Folder;
use super::source::Source;

const NAME: &str = "dataset.json";
const LARGEST_FILE: u64 = GIB;
const MOST_CLASSES: u32 = 1 << 16;
/// The text, and the names in a table.
const BYTES_PER_BYTE: u64 = 6;

#[derive(Deserialize)]
struct Contents {
    #[serde(default, deserialize_with = "present")]
    labels: Option<Option<Vec<(String, Label)>>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Label {
    Class(u32),
    Other(IgnoredAny),
}

/// Tells a key that is null from one that is absent.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(value).map(Some)
}

/// Each image's class, if the folder has such a file.
pub fn read(folder: &Folder, host: &dyn HostMemory) -> Result<Option<Vec<u32>>> {
    let Some((home, len, file)) = folder.find_beside(NAME)? else { return Ok(None) };
    let path = home.join(NAME);
    let wrong = |problem: String| bad_input!("{} {problem}", path.display());
    if len > LARGEST_FILE {
        return Err(wrong(format!("is over {}; train on a part of the data", Size(LARGEST_FILE))));
    }
    host.reserve_on_host(BYTES_PER_BYTE * len)?;
    let mut bytes = Vec::with_capacity(len as usize);
    file.take(len)
        .read_to_end(&mut bytes)
        .map_err(|error| wrong(format!("cannot be read: {error}")))?;
    let text = decode_text(bytes)
        .ok_or_else(|| wrong("is not UTF-8 text; save it as UTF-8".to_owned()))?;
    let contents: Contents = serde_json::from_str(&text).map_err(|error| {
        wrong(format!(r#"cannot be read: {error}. It should be like {{"labels": [["00000/img00000000.png", 3], ...]}}"#))
    })?;
    let Some(labels) = contents.labels else { return Ok(None) };
    let labels = labels.ok_or_else(|| {
        wrong(
            "has no labels; train without them (`model.classes = 0`), or give data that has"
                .to_owned(),
        )
    })?;
    let by_name = HashMap::<_, _>::from_iter(
        labels
            .into_iter()
            .map(|(name, label)| (home.join(Path::new(&name.replace('\\', "/"))), label)),
    );
    let class = |index: usize| match by_name.get(&folder.path(index)) {
        Some(&Label::Class(class @ ..MOST_CLASSES)) => Ok(class),
        Some(_) => Err(wrong(format!(
            "gives {} a label that is no whole number from 0 to {}; number the classes",
            folder.name(index),
            MOST_CLASSES - 1
        ))),
        None => Err(wrong(format!(
            "has no label for {}; add one, or remove the image",
            folder.name(index)
        ))),
    };
    (0..folder.len()).map(class).collect::<Result<_>>().map(Some)
}
