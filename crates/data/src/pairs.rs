//! Finds the two sides of pairs or domains in a folder, and which of its files are held out.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;

use super::folder::Folder;
use super::phases::{Phase, SEPARATORS, folders_of, phase_of, split_phase};
use super::source::{Selection, Source};
use super::{DataOptions, Layout, Split};

/// Names whose order is beyond doubt. With `images` and `labels`, either may be the input.
const USUAL_SIDES: [[&str; 2]; 14] = [
    ["A", "B"],
    ["X", "Y"],
    ["input", "target"],
    ["inputs", "targets"],
    ["input", "output"],
    ["input", "gt"],
    ["in", "out"],
    ["source", "target"],
    ["low", "high"],
    ["lr", "hr"],
    ["lq", "hq"],
    ["lq", "gt"],
    ["noisy", "clean"],
    ["blur", "sharp"],
];
/// How many pictures are looked at to see if they are wide enough to be pairs.
const LOOKED_AT: usize = 8;
const HOW_TO_STATE: &str = "Name the input's and the target's folder or file suffix, as in `data.sides = [\"photo\", \"map\"]`, or set `data.layout = \"side_by_side\"`";

/// How a data set tells its sides apart.
#[derive(Clone, Debug, PartialEq)]
pub enum Pairing {
    SideBySide,
    Folders([String; 2]),
    Suffixes([String; 2]),
}

pub enum Sides {
    Joined(Arc<dyn Source>),
    Apart([Arc<dyn Source>; 2]),
}

pub struct TwoSided {
    pub pairing: Pairing,
    pub training: Sides,
    pub held_out: Option<Sides>,
}

/// A side's files, each with the name that its partner shares.
type Keyed = Vec<(PathBuf, u32)>;

impl Pairing {
    /// A file's side, and its name without that or the phase.
    pub fn classify(&self, file: &Path) -> Option<(usize, PathBuf)> {
        let mut folders = Vec::from_iter(folders_of(file).map(|(_, rest)| rest));
        let mut stem = &*file.file_stem()?.to_string_lossy();
        let side = match self {
            Self::SideBySide => return None,
            Self::Folders(names) => {
                let side_of =
                    |own: &String| names.iter().position(|name| split_phase(name).1 == *own);
                let side = folders.iter().find_map(side_of)?;
                folders.retain(|own| side_of(own) != Some(side));
                side
            }
            Self::Suffixes(names) => {
                let without = |name: &String| {
                    let name = name.trim_start_matches(SEPARATORS);
                    let (start, end) =
                        stem.split_at_checked(stem.len().checked_sub(name.len())?)?;
                    start.strip_suffix(SEPARATORS).filter(|_| end.eq_ignore_ascii_case(name))
                };
                let found = (0..2).filter_map(|side| Some((without(&names[side])?, side)));
                let side;
                (stem, side) = found.min_by_key(|(start, _)| start.len())?;
                side
            }
        };
        Some((side, PathBuf::from_iter(folders).join(stem)))
    }
}

impl fmt::Display for Pairing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SideBySide => write!(f, "side by side, with A on the left"),
            Self::Folders([a, b]) => write!(f, "A in the folder `{a}`, and B in `{b}`"),
            Self::Suffixes([a, b]) => write!(f, "A with the suffix `{a}`, and B with `{b}`"),
        }
    }
}

pub fn find(
    root: &Folder,
    paired: bool,
    options: &DataOptions,
    warnings: &mut Vec<String>,
    host: &dyn HostMemory,
) -> Result<TwoSided> {
    let phases = Vec::from_iter((0..root.len()).map(|index| phase_of(root.local(index))));
    let found = find_sides(root, &phases, paired, options, warnings, host)?;
    let used = match &found.training {
        Sides::Joined(source) => source.len(),
        Sides::Apart([a, b]) => a.len() + b.len(),
    };
    let candidates = phases.iter().filter(|phase| !phase.is_held_out()).count();
    if candidates > used {
        warnings.push(format!(
            "WARNING: only {used} of the {candidates} pictures in {} that are not held out will train. The others are outside the training folder or its two sides",
            root.root().display()
        ));
    }
    Ok(found)
}

