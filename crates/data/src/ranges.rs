//! Chooses one range of values for the data set, or for each side of its pairs.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_image::{DecodedImage, Rendering, SampleType, Survey, ValueRange};
use serde::{Deserialize, Serialize};

use super::collection::Collection;
use super::source::Source;
use super::{BatchRequest, DataOptions, Dataset, DatasetKind};

/// A range that the config leaves out comes from this many images of each side.
const SAMPLED: usize = 32;
/// After so many 8-bit images and no others, the data is taken to be 8-bit.
const ENOUGH_BYTES: usize = 4;

/// The range of a sample's first and second part. 8-bit data has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ranges(pub [Option<ValueRange>; 2]);

/// Some images of one source, and the side that they are of.
#[derive(Clone)]
pub(super) struct View<'d> {
    pub source: &'d Arc<dyn Source>,
    pub members: Range<usize>,
    side: usize,
    /// Only the left half is of that side.
    is_halved: bool,
}

impl View<'_> {
    /// The sides that an image shows, each with its columns.
    pub fn columns(&self, image: &DecodedImage) -> Vec<(usize, Range<u32>)> {
        let half = image.width / 2;
        match self.is_halved {
            true => vec![(self.side, 0..half), (1 - self.side, half..image.width)],
            false => vec![(self.side, 0..image.width)],
        }
    }
}

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0 == [None; 2]
    }

    /// These, but with whatever the config states.
    pub fn with_stated(self, options: &DataOptions, kind: &DatasetKind) -> Self {
        Self([0, 1].map(|part| {
            let own = self.0[part];
            let Some([black, white]) = kind.stated_range(options, part) else { return own };
            let stored_as = own.map_or(SampleType::Float, |own| own.stored_as);
            let is_bytes = own.is_none() && are_plain_bytes(Some([black, white]), options);
            (!is_bytes).then_some(ValueRange { black, white, nodata: options.nodata, stored_as })
        }))
    }

    pub fn of_part(self, part: usize) -> Option<ValueRange> {
        self.0[part.min(1)]
    }
}

impl DatasetKind {
    /// Whether a part is of side A or B, if there are two.
    fn letter(&self, part: usize) -> Option<char> {
        match *self {
            Self::Paired { swapped, .. } | Self::Unpaired { swapped, .. } => {
                Some(['a', 'b'][part ^ usize::from(swapped)])
            }
            _ => None,
        }
    }

    pub(super) fn stated_range(&self, options: &DataOptions, part: usize) -> Option<[f64; 2]> {
        let own = |letter| if letter == 'a' { options.range_a } else { options.range_b };
        self.letter(part).and_then(own).or(options.range)
    }

    /// The key under `[data]` that holds a part's range.
    pub fn range_key(&self, part: usize) -> String {
        self.letter(part).map_or("range".to_owned(), |letter| format!("range_{letter}"))
    }

    pub fn sides(&self) -> usize {
        1 + usize::from(self.letter(0).is_some())
    }
}

impl Dataset {
    pub fn ranges(&self) -> Ranges {
        self.ranges
    }

    /// Takes the ranges that a run has recorded, in place of those that were chosen.
    pub fn use_ranges(&mut self, ranges: Ranges) {
        if ranges != self.ranges {
            self.range_warnings.clear();
        }
        self.ranges = ranges;
    }

    pub(super) fn rendering(&self, request: BatchRequest, part: usize) -> Rendering {
        Rendering { shape: request.shape_of(part), range: self.ranges.of_part(part) }
    }

