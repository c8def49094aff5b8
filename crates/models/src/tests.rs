use gantrain_recipe::{Experiment, SchedulePoint};

use crate::registry;

#[test]
fn parameter_counts_match_the_references() {
    for (preset, changes, network, expected) in [
        ("lofgan-flowers", "", "gen.", 798_083),
        ("lofgan-flowers", "", "dis.", 38_470_230),
        ("lofgan-animal", "", "dis.", 38_505_080),
        ("lofgan-vggface", "", "dis.", 40_230_155),
        ("hisd-celebahq", "", "gen.", 48_245_891),
        ("hisd-celebahq", "", "dis.", 40_543_850),
        ("hisd-celebahq-256", "", "gen.", 19_043_939),
        ("hisd-celebahq-256", "", "dis.", 12_500_042),
        ("ddpm-128", "", "unet.", 35_711_491),
        ("stylegan2-paper256", "", "gen.", 24_767_458),
        ("stylegan2-paper256", "", "dis.", 24_001_089),
        ("stylegan2-paper256", "model.channel_base=32768", "gen.", 30_034_338),
        ("stylegan2-paper256", "model.channel_base=32768", "dis.", 28_864_129),
        ("stylegan2-ffhq1024", "", "gen.", 30_370_060),
        ("stylegan2-ffhq1024", "", "dis.", 29_012_513),
        // Less `fromrgb` and `conv0`, of 256 and 36,928.
        ("stylegan2-paper256", "optimizer.freeze_layers=2", "dis.", 23_963_905),
        ("pix2pix-facades", "", "G.", 54_413_955),
        ("pix2pix-facades", "", "D.", 2_768_705),
        ("pix2pix-facades", "model.norm=instance", "G.", 54_409_603),
        ("pix2pix-facades", "model.norm=instance", "D.", 2_767_809),
        ("pix2pix-facades", "model.generator=unet_128", "G.", 41_828_995),
        ("pix2pix-facades", "model.discriminator=pixel", "D.", 9_024),
        ("pix2pix-facades", "model.discriminator=pixel model.norm=instance", "D.", 8_897),
        ("cyclegan-horse2zebra", "", "G_A.", 11_378_179),
        ("cyclegan-horse2zebra", "", "D_B.", 2_764_737),
        ("cyclegan-horse2zebra", "", "", 28_285_832),
        ("cyclegan-horse2zebra", "model.generator=resnet_6blocks", "G_B.", 7_837_699),
        ("cyclegan-horse2zebra", "model.norm=batch", "G_B.", 11_383_427),
        ("cyclegan-horse2zebra", "model.norm=batch", "D_A.", 2_765_633),
    ] {
        let overrides =
            Vec::from_iter(changes.split_whitespace().map(|change| change.parse().unwrap()));
        let path = format!("{}/../../configs/{preset}.toml", env!("CARGO_MANIFEST_DIR"));
        let params = Experiment::open(&registry(), std::path::Path::new(&path), &overrides)
            .unwrap()
            .recipe
            .stage(SchedulePoint::START)
            .spec()
            .params;
        let own = params.iter().filter(|param| !param.is_buffer && param.name.starts_with(network));
        assert_eq!(
            own.map(|param| param.shape.iter().product::<usize>()).sum::<usize>(),
            expected,
            "{network} of {preset} {changes}"
        );
    }
}
