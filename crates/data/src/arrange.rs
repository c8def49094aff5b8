//! Finds pairs, domains or classes in the data at `data.path`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_image::decode::has_decodable_extension;

use super::archive;
use super::collection::Collection;
use super::dataset::{Dataset, Group};
use super::folder::Folder;
use super::idx::{self, Idx};
use super::listing::Listing;
use super::lists::{self, ListSchedule, TagLists};
use super::npy::{self, Npy};
use super::outline::Outlines;
use super::source::{Selection, Source};
use crate::DataPath;

const SYNTHETIC_IMAGES: usize = 1 << 20;
/// Small enough that schedules which count epochs stay near their real length.
const SYNTHETIC_PAIRS: usize = 1000;
const SYNTHETIC_PER_CLASS: usize = 40;
const HELD_OUT: [&str; 2] = ["val", "test"];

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
    /// One image with its class: a subfolder, an IDX file's label or the first axis of an array.
    /// Only the first `classes` classes are used, and an epoch shows each of their images once.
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

/// Classes by name, each a range of one source.
type Classes = (Arc<dyn Source>, Vec<(String, Range<usize>)>);

enum Found<'p> {
    Synthetic,
    Idx(Idx),
    Npy(Npy),
    Folder(&'p Path),
}

impl Dataset {
    pub fn open(path: &DataPath, dataset_kind: DatasetKind, host: &dyn HostMemory) -> Result<Self> {
        let found = find(path, host)?;
        let (training, held_out) = match dataset_kind {
            DatasetKind::Single => (vec![found.single(host)?], Vec::new()),
            DatasetKind::Paired { swapped, most } | DatasetKind::Unpaired { swapped, most } => {
                let paired = matches!(dataset_kind, DatasetKind::Paired { .. });
                let (mut training, held_out) = found.two_sided(paired, swapped, host)?;
                training.iter_mut().for_each(|group| {
                    group.members.end =
                        group.members.start + group.members.len().min(most.unwrap_or(usize::MAX))
                });
                (training, held_out)
            }
            DatasetKind::Labeled { classes } => (found.classes(classes, 1, host)?.0, Vec::new()),
            DatasetKind::Classes { training, shots } => found.classes(training, shots, host)?,
            DatasetKind::Lists(ref tags) => (found.lists(tags, host)?, Vec::new()),
        };
        Ok(Self { dataset_kind, training, held_out, list_schedule: ListSchedule::default() })
    }

    /// Opens a folder with only the files that have an image extension, as the first release read
    /// it.
    pub fn by_extension(path: &DataPath, host: &dyn HostMemory) -> Option<Self> {
        let DataPath::Path(root) = path else { return None };
        let mut listing = Listing::scan(root, host).ok()?;
        let mut kept = Vec::from_iter(
            (0..listing.files.len()).map(|index| has_decodable_extension(listing.relative(index))),
        )
        .into_iter();
        listing.files.retain(|_| kept.next() == Some(true));
        let training = vec![whole(Collection::Single(Arc::new(Folder::from(listing))))];
        Some(Self {
            dataset_kind: DatasetKind::Single,
            training,
            held_out: Vec::new(),
            list_schedule: ListSchedule::default(),
        })
    }
}

