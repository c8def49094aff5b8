//! Numbered items, each of one image or an aligned pair.

use std::sync::Arc;

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::pixel_value;
use gantrain_host::random::RngKey;
use gantrain_image::{Augmentation, Part, Read, Rendering};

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

    pub fn usual_need(&self, renderings: [Rendering; 2], most: u64) -> u64 {
        let needs = self
            .sources()
            .iter()
            .map(|source| source.usual_need(&self.workspace(renderings), most));
        needs.max().unwrap_or(0)
    }

    /// Fills each of `parts` as its rendering says, unless that takes more memory than `allowance`.
    pub fn read(
        &self,
        index: usize,
        renderings: [Rendering; 2],
        augmentation: Augmentation,
        allowance: u64,
        parts: &mut [Part],
    ) -> Result<Read> {
        let workspace = self.workspace(renderings);
        let whole = |source: &Arc<dyn Source>, rendering: Rendering, part: &mut Part| {
            source.read(index, &workspace, allowance, &mut |image| {
                rendering.render(&|| source.name(index), image, 0..image.width, augmentation, part)
            })
        };
        match self {
            Self::Synthetic(count) => in_turn(parts, |place, part| {
                Ok(noise(index * count + place, renderings[place], augmentation, part))
            }),
            Self::Single(source) => whole(source, renderings[0], &mut parts[0]),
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
                        half..if renderings[0].shape.follows_size() {
                            2 * half
                        } else {
                            image.width
                        },
                    ];
                    in_turn(parts, |place, part| {
                        renderings[place].render(
                            &|| source.name(index),
                            image,
                            halves[place ^ usize::from(*swapped)].clone(),
                            augmentation,
                            part,
                        )
                    })
                })
            }
            Self::Aligned(sources) => {
                match in_turn(parts, |place, part| whole(&sources[place], renderings[place], part))?
                {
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

    fn workspace(&self, renderings: [Rendering; 2]) -> impl Fn(u32, u32) -> u64 + use<> {
        let images = if let Self::SideBySide { .. } = self { 2 } else { 1 };
        let used = [renderings[0], renderings[self.parts() - 1]];
        move |width: u32, height| {
            let [first, second] =
                used.map(|own| own.workspace(width.div_ceil(images), height, images > 1));
            first.max(second)
        }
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

fn noise(index: usize, rendering: Rendering, augmentation: Augmentation, part: &mut Part) -> Read {
    if let Some(bytes) = rendering.make_room(part, rendering.shape.size) {
        return Read::Outgrows(bytes);
    }
    let key = RngKey::new(0).named("synthetic").at(index);
    let shades = (0..).map(|index| key.at(index).below(256) as u8);
    if part.is_float {
        let values = part.pixels.as_chunks_mut().0.iter_mut().zip(shades);
        values.for_each(|(value, shade)| *value = (pixel_value(shade) as f32).to_ne_bytes());
    } else {
        part.pixels.iter_mut().zip(shades).for_each(|(value, shade)| *value = shade);
    }
    part.flip_if(augmentation.flipped);
    Read::Done
}
