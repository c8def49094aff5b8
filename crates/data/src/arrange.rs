//! Finds pairs, domains or classes in the data at `data.path`.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_image::decode::has_decodable_extension;

use super::archive;
use super::classes::{Classes, by_first_axis, by_label, by_subfolder, subset, with_gaps};
use super::collection::Collection;
use super::dataset::{Dataset, Group};
use super::folder::Folder;
use super::idx::{self, Idx};
use super::labels;
use super::listing::Listing;
use super::lists::{self, ListSchedule, TagLists};
use super::npy::{self, Npy};
use super::outline::Outlines;
use super::pairs::{self, Pairing, Sides, TwoSided};
use crate::{DataOptions, DataPath, Ranges};

const SYNTHETIC_IMAGES: usize = 1 << 20;
/// Small enough that schedules which count epochs stay near their real length.
const SYNTHETIC_PAIRS: usize = 1000;
const SYNTHETIC_PER_CLASS: usize = 40;

/// What a recipe's samples are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DatasetKind {
    #[doc(hidden)]
    Single,
    /// `swapped` puts B first. At most `most` items of a folder are used.
    #[doc(hidden)]
    Paired { swapped: bool, most: Option<usize> },
    #[doc(hidden)]
    Unpaired { swapped: bool, most: Option<usize> },
    /// One image with its label. The first `classes` classes train.
    #[doc(hidden)]
    Labeled { classes: usize },
    /// Episodes of `shots` images of one class. The first `training` classes train.
    #[doc(hidden)]
    Classes { training: usize, shots: usize },
    /// Each batch comes from one list.
    #[doc(hidden)]
    Lists(Vec<TagLists>),
}

impl DatasetKind {
    /// One image with its class: a subfolder, a label in `dataset.json` or an IDX file, or the first
    /// axis of an array. Only the first `classes` classes are used, and an epoch shows each of their images once.
    #[track_caller]
    pub fn labeled(classes: usize) -> Self {
        assert!(classes > 0, "`DatasetKind::labeled` needs at least one class");
        Self::Labeled { classes }
    }

    /// Two aligned images, as in pix2pix.
    pub fn paired() -> Self {
        Self::Paired { swapped: false, most: None }
    }

    /// An image of each of two domains, as in CycleGAN.
    pub fn unpaired() -> Self {
        Self::Unpaired { swapped: false, most: None }
    }
}

enum Found<'p> {
    Synthetic,
    Idx(Idx),
    Npy(Npy),
    Folder(&'p Path, &'p DataOptions),
}

impl Dataset {
    pub fn open(
        path: &DataPath,
        options: &DataOptions,
        dataset_kind: DatasetKind,
        host: &dyn HostMemory,
    ) -> Result<Self> {
        let found = find(path, options, host)?;
        let (mut pairing, mut warnings) = (None, Vec::new());
        let (training, held_out) = match dataset_kind {
            DatasetKind::Single => (subset(vec![found.single(host)?], options.subset), Vec::new()),
            DatasetKind::Paired { swapped, most } | DatasetKind::Unpaired { swapped, most } => {
                let paired = matches!(dataset_kind, DatasetKind::Paired { .. });
                let (mut training, held_out);
                (training, held_out, pairing) =
                    found.two_sided(paired, swapped, options, &mut warnings, host)?;
                training.iter_mut().for_each(|group| {
                    group.members.end =
                        group.members.start + group.members.len().min(most.unwrap_or(usize::MAX))
                });
                (training, held_out)
            }
            DatasetKind::Labeled { classes } => {
                let (training, unused) = found.classes(classes, None, host)?;
                if !unused.is_empty() {
                    warnings.push(format!("WARNING: the data has {} classes and the model {classes}, so the others are left out", classes + unused.len()));
                }
                (subset(training, options.subset), Vec::new())
            }
            DatasetKind::Classes { training, shots } => {
                found.classes(training, Some(shots), host)?
            }
            DatasetKind::Lists(ref tags) => (found.lists(tags, host)?, Vec::new()),
        };
        let sources = training.iter().flat_map(|group| group.collection.sources());
        warnings.extend(sources.take(1).flat_map(|source| source.warning()));
        let mut dataset =
            Self { held_out, pairing, warnings, ..Self::of(dataset_kind, training, options) };
        dataset.choose_ranges(host).map(|()| dataset)
    }

