//! How often to repeat work that a card has cast [doubt](Halt::Doubtful) on.
//!
//! A kernel that fails while it is being tried out does so once for each shape, so each repeat gets
//! further. One that fails every time stops the work at the same place.

use super::{Device, Halt};

/// Repeats that get no further, before the fault is taken to be real.
const MOST_STALLS: usize = 4;

#[derive(Default)]
pub struct Doubts {
    /// The device's count of launches when the latest repeat began.
    began_at: Option<u64>,
    furthest: u64,
    stalls: usize,
}

impl Doubts {
    /// Call it after each doubted try.
    pub fn allow_repeat(&mut self, device: &Device) -> bool {
        let now = device.launches.get();
        let reached = self.began_at.replace(now).map_or(0, |began_at| now - began_at);
        if reached > self.furthest {
            (self.furthest, self.stalls) = (reached, 0);
        }
        self.stalls += 1;
        self.stalls <= MOST_STALLS
    }
}

impl Device {
    /// Repeats `work` while a card is trying out kernels.
    pub fn despite_doubts<T>(
        &self,
        mut work: impl FnMut() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let is_doubt =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Halt::Doubtful(_)));
        let mut doubts = Doubts::default();
        loop {
            match work() {
                Err(error) if is_doubt(&error) && doubts.allow_repeat(self) => self.recover(),
                result => return result,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Precision;

    /// Work of 20 launches, whose nth try is doubted after `gets_to(n)` of them.
    fn tries_and_success(gets_to: impl Fn(usize) -> usize) -> (usize, bool) {
        let (device, mut tries) = (Device::for_tests(Precision::F32), 0);
        let result = device.despite_doubts(|| {
            tries += 1;
            (0..gets_to(tries)).try_for_each(|_| device.full([1; 4], 0.0).map(drop))?;
            if gets_to(tries) < 20 { Err(Halt::Doubtful(String::new()).into()) } else { Ok(()) }
        });
        (tries, result.is_ok())
    }

    #[test]
    fn work_is_repeated_for_as_long_as_it_gets_further() {
        assert_eq!(tries_and_success(|tries| tries), (20, true));
    }

    #[test]
    fn work_that_stops_getting_further_fails() {
        assert_eq!(tries_and_success(|tries| tries.min(7)), (7 + MOST_STALLS, false));
    }
}