fn find<'p>(path: &'p DataPath, host: &dyn HostMemory) -> Result<Found<'p>> {
    match path {
        DataPath::Synthetic => Ok(Found::Synthetic),
        DataPath::Builtin => Idx::built_in(host).map(Found::Idx),
        DataPath::Path(path) if path.is_dir() => match idx::find_in(path) {
            Some(file) => Idx::open(&file, host).map(Found::Idx),
            None => Ok(Found::Folder(path)),
        },
        // Opening a pipe would wait for its writer, and no signal ends that wait.
        DataPath::Path(path) if path.exists() && !path.is_file() => Err(bad_input!(
            "{} is a pipe or a device, and data is read many times; save it to a file first",
            path.display()
        )),
        DataPath::Path(path) if archive::is_zip(path) => Ok(Found::Folder(path)),
        DataPath::Path(path) if npy::is_npy(path) => Npy::open(path, host).map(Found::Npy),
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
            Self::Folder(root) => Arc::new(Folder::scan(root, host)?),
        })))
    }

    fn two_sided(
        self,
        paired: bool,
        swapped: bool,
        host: &dyn HostMemory,
    ) -> Result<(Vec<Group>, Vec<Group>)> {
        let groups = |mut sides: [Arc<dyn Source>; 2]| {
            sides.rotate_left(swapped.into());
            if paired {
                vec![whole(Collection::Aligned(sides))]
            } else {
                sides.map(|side| whole(Collection::Single(side))).into()
            }
        };
        let side_by_side = |source| vec![whole(Collection::SideBySide { source, swapped })];
        let root = match self {
            Self::Folder(root) => Folder::scan(root, host)?,
            Self::Synthetic if paired => {
                return Ok((vec![synthetic(2, 0..SYNTHETIC_PAIRS)], Vec::new()));
            }
            Self::Synthetic => {
                return Ok((
                    [0, SYNTHETIC_PAIRS]
                        .map(|start| synthetic(1, start..start + SYNTHETIC_PAIRS))
                        .into(),
                    Vec::new(),
                ));
            }
            Self::Npy(npy) if paired => return Ok((side_by_side(Arc::new(npy)), Vec::new())),
            Self::Npy(npy) => return Err(no_domains(npy.path())),
            Self::Idx(idx) => {
                let photos = Arc::new(idx);
                return Ok((groups([Arc::new(Outlines(photos.clone())), photos]), Vec::new()));
            }
        };
        let phase = |phase: &str| -> Result<Option<Vec<Group>>> {
            let Some([a, b]) = two_folders(&root, phase) else {
                return Ok(root
                    .within(phase.as_ref())
                    .filter(|_| paired)
                    .map(|folder| side_by_side(Arc::new(folder))));
            };
            let a = Arc::new(a);
            let b = Arc::new(b);
            Ok(Some(groups(if paired { match_names([a, b])? } else { [a, b] })))
        };
        let Some(training) = phase("train")? else {
            return Ok((phase("")?.ok_or_else(|| no_domains(&root.root()))?, Vec::new()));
        };
        let held_out = HELD_OUT.into_iter().find_map(|name| phase(name).transpose()).transpose()?;
        Ok((training, held_out.unwrap_or_default()))
    }

    fn classes(
        self,
        training: usize,
        shots: usize,
        host: &dyn HostMemory,
    ) -> Result<(Vec<Group>, Vec<Group>)> {
        let (path, (source, mut classes)): (PathBuf, Classes) = match self {
            Self::Synthetic => {
                let size = SYNTHETIC_PER_CLASS.max(shots);
                return Ok((
                    (0..training)
                        .map(|class| synthetic(1, class * size..(class + 1) * size))
                        .collect(),
                    Vec::new(),
                ));
            }
            Self::Idx(idx) => (idx.path().to_owned(), by_label(&idx.labels()?, Arc::new(idx))),
            Self::Npy(npy) => (npy.path().to_owned(), by_first_axis(npy)?),
            Self::Folder(root) => (root.to_owned(), by_subfolder(Folder::scan(root, host)?)),
        };
        let path = path.display();
        if classes.len() < training {
            return Err(bad_input!(
                "{path} has {} classes, and the model has {training}. Lower `model.classes`, or give data with a folder for each class",
                classes.len()
            ));
        }
        let mut unseen = classes.split_off(training);
        if let Some((name, members)) = classes.iter().find(|(_, members)| members.len() < shots) {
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
        let (path, (source, classes)): (PathBuf, Classes) = match self {
            Self::Folder(root) if root.is_dir() => return lists::read_all(root, tags, host),
            Self::Folder(archive) => {
                (archive.to_owned(), by_subfolder(Folder::scan(archive, host)?))
            }
            Self::Synthetic => {
                return Ok((0..names.count())
                    .map(|list| synthetic(1, list * SYNTHETIC_PAIRS..(list + 1) * SYNTHETIC_PAIRS))
                    .collect());
            }
            Self::Idx(idx) => (idx.path().to_owned(), by_label(&idx.labels()?, Arc::new(idx))),
            Self::Npy(npy) => (npy.path().to_owned(), by_first_axis(npy)?),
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

/// Finds `trainA`, `train_A`, `train/A` or `A/train`, and the same for B.
fn two_folders(root: &Folder, phase: &str) -> Option<[Folder; 2]> {
    let namings = ["A", "B"].map(|side| {
        [
            format!("{phase}{side}").into(),
            format!("{phase}_{side}").into(),
            Path::new(phase).join(side),
            Path::new(side).join(phase),
        ]
    });
    let [a, b]: [[PathBuf; 4]; 2] = namings;
    a.iter().zip(&b).find_map(|(a, b)| Some([root.within(a)?, root.within(b)?]))
}

fn no_domains(path: &Path) -> anyhow::Error {
    bad_input!("{} needs the folders trainA and trainB, one for each domain", path.display())
}

/// Pairs files by their names without the extension.
fn match_names(sides: [Arc<Folder>; 2]) -> Result<[Arc<dyn Source>; 2]> {
    let orders = sides.each_ref().map(|side| side.ordered_by_stem());
    for place in 0..orders[0].len().max(orders[1].len()) {
        let stems = [0, 1]
            .map(|side| orders[side].get(place).map(|&index| sides[side].stem(index as usize)));
        if stems[0] != stems[1] {
            let lone =
                usize::from(stems[0].is_none() || (stems[1].is_some() && stems[1] < stems[0]));
            return Err(bad_input!(
                "{} has no other half of that name in {}; add it, or remove this one",
                sides[lone].name(orders[lone][place] as usize),
                sides[1 - lone].root().display()
            ));
        }
    }
    let [a, b] = sides;
    let [first, second] = orders;
    Ok([
        Arc::new(Selection { source: a, indices: first }),
        Arc::new(Selection { source: b, indices: second }),
    ])
}

fn by_subfolder(folder: Folder) -> Classes {
    let classes = folder.subfolders();
    (Arc::new(folder), classes)
}

fn by_first_axis(npy: Npy) -> Result<Classes> {
    let classes = npy.classes()?;
    Ok((Arc::new(npy), classes))
}

fn by_label(labels: &[u8], source: Arc<dyn Source>) -> Classes {
    let mut members = BTreeMap::<u8, Vec<u32>>::new();
    labels
        .iter()
        .zip(0..)
        .for_each(|(&label, index)| members.entry(label).or_default().push(index));
    let class_range = |end: &mut usize, (label, members): (&u8, &Vec<u32>)| {
        Some((label.to_string(), std::mem::replace(end, *end + members.len())..*end))
    };
    let classes = members.iter().scan(0, class_range).collect();
    (Arc::new(Selection { source, indices: members.into_values().flatten().collect() }), classes)
}