    pub(super) fn views(&self, held_out: bool) -> Vec<View<'_>> {
        let groups = if held_out { &self.held_out } else { &self.training };
        let is_unpaired = matches!(self.dataset_kind, DatasetKind::Unpaired { .. });
        let views = groups.iter().enumerate().flat_map(|(place, group)| {
            group.collection.sources().iter().enumerate().map(move |(own, source)| {
                let (side, is_halved) = match group.collection {
                    Collection::SideBySide { swapped, .. } => (swapped.into(), true),
                    _ => (if is_unpaired { place } else { own }, false),
                };
                View { source, members: group.members.clone(), side, is_halved }
            })
        });
        views.collect()
    }

    pub(super) fn choose_ranges(&mut self, host: &dyn HostMemory) -> Result<()> {
        for side in 0..self.dataset_kind.sides() {
            let stated = self.dataset_kind.stated_range(&self.options, side);
            let is_stated = stated.is_some() || !are_plain_bytes(stated, &self.options);
            let survey = self.survey(side, is_stated, host)?;
            let [black, white] = match survey.deepest() {
                SampleType::Uint8 if are_plain_bytes(stated, &self.options) => continue,
                _ => stated.unwrap_or_else(|| survey.default_range()),
            };
            let (nodata, stored_as) = (self.options.nodata, survey.deepest());
            let range = ValueRange { black, white, nodata, stored_as };
            self.ranges.0[side] = Some(range);
            let little = self.warn_of_little(side, &survey, range);
            self.range_warnings.extend(little.or_else(|| warn_of_outlier(&survey, range)));
        }
        if self.dataset_kind.sides() == 1 {
            self.ranges.0[1] = self.ranges.0[0];
        }
        Ok(())
    }

    pub(super) fn warn_of_little(
        &self,
        side: usize,
        survey: &Survey,
        range: ValueRange,
    ) -> Option<String> {
        let [least, most] = survey.extremes.filter(|_| survey.fills_little_of(range))?;
        let [black, white] = survey.tight_range();
        Some(format!(
            "WARNING: values from {least} to {most} fill little of the range {range}, so the pictures have little contrast. To use all of it, set `data.{} = [{black}, {white}]`",
            self.dataset_kind.range_key(side)
        ))
    }

    /// Looks at a few images, evenly spread. 8-bit files are not decoded without a reason.
    fn survey(&self, side: usize, is_stated: bool, host: &dyn HostMemory) -> Result<Survey> {
        let mut views = self.views(false);
        views.retain(|view| view.is_halved || view.side == side);
        let count: usize = views.iter().map(|view| view.members.len()).sum();
        let all = views.iter().flat_map(|view| view.members.clone().map(move |own| (view, own)));
        let sample = Vec::from_iter(all.step_by(count.div_ceil(SAMPLED).max(1)));
        let (deep, shallow): (Vec<_>, Vec<_>) =
            sample.into_iter().partition(|(view, index)| view.source.may_be_deep(*index));
        let wanted = if is_stated || !deep.is_empty() { ENOUGH_BYTES } else { 0 };
        let nodata = self.options.nodata;
        let unbounded = ValueRange { nodata, ..ValueRange::BYTES };
        let mut surveys = [Survey::default(); 2];
        for (done, (view, index)) in deep.iter().chain(shallow.iter().take(wanted)).enumerate() {
            if done >= ENOUGH_BYTES && surveys[1].types.is_none() && !is_stated {
                break;
            }
            view.source.look(*index, host, &mut |image| {
                let own = view.columns(image).into_iter().filter(|(own, _)| *own == side);
                for (_, columns) in own {
                    let channels = self.options.channels[side];
                    let seen = Survey::of(image, columns, channels, Some(unbounded));
                    surveys[usize::from(image.stored_as > SampleType::Uint8)].add(seen);
                }
            })?;
        }
        Ok(Survey::of_both(surveys))
    }
}

/// Whether the config lets 8-bit data reach the network as bytes. No data is black, as 0 is.
fn are_plain_bytes(stated: Option<[f64; 2]>, options: &DataOptions) -> bool {
    stated.is_none_or(|range| range == [0.0, 255.0])
        && options.nodata.is_none_or(|value| !(1.0..=255.0).contains(&value))
}

pub(super) fn warn_of_outlier(survey: &Survey, range: ValueRange) -> Option<String> {
    let value = survey.outlier(range)?;
    Some(format!(
        "WARNING: apart from {value:?}, the values fill little of the range {range}. If that value means no data, set `data.nodata = {value:?}`"
    ))
}
