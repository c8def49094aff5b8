//! How often to retry work that ended in [`DeviceError::Unconfirmed`].
//!
//! A kernel that fails while autotune is trying it does so once for each shape, so each retry gets
//! further. One that fails every time stops the work at the same place.

use super::{Device, DeviceError};

/// How many retries may get no further before the fault is taken to be real.
const MOST_STALLS: usize = 4;

#[derive(Default)]
pub struct AutotuneRetries {
    /// The device's count of launches when the latest retry began.
    began_at: Option<u64>,
    furthest: u64,
    stalls: usize,
}

impl AutotuneRetries {
    /// Whether to retry. Call it after each try that ends in [`DeviceError::Unconfirmed`].
    pub fn allow_retry(&mut self, device: &Device) -> bool {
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
    /// Retries `work` while its failures may come from kernels that autotune is trying.
    pub fn retry_autotune<T>(
        &self,
        mut work: impl FnMut() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let is_unconfirmed = |error: &anyhow::Error| {
            matches!(error.downcast_ref(), Some(DeviceError::Unconfirmed(_)))
        };
        let mut retries = AutotuneRetries::default();
        loop {
            match work() {
                Err(error) if is_unconfirmed(&error) && retries.allow_retry(self) => self.recover(),
                result => return result,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Precision;

    /// Work of 20 launches, whose nth try fails as unconfirmed after `gets_to(n)` of them.
    fn tries_and_success(gets_to: impl Fn(usize) -> usize) -> (usize, bool) {
        let device = Device::for_tests(Precision::F32);
        let mut tries = 0;
        let result = device.retry_autotune(|| {
            tries += 1;
            (0..gets_to(tries)).try_for_each(|_| device.full([1; 4], 0.0).map(drop))?;
            if gets_to(tries) < 20 {
                Err(DeviceError::Unconfirmed(String::new()).into())
            } else {
                Ok(())
            }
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
