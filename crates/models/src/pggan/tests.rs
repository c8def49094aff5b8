use std::path::Path;

use super::schedule::Growth;
use super::*;

fn settings(text: &str) -> Settings {
    Settings::read(&mut Document::parse(Path::new("test.toml"), text, &[]).unwrap()).unwrap()
}

fn paper() -> Settings {
    settings(include_str!("../../../../configs/pggan-celebahq.toml"))
}

fn variant() -> Settings {
    settings(include_str!("../../../../configs/pggan-lsgan-celeba.toml"))
}

#[test]
fn parameter_counts_match_the_references() {
    let counts = |settings: &Settings, resolution| {
        let params = GrowthStage::new(settings, Growth::steady(resolution)).spec().params;
        ["gen.", "dis."].map(|network| {
            let own = params.iter().filter(|param| param.name.starts_with(network));
            own.map(|param| param.shape.iter().product::<usize>()).sum::<usize>()
        })
    };
    assert_eq!(counts(&paper(), 1024), [23_071_507, 23_077_137]);
    assert_eq!(counts(&paper(), 256), [23_036_995, 23_042_625]);
    assert_eq!(counts(&variant(), 256), [23_036_995, 23_042_625]);
}

#[test]
fn the_paper_fades_both_networks_and_resets_adam_at_both_ends() {
    let paper = paper();
    for (images, name, alpha, era, batch_size) in [
        (0, "4x4", None, 0, 16),
        (800_000, "4x4", None, 0, 16),
        (1_000_000, "8x8-fade", Some(0.25), 1, 16),
        (1_600_000, "8x8", None, 2, 16),
        (9_200_000, "256x256-fade", Some(0.5), 11, 14),
        (12_600_000, "1024x1024-fade", Some(0.75), 15, 3),
        (18_999_999, "1024x1024", None, 16, 3),
    ] {
        let growth = paper.growth(images);
        let stage = paper.stage(SchedulePoint::after(images, 1));
        assert_eq!((growth.generator_fade, growth.discriminator_fade), (alpha, alpha), "{images}");
        assert_eq!(
            (stage.name().as_str(), stage.spec().optimizer_resets, stage.request().batch_size),
            (name, era, batch_size)
        );
    }
}

#[test]
fn the_variant_fades_one_network_after_the_other_and_lowers_its_rate() {
    let variant = variant();
    for (images, resolution, generator_fade, discriminator_fade) in [
        (599_999, 4, None, None),
        (650_000, 8, Some(0.25), Some(0.0)),
        (850_000, 8, None, Some(0.0)),
        (1_000_000, 8, None, Some(0.5)),
        (1_100_000, 8, None, None),
        (1_200_000, 16, Some(0.0), Some(0.0)),
        (7_000_000, 256, None, None),
    ] {
        assert_eq!(
            variant.growth(images),
            Growth { resolution, generator_fade, discriminator_fade }
        );
    }
    assert_eq!(
        variant.optimizer_resets(variant.growth(650_000)),
        variant.optimizer_resets(variant.growth(1_100_000))
    );
    assert!(
        (variant.stage(SchedulePoint::after(1_200_000, 1)).spec().updates[1].adam.rate
            - 0.001 * 0.87 * 0.87)
            .abs()
            < 1e-15
    );
}

#[test]
fn a_later_start_and_no_fade_shorten_the_schedule() {
    let settings = settings("[schedule]\nstart_resolution = 256\nsteady_kimg = 1\nfade_kimg = 0");
    let growth = [0, 999, 1000, 2000, 9000].map(|images| settings.growth(images));
    assert_eq!(growth, [256, 256, 512, 1024, 1024].map(Growth::steady));
}
