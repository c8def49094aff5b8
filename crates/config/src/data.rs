//! The keys under `[data]` that every recipe has.

use std::path::Path;

use anyhow::Result;
use gantrain_data::{DataOptions, DataPath, Layout, MOST_BANDS};

use crate::Document;

pub fn read_path(document: &mut Document) -> Result<DataPath> {
    let text: Option<String> = document.get("data.path", None)?;
    match text.as_deref().unwrap_or_default() {
        DataPath::SYNTHETIC => Ok(DataPath::Synthetic),
        DataPath::BUILTIN => Ok(DataPath::Builtin),
        "" => Ok(DataPath::Missing),
        text => {
            let builtin = format!("\"{}\" to use the built-in images", DataPath::BUILTIN);
            document.require("data.path", !text.starts_with("builtin:"), builtin)?;
            document.resolve_path("data.path", Path::new(text)).map(DataPath::Path)
        }
    }
}

pub fn validate(options: &DataOptions, document: &Document) -> Result<()> {
    let DataOptions { range, range_a, range_b, nodata, layout, sides, preview_bands, .. } = options;
    for (key, range) in
        [("data.range", range), ("data.range_a", range_a), ("data.range_b", range_b)]
    {
        let is_sound = |[black, white]: [f64; 2]| black < white && (white - black).is_finite();
        document.require(
            key,
            range.is_none_or(is_sound),
            "the lowest value and then a higher one, such as [0, 4095]",
        )?;
    }
    document.require(
        "data.nodata",
        nodata.is_none_or(f64::is_finite),
        "a number; NaN always means no data",
    )?;
    document.require(
        "data.sides",
        sides
            .as_ref()
            .is_none_or(|[a, b]| !a.is_empty() && !b.is_empty() && !a.eq_ignore_ascii_case(b)),
        "two different names",
    )?;
    document.require(
        "data.sides",
        sides.is_none() || *layout != Some(Layout::SideBySide),
        "left out when `data.layout` is \"side_by_side\"",
    )?;
    let are_bands = |bands: &Vec<usize>| {
        matches!(bands.len(), 1 | 3) && bands.iter().all(|band| (1..=MOST_BANDS).contains(band))
    };
    document.require(
        "data.preview_bands",
        preview_bands.as_ref().is_none_or(are_bands),
        "one band or three, counted from 1, such as [4, 3, 2]",
    )
}