    fn of(dataset_kind: DatasetKind, training: Vec<Group>, options: &DataOptions) -> Self {
        Self {
            dataset_kind,
            training,
            held_out: Vec::new(),
            list_schedule: ListSchedule::default(),
            options: options.clone(),
            pairing: None,
            ranges: Ranges::default(),
            range_warnings: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Opens a folder with only the files that have an image extension, as the first release read
    /// it.
    pub fn by_extension(
        path: &DataPath,
        options: &DataOptions,
        host: &dyn HostMemory,
    ) -> Option<Self> {
        let DataPath::Path(root) = path else { return None };
        let mut listing = Listing::scan(root, true, host).ok()?;
        let mut kept = Vec::from_iter(
            (0..listing.files.len()).map(|index| has_decodable_extension(listing.relative(index))),
        )
        .into_iter();
        listing.files.retain(|_| kept.next() == Some(true));
        let training = vec![whole(Collection::Single(Arc::new(Folder::from(listing))))];
        Some(Self::of(DatasetKind::Single, training, options))
    }
}

/// What a model has to know of its data.
pub struct Overview {
    /// The first image's height and width.
    pub size: [usize; 2],
    pub channels: usize,
    pub classes: usize,
}

impl Overview {
    /// Classes are counted only if `is_labeled`.
    pub fn of(path: &Path, is_labeled: bool, host: &dyn HostMemory) -> Result<Self> {
        let (data, options) = (DataPath::Path(path.to_owned()), DataOptions::default());
        let found = find(&data, &options, host)?;
        let (source, classes) = match is_labeled {
            true => found.all_classes(true, host)?.1,
            false => (found.single(host)?.collection.sources()[0].clone(), Vec::new()),
        };
        if is_labeled && classes.is_empty() {
            return Err(bad_input!(
                "{} has no labels; give it a dataset.json, or a folder for each class",
                path.display()
            ));
        }
        let mut overview = None;
        source.look(0, host, &mut |image| {
            let channels = if image.colours > 0 { image.colours } else { image.bands };
            let size = [image.height, image.width].map(|side| side as usize);
            overview = Some(Self { size, channels, classes: classes.len() })
        })?;
        overview
            .ok_or_else(|| bad_input!("{} cannot be decoded; mend or remove it", source.name(0)))
    }
}

fn find<'p>(
    path: &'p DataPath,
    options: &'p DataOptions,
    host: &dyn HostMemory,
) -> Result<Found<'p>> {
    match path {
        DataPath::Synthetic => Ok(Found::Synthetic),
        DataPath::Builtin => Idx::built_in(host).map(Found::Idx),
        DataPath::Path(path) if path.is_dir() => match idx::find_in(path) {
            Some(file) => Idx::open(&file, host).map(Found::Idx),
            None => Ok(Found::Folder(path, options)),
        },
        // Opening a pipe would wait for its writer, and no signal ends that wait.
        DataPath::Path(path) if path.exists() && !path.is_file() => Err(bad_input!(
            "{} is a pipe or a device, and data is read many times; save it to a file first",
            path.display()
        )),
        DataPath::Path(path) if archive::is_zip(path) => Ok(Found::Folder(path, options)),
        DataPath::Path(path) if npy::is_npy(path) => {
            Npy::open(path, options.channels[0], host).map(Found::Npy)
        }
        DataPath::Path(path) if archive::is_tar(path) => Err(bad_input!(
            "{0} is a tar archive, whose files cannot be read out of order. Unpack it with `tar xf {0}` and give the folder, or pack it as a zip",
            path.display()
        )),
        DataPath::Path(path) if archive::is_other(path) => Err(bad_input!(
            "{} is an archive of a kind that is not read in place; unpack it, and give the folder",
            path.display()
        )),
        DataPath::Path(path) if path.exists() => Idx::open(path, host).map(Found::Idx),
        DataPath::Path(path) => Err(bad_input!(
            "there is no data at {}; set `data.path` or --data to an image folder, a zip, IDX or .npy file, or `synthetic`",
            path.display()
        )),
        DataPath::Missing => Err(bad_input!("`data.path` is not set")),
    }
}

