use gantrain_device::{Device, Precision};
use gantrain_host::random::RngKey;
use nalgebra::DMatrix;

use super::disk_buffer::DiskBuffer;
use super::metrics::pyramid::Plane;
use super::metrics::{distances, neighbours, swd};

fn disk_buffer<T: bytemuck::Pod + nalgebra::Scalar>(set: &DMatrix<T>) -> DiskBuffer<T> {
    let mut disk_buffer = DiskBuffer::new(set.nrows(), &Device::for_tests(Precision::F32)).unwrap();
    disk_buffer.append(set.as_slice()).unwrap();
    disk_buffer
}

/// A column for each sample, with correlated features.
fn features(seed: u64, width: usize, count: usize) -> DMatrix<f32> {
    let draw = |name, columns| {
        DMatrix::from_fn(width, columns, |row, column| {
            RngKey::new(seed).named(name).at(row).at(column).normal() as f32
        })
    };
    (draw("mixing", width) * draw("samples", count)).add_scalar(seed as f32) / 4.0
}

#[test]
fn fid_equals_the_formula_with_explicit_square_roots_at_any_rank() {
    let root = |matrix: DMatrix<f64>| {
        let mut eigen = matrix.symmetric_eigen();
        eigen.eigenvalues.apply(|value| *value = value.max(0.0).sqrt());
        eigen.recompose()
    };
    for counts in [[300, 200], [5, 300], [300, 2], [7, 9]] {
        let sets = [0, 1].map(|set| features(set as u64, 24, counts[set]));
        let [(a_mean, a), (b_mean, b)] = sets.each_ref().map(|set| {
            let count = set.ncols();
            let set = set.map(f64::from);
            let centered = &set - set.column_mean() * DMatrix::from_element(1, count, 1.0);
            (set.column_mean(), &centered * centered.transpose() / (count - 1) as f64)
        });
        let half = root(a.clone());
        let expected = (a_mean - b_mean).norm_squared() + a.trace() + b.trace()
            - 2.0 * root(&half * b * &half).trace();
        let found = distances::frechet([&disk_buffer(&sets[0]), &disk_buffer(&sets[1])]).unwrap();
        assert!(
            (found - expected).abs() < 1e-6 * expected,
            "{counts:?}: {found} against {expected}"
        );
    }
}

#[test]
fn fid_of_identical_images_is_the_distance_to_the_mean_and_the_spread() {
    let same = DMatrix::from_element(2, 5, 1.0);
    let other = DMatrix::from_column_slice(2, 2, &[0.0, 1.0, 4.0, 1.0]);
    for sets in [[&same, &other], [&other, &same]] {
        assert!(
            (distances::frechet(sets.map(disk_buffer).each_ref()).unwrap() - (1.0 + 8.0)).abs()
                < 1e-9
        );
    }
}

#[test]
fn kid_equals_the_sum_over_pairs() {
    let sets = [features(0, 6, 20), features(1, 6, 31)];
    let mean = |a: usize, b: usize| {
        let pairs = (0..sets[a].ncols())
            .flat_map(|i| (0..sets[b].ncols()).map(move |j| (i, j)))
            .filter(|(i, j)| a != b || i != j);
        let values = Vec::from_iter(pairs.map(|(i, j)| {
            (f64::from(sets[a].column(i).dot(&sets[b].column(j))) / 6.0 + 1.0).powi(3)
        }));
        values.iter().sum::<f64>() / values.len() as f64
    };
    let expected = mean(0, 0) + mean(1, 1) - 2.0 * mean(0, 1);
    let found = distances::kernel(sets.each_ref().map(disk_buffer).each_ref()).unwrap();
    assert!((found - expected).abs() < 1e-5 * expected, "{found} against {expected}");
}

#[test]
fn kid_in_blocks_is_near_zero_for_one_distribution_only() {
    let all = features(0, 6, 3500);
    let first = disk_buffer(&all.columns(0, 2100).into());
    let second = all.columns(2100, 1400).into_owned();
    let [same, shifted] = [0.0, 0.5]
        .map(|shift| distances::kernel([&first, &disk_buffer(&second.add_scalar(shift))]).unwrap());
    assert!(same.abs() < 0.02 * shifted, "{same} against {shifted}");
}

#[test]
fn swd_on_a_grid_equals_swd_by_sorting_even_with_outliers() {
    let mut sets = [0, 1].map(|seed| features(seed, 49, 1500).map(|value| (100.0 * value) as i16));
    sets[1].column_mut(0).fill(i16::MAX);
    let normalised = sets.each_ref().map(|set| {
        let set = set.map(f64::from);
        set.add_scalar(-set.mean()) / set.variance().sqrt()
    });
    let mut distances = Vec::new();
    for directions in (0..4).map(|round| swd::directions(round, 49).map(f64::from)) {
        for direction in directions.column_iter() {
            let [a, b] = normalised.each_ref().map(|set| {
                let mut projections = set.tr_mul(&direction);
                projections.as_mut_slice().sort_by(f64::total_cmp);
                projections
            });
            distances.push((a - b).abs().mean());
        }
    }
    let expected = distances.iter().sum::<f64>() / distances.len() as f64;
    let found = swd::distance(sets.each_ref().map(disk_buffer).each_ref()).unwrap();
    assert!((found - expected).abs() < 1e-3 * expected, "{found} against {expected}");
}

#[test]
fn a_flat_plane_of_any_size_has_no_detail() {
    for size in [[1, 1], [2, 3], [7, 4], [32, 33]] {
        let mut plane = Plane { size, values: vec![80.0; size[0] * size[1]] };
        let coarse = plane.split();
        assert_eq!(coarse.size, size.map(|side| side.div_ceil(2)));
        assert!(
            coarse.values.iter().all(|&value| value == 80.0)
                && plane.values.iter().all(|&value| value == 0.0),
            "{size:?}"
        );
    }
}

#[test]
fn precision_and_recall_in_blocks_equal_a_search_of_every_pair() {
    let sets = [features(0, 6, 700), features(0, 6, 1300).columns(700, 600) * 1.5];
    let distance =
        |a: usize, i: usize, b: usize, j: usize| (sets[a].column(i) - sets[b].column(j)).norm();
    let radii = [0, 1].map(|set| {
        Vec::from_iter((0..sets[set].ncols()).map(|i| {
            let mut all = Vec::from_iter((0..sets[set].ncols()).map(|j| distance(set, i, set, j)));
            *all.select_nth_unstable_by(3, f32::total_cmp).1
        }))
    });
    let expected = [0, 1].map(|set| {
        let is_covered = |&i: &usize| {
            radii[1 - set]
                .iter()
                .enumerate()
                .any(|(j, &radius)| distance(set, i, 1 - set, j) <= radius)
        };
        (0..sets[set].ncols()).filter(is_covered).count() as f64 / sets[set].ncols() as f64
    });
    let device = Device::for_tests(Precision::F32);
    let found =
        neighbours::coverage(sets.each_ref().map(disk_buffer).each_ref(), 3, &device).unwrap();
    assert!(
        found == expected && found[1] < 0.9 && found[0] > 0.9,
        "{found:?} against {expected:?}"
    );
}
