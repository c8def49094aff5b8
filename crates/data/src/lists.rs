//! Images by attribute: each has a list file, a folder, or a label of an IDX file.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_host::files::decode_text;
use gantrain_host::random::RngKey;
use gantrain_host::size::{GIB, KIB, Size};

use super::collection::Collection;
use super::dataset::Group;
use super::folder::Folder;
use super::listing::Listing;
use super::source::{Selection, Source};

const LARGEST_LIST: u64 = GIB;

/// Lists that exclude each other, such as the attributes of a tag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TagLists {
    /// How many numbers follow each path: the length of the condition vector.
    pub conditions: usize,
    pub lists: Vec<String>,
}

/// Which list each batch comes from, and how many batches that list gave before.
#[derive(Default)]
pub struct ListSchedule(Mutex<(u64, BTreeMap<usize, u64>)>);

impl ListSchedule {
    /// Draws a tag, and then one of its lists. The result indexes the lists of all tags.
    pub fn list_of(tags: &[TagLists], key: RngKey, turn: u64) -> usize {
        let key = key.named("list").with(turn);
        let tag = key.below(tags.len() as u64) as usize;
        tags[..tag].iter().map(|tag| tag.lists.len()).sum::<usize>()
            + key.at(0).below(tags[tag].lists.len() as u64) as usize
    }

    /// How many earlier batches came from this batch's list. The counts are cached, since counting
    /// from the start is slow late in a run.
    pub fn earlier_batches(&self, tags: &[TagLists], key: RngKey, turn: u64) -> u64 {
        let (counted, counts) =
            &mut *self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        (*counted..turn)
            .for_each(|turn| *counts.entry(Self::list_of(tags, key, turn)).or_default() += 1);
        (turn..*counted)
            .for_each(|turn| *counts.entry(Self::list_of(tags, key, turn)).or_default() -= 1);
        *counted = turn;
        counts.get(&Self::list_of(tags, key, turn)).copied().unwrap_or(0)
    }
}

/// Reads every tag's lists. They share one table of paths, so more of them cost little memory.
pub fn read_all(root: &Path, tags: &[TagLists], host: &dyn HostMemory) -> Result<Vec<Group>> {
    let mut indices = BTreeMap::<PathBuf, u32>::new();
    let mut lists = Vec::new();
    for (tag, name) in tags.iter().flat_map(|tag| tag.lists.iter().map(move |name| (tag, name))) {
        let path = root.join(name);
        let mut members = Vec::new();
        let mut conditions = Vec::new();
        let mut add = |file: PathBuf, numbers: &[f32]| {
            host.reserve_on_host(
                64 * KIB + 2 * (size_of_val(&members[..]) + size_of_val(&conditions[..])) as u64,
            )?;
            let next = indices.len() as u32;
            members.push(
                *indices
                    .entry(file.strip_prefix(root).map_or(file.clone(), Path::to_owned))
                    .or_insert(next),
            );
            conditions.extend_from_slice(numbers);
            Ok(())
        };
        if path.is_dir() {
            let folder = Folder::scan(&path, true, host)?;
            (0..folder.len())
                .try_for_each(|index| add(folder.path(index), &vec![0.0; tag.conditions]))?;
        } else {
            read_list(&path, tag.conditions, host, &mut add)?;
        }
        if members.is_empty() {
            return Err(bad_input!(
                "{} lists no images; add some, or remove its attribute",
                path.display()
            ));
        }
        lists.push((members, conditions));
    }
    let mut files = Vec::from_iter(indices);
    files.sort_by_key(|(_, index)| *index);
    let mut listing = Listing::new(root);
    files
        .into_iter()
        .try_for_each(|(file, _)| listing.push(&file, root.join(&file).metadata()?.len(), host))?;
    let source: Arc<dyn Source> = Arc::new(Folder::from(listing));
    let group = |(indices, conditions): (Vec<u32>, Vec<f32>)| Group {
        members: 0..indices.len(),
        conditions: conditions.into(),
        collection: Collection::Single(Arc::new(Selection { source: source.clone(), indices })),
    };
    Ok(lists.into_iter().map(group).collect())
}

fn read_list(
    path: &Path,
    conditions: usize,
    host: &dyn HostMemory,
    add: &mut dyn FnMut(PathBuf, &[f32]) -> Result<()>,
) -> Result<()> {
    let unreadable = |error| {
        bad_input!(
            "cannot read the list {}: {error}; check `data.path` and the attribute's `images`",
            path.display()
        )
    };
    let len = fs::metadata(path).map_err(unreadable)?.len();
    if len > LARGEST_LIST {
        return Err(bad_input!(
            "{} is over {}, so it is not a list of images",
            path.display(),
            Size(LARGEST_LIST)
        ));
    }
    host.reserve_on_host(3 * len)?;
    let text = decode_text(fs::read(path).map_err(unreadable)?)
        .ok_or_else(|| bad_input!("{} is not UTF-8 text; save it as UTF-8", path.display()))?;
    for (number, line) in (1..).zip(text.lines()) {
        let wrong = |problem: String| bad_input!("{}:{number}: {problem}", path.display());
        let Some((name, numbers)) = parse_line(line, conditions).map_err(wrong)? else { continue };
        // The reference's lists are relative to the folder above their own.
        let spellings = [name.to_owned(), name.replace('\\', "/")];
        let mut places = path.ancestors().skip(1).take(2).flat_map(|folder| {
            spellings.iter().map(|name| crate::expand_home(folder, name.as_ref()))
        });
        let found = places.find(|place| place.is_file());
        add(found.ok_or_else(|| wrong(format!("there is no image called `{name}`. Mend the line, or the tag's `conditions` ({conditions})")))?, &numbers)?;
    }
    Ok(())
}

/// Parses a path, which may have spaces, and then `conditions` numbers. A blank line or a comment
/// has neither.
pub(super) fn parse_line(
    line: &str,
    conditions: usize,
) -> Result<Option<(&str, Vec<f32>)>, String> {
    let mut rest = line.trim();
    let mut numbers = vec![0.0; conditions];
    if rest.is_empty() || rest.starts_with("# ") {
        return Ok(None);
    }
    for number in numbers.iter_mut().rev() {
        let split = rest.rsplit_once(char::is_whitespace).and_then(|(before, last)| {
            Some((before.trim_end(), last.parse().ok().filter(|number: &f32| number.is_finite())?))
        });
        (rest, *number) = split.ok_or_else(|| {
            format!(
                "the path must be followed by {conditions} numbers, as the tag's `conditions` says"
            )
        })?;
    }
    Ok(Some((
        rest.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(rest),
        numbers,
    )))
}
