//! Sorts a source's images into classes, and takes subsets of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use gantrain_host::random::RngKey;

use super::collection::Collection;
use super::dataset::Group;
use super::folder::Folder;
use super::npy::Npy;
use super::source::{Selection, Source};

/// Classes by name, each a range of one source.
pub type Classes = (Arc<dyn Source>, Vec<(String, Range<usize>)>);

pub fn by_subfolder(folder: Folder) -> Classes {
    let classes = folder.subfolders();
    (Arc::new(folder), classes)
}

pub fn by_first_axis(npy: Npy) -> Result<Classes> {
    let classes = npy.classes()?;
    Ok((Arc::new(npy), classes))
}

/// Adds an empty class for each number below the largest that no image has.
pub fn with_gaps((source, found): Classes) -> Classes {
    let mut classes = Vec::new();
    for (name, members) in found {
        while classes.len().to_string() != name {
            classes.push((classes.len().to_string(), members.start..members.start));
        }
        classes.push((name, members));
    }
    (source, classes)
}

/// At most `most` random images of the groups, which share a source.
pub fn subset(mut groups: Vec<Group>, most: Option<usize>) -> Vec<Group> {
    let all =
        Vec::from_iter(most.iter().flat_map(|_| &groups).flat_map(|group| group.members.clone()));
    let Some(most) = most.filter(|&most| most < all.len()) else { return groups };
    let key = RngKey::new(0).named("subset");
    let chosen =
        (0..most as u64).map(|index| all[key.shuffle(index, all.len() as u64) as usize] as u32);
    let mut indices = Vec::from_iter(chosen);
    indices.sort_unstable();
    let place = |index: usize| indices.partition_point(|&own| (own as usize) < index);
    groups
        .iter_mut()
        .for_each(|own| own.members = place(own.members.start)..place(own.members.end));
    if let Collection::Single(source) = groups[0].collection.clone() {
        let selection = Collection::Single(Arc::new(Selection { source, indices }));
        groups.iter_mut().for_each(|group| group.collection = selection.clone());
    }
    groups
}

pub fn by_label<L: Copy + Ord + ToString>(labels: &[L], source: Arc<dyn Source>) -> Classes {
    let mut members = BTreeMap::<L, Vec<u32>>::new();
    labels
        .iter()
        .zip(0..)
        .for_each(|(&label, index)| members.entry(label).or_default().push(index));
    let class_range = |end: &mut usize, (label, members): (&L, &Vec<u32>)| {
        Some((label.to_string(), std::mem::replace(end, *end + members.len())..*end))
    };
    let classes = members.iter().scan(0, class_range).collect();
    (Arc::new(Selection { source, indices: members.into_values().flatten().collect() }), classes)
}