fn find_sides(
    root: &Folder,
    phases: &[Phase],
    paired: bool,
    options: &DataOptions,
    warnings: &mut Vec<String>,
    host: &dyn HostMemory,
) -> Result<TwoSided> {
    let first_of = |wanted: &[Phase]| wanted.iter().copied().find(|phase| phases.contains(phase));
    let files_in = |phase| Vec::from_iter((0..).zip(phases).filter(|own| Some(*own.1) == phase));
    let held_out: &[Phase] = match options.split {
        None => &[Phase::Validation, Phase::Test],
        Some(Split::Train) => &[],
        Some(Split::Val) => &[Phase::Validation],
        Some(Split::Test) => &[Phase::Test],
    };
    let held_out_names =
        Vec::from_iter(held_out.iter().map(|&own| if own == Phase::Test { "test" } else { "val" }));
    let [training, held_out] = [&[Phase::Train, Phase::Unnamed], held_out]
        .map(|wanted| Vec::from_iter(files_in(first_of(wanted)).into_iter().map(|own| own.0)));
    let is_stated =
        options.sides.is_some() || options.layout.is_some_and(|own| own != Layout::Folders);
    let has_phases = training.len() < root.len();
    // The usual places are whole folders, which would take these along.
    let holds_out_inside = (0..root.len()).any(|index| {
        phases[index].is_held_out()
            && folders_of(root.local(index)).any(|(phase, _)| phase == Phase::Train)
    });

    if options.as_released || !(is_stated || holds_out_inside) {
        let may_join = options.as_released && paired;
        let phases = ["train", ""].into_iter();
        for phase in phases.filter(|phase| options.as_released || !(phase.is_empty() && has_phases))
        {
            if let Some(found) = in_usual_places(root, phase, &held_out_names, paired, may_join)? {
                return Ok(found);
            }
        }
    }
    if training.is_empty() {
        return Err(bad_input!(
            "{} has only test and validation pictures; add a folder `train`, or set `data.path` to one of its folders",
            root.root().display()
        ));
    }
    if let Some(pairing) = choose_pairing(root, &training, paired, options)? {
        let apart = |files: &[u32]| {
            let sides = split(root, files, &pairing);
            let is_whole = sides.iter().all(|side| !side.is_empty());
            is_whole.then(|| select([root, root], sides, paired)).transpose()
        };
        let training = apart(&training)?.expect("the pairing was chosen for these files");
        return Ok(TwoSided { training, held_out: apart(&held_out)?, pairing });
    }
    if !paired {
        return Err(no_domains(&root.root()));
    }
    let joined = |files: Vec<u32>| -> Option<Arc<dyn Source>> {
        let first = root.local(*files.first()? as usize).iter().next()?;
        // Whole folders keep the fingerprint that they have always had.
        let whole = [Some(root.clone()), root.within(first.as_ref())];
        Some(match whole.into_iter().flatten().find(|own| own.len() == files.len()) {
            Some(folder) => Arc::new(folder),
            None => Arc::new(Selection { source: Arc::new(root.clone()), indices: files }),
        })
    };
    let twins = count_twins(root, &training);
    let training = joined(training).expect("there are training files");
    warnings.extend(check_side_by_side(&*training, twins, options, host)?);
    let held_out = joined(held_out).map(Sides::Joined);
    Ok(TwoSided { pairing: Pairing::SideBySide, training: Sides::Joined(training), held_out })
}

/// Refuses to cut pictures in half that may well be whole ones, and warns if some doubt is left.
/// `twins` is from [`count_twins`].
pub fn check_side_by_side(
    source: &dyn Source,
    twins: usize,
    options: &DataOptions,
    host: &dyn HostMemory,
) -> Result<Option<String>> {
    if options.as_released || options.layout == Some(Layout::SideBySide) {
        return Ok(None);
    }
    let mut sizes = Vec::new();
    for index in (0..source.len()).step_by(source.len().div_ceil(LOOKED_AT)) {
        source.look(index, host, &mut |image| sizes.push((index, image.width, image.height)))?;
    }
    // A name that recurs many times is more likely a frame's number in several sequences.
    let is_doubtful = |&&(_, width, height): &&(usize, u32, u32)| match twins {
        0 => width <= height,
        1 => true,
        _ => width < 2 * height,
    };
    let doubtful = Vec::from_iter(sizes.iter().filter(is_doubtful));
    if let Some((index, width, height)) =
        doubtful.first().filter(|_| 2 * doubtful.len() >= sizes.len())
    {
        return Err(bad_input!(
            "{} is {width}x{height}{}, so it is unclear whether it holds a pair side by side. {HOW_TO_STATE}",
            source.name(*index),
            if twins > 0 {
                ", and its name recurs in another folder or with another suffix"
            } else {
                ""
            }
        ));
    }
    let narrow = sizes.iter().find(|(_, width, height)| *width < 2 * height);
    Ok(narrow.map(|(index, width, height)| {
        format!(
            "WARNING: {} is {width}x{height}, which is narrow for a pair, and is cut in half. {HOW_TO_STATE}",
            source.name(*index)
        )
    }))
}

