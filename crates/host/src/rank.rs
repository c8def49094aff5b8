//! A process's place among those that train one run, and its share of each batch.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    /// The number of ranks, which PyTorch calls the world size.
    pub count: usize,
}

impl Rank {
    pub const ALONE: Self = Self { index: 0, count: 1 };

    /// Rank 0 writes the run's files.
    pub fn is_leader(self) -> bool {
        self.index == 0
    }

    /// This rank's part of so many items. Where they do not divide, the first ranks take one more.
    pub fn share(self, items: usize) -> Range<usize> {
        let start = |index: usize| index * (items / self.count) + index.min(items % self.count);
        start(self.index)..start(self.index + 1)
    }

    /// The samples that this rank computes. In a short batch its share may be empty. It then
    /// computes the first sample, to take part in each collective, and contributes zeros.
    pub fn computed(self, samples: usize) -> Range<usize> {
        Some(self.share(samples)).filter(|share| !share.is_empty()).unwrap_or(0..1)
    }

    /// The rank whose share has this item.
    pub fn owner(self, item: usize, items: usize) -> usize {
        let holds = |&index: &usize| Self { index, ..self }.share(items).contains(&item);
        (0..self.count).find(holds).expect("the shares cover every item")
    }
}

#[test]
fn shares_cover_the_batch_in_order_and_differ_by_at_most_one() {
    let shares = |items| Vec::from_iter((0..3).map(|index| Rank { index, count: 3 }.share(items)));
    assert_eq!(shares(8), [0..3, 3..6, 6..8]);
    assert_eq!(shares(2), [0..1, 1..2, 2..2]);
    let last = Rank { index: 2, count: 3 };
    assert_eq!((last.computed(2), last.owner(5, 8), last.owner(6, 8)), (0..1, 1, 2));
}
