//! Earlier fakes, which a discriminator sees in place of half of the new ones.

use gantrain_device::SavedTensor;
use gantrain_engine::{ChunkedTensor, Init, POOL_PREFIX, Param, Pass};
use gantrain_host::random::RngKey;

pub struct Pool {
    pub domain: &'static str,
    pub capacity: usize,
}

impl Pool {
    /// Every slot exists from the start, so that the first step needs as much memory as any.
    pub fn params(
        &self,
        dims @ [channels, height, width]: [usize; 3],
    ) -> impl Iterator<Item = Param> {
        (0..self.capacity).map(move |slot| Param {
            shape: dims.into(),
            ..Param::new(self.name(slot), [1, channels, height, width], Init::Constant(0.0))
                .into_buffer()
        })
    }

    /// Takes the images one at a time. `seen` is how many have passed through before.
    pub fn exchange(
        &self,
        pass: &mut Pass,
        images: Vec<SavedTensor>,
        seen: u64,
        key: RngKey,
    ) -> ChunkedTensor {
        let (capacity, is_alone) = (self.capacity as u64, images.len() == 1);
        let exchange = |(image, position): (SavedTensor, u64)| {
            let key = key.with(position);
            if position < capacity {
                pass.hold_sample(self.name(position as usize), image.clone());
            } else if capacity > 0 && key.named("swaps").below(2) == 1 {
                let name = self.name(key.named("slot").below(capacity) as usize);
                let old = pass.held_sample(&name);
                pass.hold_sample(name, image.clone());
                // Images of different sizes cannot share a batch.
                if is_alone || old.dims() == image.dims() {
                    return old;
                }
            }
            image
        };
        ChunkedTensor::of(images.into_iter().zip(seen..).map(exchange))
    }

    fn name(&self, slot: usize) -> String {
        format!("{POOL_PREFIX}{}.{slot}", self.domain)
    }
}

#[test]
fn a_full_pool_swaps_half_of_the_images_whatever_the_batch_and_loses_none() {
    use gantrain_device::{Device, Precision};
    use gantrain_engine::{Adam, Attempt, Commit, ModelSpec, Plans, RunMode, State, Update};
    let (device, pool, plans) =
        (Device::for_tests(Precision::F64), Pool { domain: "A", capacity: 5 }, Plans::new());
    let run = |batch_size: usize| {
        let (mut state, mut shown) = (State::default(), Vec::new());
        let layout = ModelSpec {
            params: pool.params([1; 3]).collect(),
            updates: Vec::new(),
            optimizer_resets: 0,
        };
        state.prepare(&device, &layout, RngKey::new(0)).unwrap();
        for seen in (0..1200).step_by(batch_size) {
            let images = (seen..seen + batch_size)
                .map(|image| device.full([1; 4], image as f64).unwrap().into());
            let mut attempt = Attempt::new(
                &device,
                &state,
                &plans,
                RunMode::Training { network: "D" },
                batch_size,
            );
            let work = |pass: &mut Pass| {
                let batch = pool.exchange(pass, images.collect(), seen as u64, RngKey::new(1));
                pass.show(&batch, |image| shown.push(image as usize))
            };
            attempt.pass("D", work).unwrap();
            let update = Update::new("D", "D", Adam::like_pytorch(0.0, 0.0, 0.0));
            Commit::new(update, attempt.finish().unwrap(), &state)
                .apply(&device, &mut state)
                .unwrap();
        }
        (
            shown,
            Vec::from_iter(
                state.weights.values().map(|held| held.array.to_vec(&device)[0] as usize),
            ),
        )
    };
    let (shown, held) = run(1);
    assert_eq!(run(8), (shown.clone(), held.clone()));
    assert_eq!(shown[..5], [0, 1, 2, 3, 4]);
    let swapped = shown.iter().enumerate().filter(|(place, image)| *image < place).count();
    assert!((540..660).contains(&swapped), "{swapped}");
    let mut all = [&shown[5..], &held].concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..1200));
}