pub fn no_domains(path: &Path) -> anyhow::Error {
    bad_input!(
        "{} needs the folders trainA and trainB, one for each domain. Name others as in `data.sides = [\"horses\", \"zebras\"]`",
        path.display()
    )
}

/// The reference code's folders: `trainA`, `train_A`, `train/A` or `A/train`, and the same for B.
fn in_usual_places(
    root: &Folder,
    training: &str,
    held_out: &[&str],
    paired: bool,
    may_join: bool,
) -> Result<Option<TwoSided>> {
    let sides_of = |phase: &str, may_join: bool| -> Result<Option<Sides>> {
        let [a, b] = ["A", "B"].map(|side| {
            let (phase_first, side_first) = (Path::new(phase), Path::new(side));
            let joined = [format!("{phase}{side}"), format!("{phase}_{side}")].map(PathBuf::from);
            [joined, [phase_first.join(side), side_first.join(phase)]].concat()
        });
        let found = a.iter().zip(&b).find_map(|(a, b)| Some([root.within(a)?, root.within(b)?]));
        let Some([a, b]) = found else {
            let folder = root.within(phase.as_ref()).filter(|_| may_join);
            return Ok(folder.map(|folder| Sides::Joined(Arc::new(folder))));
        };
        if !paired {
            return Ok(Some(Sides::Apart([Arc::new(a), Arc::new(b)])));
        }
        let keyed = |side: &Folder| {
            let stem = |index| side.with_page(index, side.local(index).with_extension(""));
            Vec::from_iter((0..side.len()).map(|index| (stem(index), index as u32)))
        };
        select([&a, &b], [keyed(&a), keyed(&b)], true).map(Some)
    };
    let Some(sides) = sides_of(training, may_join)? else { return Ok(None) };
    let held_out = held_out.iter().filter(|_| !training.is_empty());
    let held_out =
        { held_out }.find_map(|phase| sides_of(phase, paired).transpose()).transpose()?;
    let pairing = match sides {
        Sides::Joined(_) => Pairing::SideBySide,
        Sides::Apart(_) => Pairing::Folders(USUAL_SIDES[0].map(str::to_owned)),
    };
    Ok(Some(TwoSided { pairing, training: sides, held_out }))
}

/// The one way of naming sides that the training files follow, if any.
fn choose_pairing(
    root: &Folder,
    training: &[u32],
    paired: bool,
    options: &DataOptions,
) -> Result<Option<Pairing>> {
    let names = match &options.sides {
        Some(names) => vec![names.clone()],
        None => USUAL_SIDES.map(|names| names.map(str::to_owned)).into(),
    };
    let ways = names.into_iter().flat_map(|names| {
        [
            (Layout::Folders, Pairing::Folders(names.clone())),
            (Layout::Suffixes, Pairing::Suffixes(names)),
        ]
    });
    let ways = ways.filter(|(layout, _)| options.layout.is_none_or(|stated| stated == *layout));
    let is_stated = options.sides.is_some();
    // Most ways are ruled out by a few files, which spares a large set the rest.
    let few =
        Vec::from_iter(training.chunks(4).step_by(training.len().div_ceil(256)).flatten().copied());
    let follows = |pairing: &Pairing| {
        let is_likely = is_stated || 4 * split(root, &few, pairing).concat().len() >= few.len();
        let [a, b] =
            if is_likely { split(root, training, pairing).map(|own| own.len()) } else { [0; 2] };
        a.min(b) > 0 && (is_stated || 2 * (a + b) >= training.len())
    };
    let mut found = Vec::from_iter(ways.map(|(_, pairing)| pairing).filter(follows));
    // Files in two folders often carry their folder's name too.
    if found.iter().any(|own| matches!(own, Pairing::Folders(_))) {
        found.retain(|own| matches!(own, Pairing::Folders(_)));
    }
    let name = root.root();
    match (&found[..], &options.sides) {
        ([first, second, ..], _) => Err(bad_input!(
            "{} can be read in two ways: {first}; or {second}. {HOW_TO_STATE}",
            name.display()
        )),
        ([], Some([a, b])) => Err(bad_input!(
            "{} has no training pictures whose folders or suffixes are `{a}` and `{b}`; correct `data.sides`",
            name.display()
        )),
        ([], None) if paired && options.layout.is_some_and(|own| own != Layout::SideBySide) => {
            Err(bad_input!("{} has no sides with usual names. {HOW_TO_STATE}", name.display()))
        }
        _ => Ok(found.pop()),
    }
}

