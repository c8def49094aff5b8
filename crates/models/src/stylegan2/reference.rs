//! The reference code's state dicts: the settings that they show, and what else they hold.

use gantrain_recipe::{Constant, Implied, StoredNumbers, StoredShapes};

use super::layers::{BLUR, MAPPING_RATE};

/// Most are attributes of a snapshot's layers.
pub fn settings_of_numbers(stored: StoredNumbers) -> Vec<Implied> {
    let clamp = stored("b4.conv1.conv_clamp").and_then(|own| own.first().copied());
    let mut implied =
        Vec::from_iter(clamp.map(|limit| Implied::certain("model.conv_clamp", limit)));
    for (network, prefix, layer) in [("G", "gen", "synthesis.b8.conv0"), ("D", "dis", "b8.conv1")] {
        let usual = [
            ("lr_multiplier", "mapping.fc0.bias_gain".to_owned(), vec![MAPPING_RATE]),
            ("activation", format!("{layer}.activation"), vec![1.0]),
            ("resample_filter", format!("{layer}.resample_filter"), filter()),
        ];
        let odd = usual.into_iter().filter(|(_, name, usual)| {
            stored(&format!("{prefix}.{name}")).is_some_and(|own| own != *usual)
        });
        implied.extend(
            odd.map(|own| Implied::certain(&format!("{network}.{}", own.0), Implied::UNKNOWN)),
        );
    }
    implied
}

fn filter() -> Vec<f64> {
    BLUR.iter().flat_map(|row| BLUR.map(|column| row * column)).collect()
}

pub fn settings_of_shapes(stored: StoredShapes) -> Vec<Implied> {
    // A shape's first two dimensions, in either network.
    let find = |name: &str| {
        stored
            .iter()
            .find(|own| own.0.ends_with(name))
            .and_then(|own| own.1.first_chunk::<2>().copied())
    };
    let width = |side: usize| {
        ["conv1.affine.weight", "conv0.weight"].iter().find_map(|name| {
            let [outputs, _] = find(&format!("b{side}.{name}"))?;
            Some(outputs)
        })
    };
    let Some((side, top)) =
        (3..16).rev().find_map(|power| Some((1usize << power, width(1 << power)?)))
    else {
        return Vec::new();
    };
    let most = width(4).or(find("b4.conv.weight").map(|own| own[0])).unwrap_or(top);
    let channels =
        find("b4.torgb.weight").map(|own| own[0]).or(find("fromrgb.weight").map(|own| own[1]));
    let classes = find("mapping.embed.weight").map_or(0, |own| own[1]);
    let mut numbers = vec![
        ("resolution", side),
        ("channel_base", side.saturating_mul(top)),
        ("channel_max", most),
        ("classes", classes),
    ];
    numbers.extend(channels.map(|channels| ("channels", channels)));

    // Both networks may have a mapping, so each is looked for beside a weight of its own.
    let beside = |sibling: &str| {
        let prefix = stored.iter().find_map(|own| own.0.strip_suffix(sibling))?;
        let layer = |index: usize| {
            stored.iter().find(|own| own.0 == format!("{prefix}mapping.fc{index}.weight"))
        };
        Some(Vec::from_iter(
            (0..=64).map_while(|index| layer(index)?.1.first_chunk::<2>().copied()),
        ))
    };
    if let Some(layers @ [[w_dim, inputs], ..]) = beside("synthesis.b4.const").as_deref() {
        let z_dim = inputs.saturating_sub(if classes > 0 { *w_dim } else { 0 });
        numbers.extend([("z_dim", z_dim), ("w_dim", *w_dim), ("mapping_layers", layers.len())]);
    }
    let of_discriminator = beside("b4.out.weight");
    numbers.extend(
        of_discriminator
            .as_ref()
            .filter(|_| classes > 0)
            .map(|own| ("discriminator_mapping_layers", own.len())),
    );
    let architecture = if find("b8.skip.weight").is_some() { "resnet" } else { "orig" };
    let numbers = numbers
        .into_iter()
        .map(|(key, value)| Implied::certain(&format!("model.{key}"), value as i64));
    numbers
        .chain(of_discriminator.map(|_| Implied::certain("model.discriminator", architecture)))
        .collect()
}

/// Each block above the discriminator's last, and each convolution but `torgb`, holds the filter.
pub fn filters(weights: &[&str]) -> Vec<Constant> {
    let layers = weights.iter().filter_map(|name| name.strip_suffix(".weight")?.rsplit_once('.'));
    let owners = layers.flat_map(|(block, layer)| {
        let is_conv = ["conv", "conv0", "conv1", "fromrgb", "skip"].contains(&layer);
        is_conv
            .then(|| format!("{block}.{layer}"))
            .into_iter()
            .chain((layer == "conv1").then(|| block.to_owned()))
    });
    let names = owners.map(|owner| format!("{owner}.resample_filter"));
    names.map(|name| Constant { name, shape: vec![BLUR.len(); 2], values: filter() }).collect()
}
