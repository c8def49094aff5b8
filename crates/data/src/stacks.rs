//! Lists each page of a TIFF stack as an image.

use anyhow::Result;
use gantrain_host::HostMemory;
use gantrain_host::error::bad_input;
use gantrain_image::tiff::{MOST_PAGES, Stack};

use super::listing::{Listed, Listing};

/// Opening every file of a larger set would slow its indexing. There, a sample and the files that are
/// much larger than most are opened, and the rest only if one of those is a stack.
const ALWAYS_OPENED: usize = 4096;
const SAMPLED: usize = 32;

#[derive(Clone, Copy)]
pub struct Page {
    /// Counted from 1.
    pub number: u32,
    pub offset: u64,
}

impl Listing {
    pub fn list_pages(&mut self, host: &dyn HostMemory) -> Result<()> {
        let is_tiff = |&index: &usize| {
            let extension = self.relative(index).extension().unwrap_or_default();
            ["tif", "tiff", "btf"].iter().any(|own| extension.eq_ignore_ascii_case(own))
        };
        let tiffs = Vec::from_iter((0..self.files.len()).filter(is_tiff));
        let pages_of = |index: usize| -> Result<Stack> {
            host.reserve_on_host(self.seeking_need(index))?;
            Ok(self.open_seekable(index).map_or(Stack::default(), |mut file| Stack::of(&mut *file)))
        };
        let mut has_stacks = !self.is_archive() && tiffs.len() <= ALWAYS_OPENED;
        let sample = Vec::from_iter(tiffs.iter().step_by(tiffs.len().div_ceil(SAMPLED).max(1)));
        let mut lens = Vec::from_iter(sample.iter().map(|&&index| self.files[index].len));
        lens.sort_unstable();
        let usual_len = lens.get(lens.len() / 2).copied().unwrap_or(0);
        let large = tiffs.iter().filter(|&&index| self.files[index].len / 3 > usual_len / 2);
        for &index in sample.into_iter().chain(large) {
            has_stacks = has_stacks || pages_of(index)? != Stack::default();
        }
        let (mut stacks, mut first_doubt, mut doubts) = (Vec::new(), None, 0);
        for &index in tiffs.iter().filter(|_| has_stacks) {
            let Stack { pages, doubt } = pages_of(index)?;
            doubts += usize::from(doubt.is_some());
            first_doubt = first_doubt.or(doubt.map(|doubt| (index, doubt)));
            if pages.len() > MOST_PAGES {
                return Err(bad_input!(
                    "{} has over {MOST_PAGES} pages; save it as several stacks",
                    self.root.join(self.relative(index)).display()
                ));
            }
            stacks.extend((!pages.is_empty()).then_some((index, pages)));
        }
        self.warning = first_doubt.map(|(index, doubt)| {
            let more =
                if doubts > 1 { format!(", like {} more,", doubts - 1) } else { String::new() };
            format!("WARNING: {}{more} {doubt}", self.root.join(self.relative(index)).display())
        });
        if stacks.is_empty() {
            return Ok(());
        }
        let count = self.files.len() + stacks.iter().map(|(_, pages)| pages.len()).sum::<usize>();
        host.reserve_on_host((count * size_of::<(Listed, Option<Page>)>()) as u64)?;
        let files = std::mem::replace(&mut self.files, Vec::with_capacity(count));
        self.pages.reserve(count);
        let mut stacks = stacks.into_iter().peekable();
        for (index, file) in files.into_iter().enumerate() {
            let pages = match stacks.next_if(|(own, _)| *own == index) {
                Some((_, offsets)) => Vec::from_iter(
                    (1..).zip(offsets).map(|(number, offset)| Some(Page { number, offset })),
                ),
                None => vec![None],
            };
            self.files.extend(std::iter::repeat_n(file, pages.len()));
            self.pages.extend(pages);
        }
        Ok(())
    }
}
