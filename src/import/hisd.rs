//! The YAML files of HiSD's repository.

use std::path::Path;

use anyhow::Result;
use gantrain_host::error::bad_input;
use toml_edit::{Array, ArrayOfTables, InlineTable, Table, Value};

use super::KeyUse::{self, ConfigKey};
use super::yaml::Keys;
use super::{Draft, OWN_READERS};

const KEY_USES: &[(&str, KeyUse)] = &[
    ("image_save_iter", ConfigKey("train.sample_every")),
    ("snapshot_save_iter", ConfigKey("train.checkpoint_every")),
    ("log_iter", ConfigKey("train.log_every")),
    ("total_iterations", ConfigKey("schedule.steps")),
    ("batch_size", ConfigKey("train.batch_size")),
    ("num_workers", OWN_READERS),
    ("weight_decay", ConfigKey("optimizer.weight_decay")),
    ("beta1", ConfigKey("optimizer.beta1")),
    ("beta2", ConfigKey("optimizer.beta2")),
    ("init", ConfigKey("model.init")),
    ("lr_dis", ConfigKey("optimizer.discriminator_rate")),
    ("lr_gen_mappers", ConfigKey("optimizer.mapper_rate")),
    ("lr_gen_others", ConfigKey("optimizer.generator_rate")),
    ("adv_w", ConfigKey("loss.adversarial_weight")),
    ("sty_w", ConfigKey("loss.style_weight")),
    ("rec_w", ConfigKey("loss.reconstruction_weight")),
    ("style_dim", ConfigKey("model.style_size")),
    ("noise_dim", ConfigKey("model.noise_size")),
    ("discriminators.channels", ConfigKey("model.discriminator")),
    ("extractors.channels", ConfigKey("model.extractor")),
    ("encoder.channels", ConfigKey("model.encoder")),
    ("translators.channels", ConfigKey("model.translator")),
    ("decoder.channels", ConfigKey("model.decoder")),
    ("mappers.pre_channels", ConfigKey("model.mapper_shared")),
    ("mappers.post_channels", ConfigKey("model.mapper_own")),
    ("input_dim", ConfigKey("model.channels")),
    ("new_size", ConfigKey("data.load_size")),
    ("crop_image_height", ConfigKey("data.crop_height")),
    ("crop_image_width", ConfigKey("data.crop_width")),
];
const CONDITIONS: &str = "tag_irrelevant_conditions_dim";

pub fn import(keys: Keys) -> Result<Draft> {
    let mut draft = Draft::new("hisd");
    for (key, value) in draft.with_values(KEY_USES, keys) {
        match key.as_str() {
            "tags" => import_tags(&mut draft, &value)?,
            _ => draft.follow(KEY_USES, &key, value),
        }
    }
    Ok(draft)
}

/// The folder that the lists share becomes `data.path`, so that --data can move them all.
fn import_tags(draft: &mut Draft, tags: &Value) -> Result<()> {
    let mut read = Vec::new();
    for tag in items(draft, Some(tags), "tags", &["name", CONDITIONS, "attributes"])? {
        let attributes =
            items(draft, tag.get("attributes"), "tags.attributes", &["name", "filename"])?;
        let lists = attributes.into_iter().map(|attribute| {
            Ok((text(attribute, "name")?, draft.portable_path(&text(attribute, "filename")?)))
        });
        read.push((text(tag, "name")?, tag.get(CONDITIONS), lists.collect::<Result<Vec<_>>>()?));
    }
    let files = || read.iter().flat_map(|(.., lists)| lists).map(|(_, file)| Path::new(file));
    let shared = files()
        .take(1)
        .flat_map(|first| first.ancestors().skip(1))
        .find(|folder| files().all(|file| file.starts_with(folder)))
        .unwrap_or(Path::new(""));
    draft.map(
        "data.path",
        shared.to_str().filter(|folder| !folder.is_empty()).unwrap_or("."),
        "the folder of the lists in tags",
    );

    let table = |(name, conditions, lists): &(String, Option<&Value>, Vec<(String, String)>)| {
        let attribute = |(name, file): &(String, String)| {
            let images =
                Path::new(file).strip_prefix(shared).map_or(file.into(), Path::to_string_lossy);
            Value::from(InlineTable::from_iter([("name", name.as_str()), ("images", &images)]))
                .decorated("\n    ", "")
        };
        let mut attributes = Array::new();
        lists.iter().map(attribute).for_each(|attribute| attributes.push_formatted(attribute));
        attributes.set_trailing(",\n");
        let entries = [
            Some(("name", name.into())),
            conditions.map(|count| ("conditions", count.clone())),
            Some(("attributes", attributes.into())),
        ];
        Table::from_iter(entries.into_iter().flatten())
    };
    draft.table("data")["tags"] = ArrayOfTables::from_iter(read.iter().map(table)).into();
    Ok(())
}

fn items<'v>(
    draft: &mut Draft,
    list: Option<&'v Value>,
    name: &str,
    known: &[&str],
) -> Result<Vec<&'v InlineTable>> {
    let items: Option<Vec<_>> = list
        .and_then(Value::as_array)
        .and_then(|list| list.iter().map(Value::as_inline_table).collect());
    let items = items.ok_or_else(|| {
        bad_input!("`{name}` must be a list whose items have {}", known.join(", "))
    })?;
    for (key, _) in
        items.iter().flat_map(|item| item.iter()).filter(|(key, _)| !known.contains(key))
    {
        draft.unknown(&format!("{name}.{key}"), []);
    }
    Ok(items)
}

fn text(item: &InlineTable, key: &str) -> Result<String> {
    let value =
        item.get(key).ok_or_else(|| bad_input!("an item in `tags` has no `{key}`; add it"))?;
    Ok(value.as_str().map_or_else(|| value.to_string().trim().to_owned(), str::to_owned))
}