impl Found<'_> {
    fn single(self, host: &dyn HostMemory) -> Result<Group> {
        Ok(whole(Collection::Single(match self {
            Self::Synthetic => return Ok(synthetic(1, 0..SYNTHETIC_IMAGES)),
            Self::Idx(idx) => Arc::new(idx),
            Self::Npy(npy) => Arc::new(npy),
            Self::Folder(root, options) => Arc::new(Folder::scan(root, options.as_released, host)?),
        })))
    }

    fn two_sided(
        self,
        paired: bool,
        swapped: bool,
        options: &DataOptions,
        warnings: &mut Vec<String>,
        host: &dyn HostMemory,
    ) -> Result<(Vec<Group>, Vec<Group>, Option<Pairing>)> {
        let groups = |sides| match sides {
            Sides::Joined(source) => vec![whole(Collection::SideBySide { source, swapped })],
            Sides::Apart(mut sides) => {
                sides.rotate_left(swapped.into());
                match paired {
                    true => vec![whole(Collection::Aligned(sides))],
                    false => sides.map(|side| whole(Collection::Single(side))).into(),
                }
            }
        };
        let training = match self {
            Self::Folder(root, _) => {
                let root = Folder::scan(root, options.as_released, host)?;
                let TwoSided { pairing, training, held_out } =
                    pairs::find(&root, paired, options, warnings, host)?;
                return Ok((groups(training), held_out.map_or(Vec::new(), groups), Some(pairing)));
            }
            Self::Synthetic if paired => vec![synthetic(2, 0..SYNTHETIC_PAIRS)],
            Self::Synthetic => [0, SYNTHETIC_PAIRS]
                .map(|start| synthetic(1, start..start + SYNTHETIC_PAIRS))
                .into(),
            Self::Npy(npy) if paired => {
                warnings.extend(pairs::check_side_by_side(&npy, 0, options, host)?);
                groups(Sides::Joined(Arc::new(npy)))
            }
            Self::Npy(npy) => return Err(pairs::no_domains(npy.path())),
            Self::Idx(idx) => {
                let photos = Arc::new(idx);
                groups(Sides::Apart([Arc::new(Outlines(photos.clone())), photos]))
            }
        };
        Ok((training, Vec::new(), None))
    }

    /// Every class, and the data's path. With `is_labeled`, the labels in a `dataset.json` count.
    fn all_classes(self, is_labeled: bool, host: &dyn HostMemory) -> Result<(PathBuf, Classes)> {
        Ok(match self {
            Self::Synthetic => unreachable!("synthetic data has as many classes as the model"),
            Self::Idx(idx) => (idx.path().to_owned(), by_label(&idx.labels()?, Arc::new(idx))),
            Self::Npy(npy) => (npy.path().to_owned(), by_first_axis(npy)?),
            Self::Folder(root, options) => {
                let folder = Folder::scan(root, options.as_released, host)?;
                let labels =
                    (is_labeled && !options.as_released).then(|| labels::read(&folder, host));
                let classes = match labels.transpose()?.flatten() {
                    Some(labels) => with_gaps(by_label(&labels, Arc::new(folder))),
                    None => by_subfolder(folder),
                };
                (root.to_owned(), classes)
            }
        })
    }

    /// Without `shots`, a sample is one labeled image, and a class may have none.
    fn classes(
        self,
        training: usize,
        shots: Option<usize>,
        host: &dyn HostMemory,
    ) -> Result<(Vec<Group>, Vec<Group>)> {
        let (is_labeled, shots) = (shots.is_none(), shots.unwrap_or(1));
        let (path, (source, mut classes)) = match self {
            Self::Synthetic => {
                let size = SYNTHETIC_PER_CLASS.max(shots);
                return Ok((
                    (0..training)
                        .map(|class| synthetic(1, class * size..(class + 1) * size))
                        .collect(),
                    Vec::new(),
                ));
            }
            found => found.all_classes(is_labeled, host)?,
        };
        let path = path.display();
        if classes.len() < training {
            return Err(bad_input!(
                "{path} has {} classes, and the model has {training}. Lower `model.classes`, or give data with a folder for each class{}",
                classes.len(),
                if is_labeled { " or more labels" } else { "" }
            ));
        }
        let mut unseen = classes.split_off(training);
        if classes.iter().all(|(_, members)| members.is_empty()) {
            return Err(bad_input!(
                "{path} has no image in its first {training} classes; raise `model.classes`"
            ));
        }
        if let Some((name, members)) = classes.iter().find(|own| own.1.len() < shots && !is_labeled)
        {
            return Err(bad_input!(
                "the class {name} in {path} has {} of the {shots} images that an episode takes. Add some, remove the class, or lower `data.shots`",
                members.len()
            ));
        }
        unseen.retain(|(_, members)| members.len() >= shots);
        let groups = |classes: Vec<_>| {
            classes
                .into_iter()
                .map(|(_, members)| Group::new(Collection::Single(source.clone()), members))
                .collect()
        };
        Ok((groups(classes), groups(unseen)))
    }

    fn lists(self, tags: &[TagLists], host: &dyn HostMemory) -> Result<Vec<Group>> {
        let names = tags.iter().flat_map(|tag| &tag.lists);
        let (path, (source, classes)) = match self {
            Self::Folder(root, _) if root.is_dir() => return lists::read_all(root, tags, host),
            Self::Synthetic => {
                return Ok((0..names.count())
                    .map(|list| synthetic(1, list * SYNTHETIC_PAIRS..(list + 1) * SYNTHETIC_PAIRS))
                    .collect());
            }
            found => found.all_classes(false, host)?,
        };
        let group = |name: &String| match classes.iter().find(|(class, _)| class == name) {
            Some((_, members)) => {
                Ok(Group::new(Collection::Single(source.clone()), members.clone()))
            }
            None => Err(bad_input!(
                "{} has no class called \"{name}\". Give an attribute's `images` the number or the folder of one, or set `data.path` to the folder of the lists",
                path.display()
            )),
        };
        names.map(group).collect()
    }
}

fn whole(collection: Collection) -> Group {
    let len = collection.sources()[0].len();
    Group::new(collection, 0..len)
}

fn synthetic(parts: usize, members: Range<usize>) -> Group {
    Group::new(Collection::Synthetic(parts), members)
}
