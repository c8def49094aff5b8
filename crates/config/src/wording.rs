//! Words a config mistake as the rest of a sentence that starts with the key.

use std::collections::BTreeSet;

use gantrain_host::error::closest;

/// What reference implementations call our keys.
const OTHER_NAMES: &[(&str, &str)] = &[
    ("lr", "learning_rate"),
    ("eps", "epsilon"),
    ("nz", "latent_size"),
    ("nc", "channels"),
    ("num_channels", "channels"),
    ("random_seed", "seed"),
    ("minibatch", "batch_size"),
    ("image_size", "resolution"),
    ("netG", "generator"),
    ("netD", "discriminator"),
    ("n_layers_D", "discriminator_layers"),
    ("input_nc", "input_channels"),
    ("output_nc", "output_channels"),
    ("init_type", "init"),
    ("no_dropout", "dropout"),
    ("no_flip", "mirror"),
    ("serial_batches", "shuffle"),
    ("max_dataset_size", "max_images"),
    ("dataroot", "path"),
    ("data_root", "path"),
    ("lambda_L1", "l1_weight"),
    ("lambda_gp", "penalty_weight"),
    ("lambda_A", "cycle_weight_a"),
    ("lambda_B", "cycle_weight_b"),
    ("lambda_identity", "identity_share"),
    ("n_epochs", "epochs"),
    ("n_epochs_decay", "decay_epochs"),
    ("lr_policy", "policy"),
    ("max_iter", "steps"),
    ("num_classes", "classes"),
    ("cond", "classes"),
    ("batch_gpu", "memory"),
    ("w_gp", "penalty_weight"),
    ("n_sample_train", "shots"),
];

pub fn describe_unknown(key: &str, known: &BTreeSet<String>) -> String {
    let (section, leaf) = split(key);
    let leaf = OTHER_NAMES.iter().find(|(other, _)| *other == leaf).map_or(leaf, |(_, ours)| ours);
    let sections: BTreeSet<_> =
        known.iter().map(|key| split(key).0).filter(|name| !name.is_empty()).collect();
    let siblings: Vec<_> = known
        .iter()
        .map(|key| split(key))
        .filter(|key| key.0 == section)
        .map(|key| key.1)
        .collect();
    let anywhere = |leaf: &str| known.iter().find(|key| split(key).1 == leaf).cloned();
    let close_section = || {
        closest(leaf, sections.iter().copied())
            .filter(|_| section.is_empty())
            .map(|name| format!("[{name}]"))
    };
    let suggestion = anywhere(leaf)
        .or_else(close_section)
        .or_else(|| closest(leaf, siblings.iter().copied()).and_then(anywhere))
        .or_else(|| closest(leaf, known.iter().map(|key| split(key).1)).and_then(anywhere));
    match suggestion {
        Some(suggestion) => format!("is not a known key; did you mean `{suggestion}`?"),
        None if section.is_empty() => {
            format!("is not a known key; the tables are {}", Vec::from_iter(sections).join(", "))
        }
        None => format!("is not a known key; [{section}] takes {}", siblings.join(", ")),
    }
}

/// Rewords serde's error about a value.
pub fn describe_mismatch(message: &str) -> String {
    let message = message.trim_end();
    if message.starts_with("unknown variant") {
        let mut quoted = message.split('`').skip(1).step_by(2);
        let given = quoted.next().unwrap_or_default();
        let choices = quoted.collect::<Vec<_>>();
        let hint = closest(given, choices.iter().copied())
            .map(|choice| format!("; did you mean \"{choice}\"?"));
        return format!(
            "cannot be \"{given}\": the choices are {}{}",
            choices.join(", "),
            hint.unwrap_or_default()
        );
    }
    let mismatch =
        message.strip_prefix("invalid type: ").or(message.strip_prefix("invalid value: "));
    let Some((found, expected)) = mismatch.and_then(|rest| rest.rsplit_once(", expected ")) else {
        return format!("is invalid: {message}");
    };
    let expected = match expected {
        "usize" | "u64" | "u32" | "u8" => "a whole number, not negative",
        "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list in square brackets",
        "a string" | "string only" => "text in quotes",
        other => other,
    };
    format!("must be {expected}; found {found}")
}

fn split(key: &str) -> (&str, &str) {
    key.split_once('.').unwrap_or(("", key))
}
