//! Numbered items, each of one image or an aligned pair.

use std::sync::Arc;

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_image::{Augmentation, Part, Read};

use super::Shape;
use super::source::Source;

#[derive(Clone)]
pub enum Collection {
    /// Random pixels, in this many parts.
    Synthetic(usize),
    Single(Arc<dyn Source>),
    SideBySide {
        source: Arc<dyn Source>,
        swapped: bool,
    },
    Aligned([Arc<dyn Source>; 2]),
}

impl Collection {
    pub fn parts(&self) -> usize {
        match self {
            Self::Synthetic(parts) => *parts,
            Self::Single(_) => 1,
            Self::SideBySide { .. } | Self::Aligned(_) => 2,
        }
    }

    pub fn sources(&self) -> &[Arc<dyn Source>] {
        match self {
            Self::Synthetic(_) => &[],
            Self::Single(source) | Self::SideBySide { source, .. } => std::slice::from_ref(source),
            Self::Aligned(sources) => sources,
        }
    }

    pub fn name(&self, index: usize) -> String {
        self.sources().first().map_or_else(String::new, |source| source.name(index))
    }

    pub fn usual_need(&self, shape: Shape, most: u64) -> u64 {
        let needs =
            self.sources().iter().map(|source| source.usual_need(&self.workspace(shape), most));
        needs.max().unwrap_or(0)
    }

    /// Fills each of `parts` in its own shape, unless that takes more memory than `allowance`.
    pub fn read(
        &self,
        index: usize,
        shapes: [Shape; 2],
        augmentation: Augmentation,
        allowance: u64,
        parts: &mut [Part],
    ) -> Result<Read> {
        let workspace = self.workspace(shapes[0]);
        let whole = |source: &Arc<dyn Source>, shape: Shape, part: &mut Part| {
            source.read(index, &workspace, allowance, &mut |image| {
                shape.render(image, 0..image.width, augmentation, part)
            })
        };
        match self {
            Self::Synthetic(count) => in_turn(parts, |place, part| {
                Ok(noise(index * count + place, shapes[place], augmentation, part))
            }),
            Self::Single(source) => whole(source, shapes[0], &mut parts[0]),
            Self::SideBySide { source, swapped } => {
                source.read(index, &workspace, allowance, &mut |image| {
                    let half = image.width / 2;
                    if half == 0 {
                        return Ok(Read::Damaged(
                            source.name(index),
                            "it is too narrow to hold a pair".to_owned(),
                        ));
                    }
                    // An odd column would put the halves out of line, unless both are stretched.
                    let halves = [
                        0..half,
                        half..if shapes[0].follows_size() { 2 * half } else { image.width },
                    ];
                    in_turn(parts, |place, part| {
                        shapes[place].render(
                            image,
                            halves[place ^ usize::from(*swapped)].clone(),
                            augmentation,
                            part,
                        )
                    })
                })
            }
            Self::Aligned(sources) => {
                match in_turn(parts, |place, part| whole(&sources[place], shapes[place], part))? {
                    Read::Done if parts[0].resized_size != parts[1].resized_size => {
                        Err(bad_input!(
                            "{} and {} are a pair, but their sizes differ. Make them equal, or set `data.preprocess = \"resize_and_crop\"`",
                            sources[0].name(index),
                            sources[1].name(index)
                        ))
                    }
                    read => Ok(read),
                }
            }
        }
    }

    fn workspace(&self, shape: Shape) -> impl Fn(u32, u32) -> u64 + use<> {
        let images = if let Self::SideBySide { .. } = self { 2 } else { 1 };
        move |width: u32, height| shape.workspace(width.div_ceil(images), height)
    }
}

/// Stops at the first part whose outcome is not [`Read::Done`].
fn in_turn(
    parts: &mut [Part],
    mut read: impl FnMut(usize, &mut Part) -> Result<Read>,
) -> Result<Read> {
    let mut reads = parts.iter_mut().enumerate().map(|(place, part)| read(place, part));
    reads.find(|read| !matches!(read, Ok(Read::Done))).unwrap_or(Ok(Read::Done))
}

fn noise(index: usize, shape: Shape, augmentation: Augmentation, part: &mut Part) -> Read {
    part.size = shape.size;
    if let Some(bytes) = part.make_room(shape.channels) {
        return Read::Outgrows(bytes);
    }
    let key = RngKey::new(0).named("synthetic").at(index);
    part.pixels
        .iter_mut()
        .enumerate()
        .for_each(|(index, value)| *value = key.at(index).below(256) as u8);
    part.flip_if(augmentation.flipped);
    Read::Done
}