fn split(root: &Folder, files: &[u32], pairing: &Pairing) -> [Keyed; 2] {
    let mut sides = [Vec::new(), Vec::new()];
    for &index in files {
        if let Some((side, key)) = pairing.classify(root.local(index as usize)) {
            sides[side].push((root.with_page(index as usize, key), index));
        }
    }
    sides
}

/// Makes a source of each side's files. Pairs are matched by their names.
fn select(folders: [&Folder; 2], mut sides: [Keyed; 2], paired: bool) -> Result<Sides> {
    sides.iter_mut().for_each(|side| side.sort());
    if paired && !sides[0].iter().map(|own| &own.0).eq(sides[1].iter().map(|own| &own.0)) {
        sides.iter_mut().for_each(drop_shared_suffix);
    }
    let places = 0..if paired { sides[0].len().max(sides[1].len()) } else { 0 };
    for place in places {
        let keys = sides.each_ref().map(|side| side.get(place).map(|(key, _)| key));
        if keys[0] != keys[1] {
            let lone = usize::from(keys[0].is_none() || (keys[1].is_some() && keys[1] < keys[0]));
            let partner = folders[1 - lone].path(sides[1 - lone][0].1 as usize);
            return Err(bad_input!(
                "{} has no other half of that name in {}; add it, or remove this one",
                folders[lone].name(sides[lone][place].1 as usize),
                partner.parent().unwrap_or(&partner).display()
            ));
        }
    }
    Ok(Sides::Apart([0, 1].map(|side| -> Arc<dyn Source> {
        let indices = sides[side].iter().map(|(_, index)| *index).collect();
        Arc::new(Selection { source: Arc::new(folders[side].clone()), indices })
    })))
}

/// Splits a name such as `0001_mask` before its last word.
fn split_suffix(name: &str) -> Option<(&str, &str)> {
    let is_word = |word: &str| word.starts_with(char::is_alphabetic);
    name.rsplit_once(SEPARATORS).filter(|(start, word)| !start.is_empty() && is_word(word))
}

/// Files in two folders often carry their side's name too, as in `target/0001_gt.png`.
fn drop_shared_suffix(side: &mut Keyed) {
    fn parts(key: &Path) -> Option<(&str, &str)> {
        split_suffix(key.file_name()?.to_str()?)
    }
    let suffix = parts(&side[0].0).map(|(_, suffix)| suffix);
    let shortened = side.iter().map(|(key, index)| {
        let (start, _) = parts(key).filter(|(_, own)| Some(*own) == suffix)?;
        Some((key.with_file_name(start), *index))
    });
    if let Some(shortened) = shortened.collect() {
        *side = shortened;
        side.sort();
    }
}

/// How many other files have the first one's name, in another folder or but for a suffix, as the
/// other half of a pair would.
fn count_twins(root: &Folder, files: &[u32]) -> usize {
    let name = |file: &Path| {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        split_suffix(&stem).map_or(&*stem, |(start, _)| start).to_owned()
    };
    let paths = files.iter().map(|&index| root.local(index as usize));
    let first = name(root.local(files[0] as usize));
    BTreeSet::from_iter(paths.filter(|path| name(path) == first)).len() - 1
}
