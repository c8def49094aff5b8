//! The YAML files of LoFGAN's repository.

use anyhow::Result;
use gantrain_host::error::bad_input;

use super::KeyUse::{self, ConfigKey, Unused};
use super::yaml::Keys;
use super::{Draft, OWN_READERS};

const FIXED_GENERATOR: KeyUse = Unused("the reference's generator does not read it either");
const ANY_SHOTS: KeyUse = Unused("`gantrain sample --input` takes any number of images");
const KEY_USES: &[(&str, KeyUse)] = &[
    ("snapshot_save_iter", ConfigKey("train.checkpoint_every")),
    ("snapshot_val_iter", ConfigKey("train.sample_every")),
    ("snapshot_log_iter", ConfigKey("train.log_every")),
    ("max_iter", ConfigKey("schedule.steps")),
    ("weight_decay", ConfigKey("optimizer.weight_decay")),
    ("lr_gen", ConfigKey("optimizer.generator_rate")),
    ("lr_dis", ConfigKey("optimizer.discriminator_rate")),
    ("init", ConfigKey("model.init")),
    ("w_adv_g", ConfigKey("loss.generator_weight")),
    ("w_adv_d", ConfigKey("loss.discriminator_weight")),
    ("w_recon", ConfigKey("loss.reconstruction_weight")),
    ("w_cls", ConfigKey("loss.class_weight")),
    ("w_gp", ConfigKey("loss.penalty_weight")),
    ("model", Unused("it is the recipe")),
    ("gen.nf", FIXED_GENERATOR),
    ("gen.n_downs", FIXED_GENERATOR),
    ("gen.norm", FIXED_GENERATOR),
    ("gen.rate", ConfigKey("model.fusion_rate")),
    ("dis.nf", ConfigKey("model.discriminator_width")),
    ("dis.n_res_blks", ConfigKey("model.discriminator_blocks")),
    ("dis.num_classes", ConfigKey("model.classes")),
    ("dataset", Unused("the first `model.classes` classes train, and the rest are held out")),
    ("num_workers", OWN_READERS),
    ("batch_size", ConfigKey("train.batch_size")),
    ("n_sample_train", ConfigKey("data.shots")),
    ("n_sample_val", ANY_SHOTS),
    ("n_sample_test", ANY_SHOTS),
    ("num_generate", ConfigKey("sample.variations")),
    ("data_root", ConfigKey("data.path")),
];

pub fn import(keys: Keys) -> Result<Draft> {
    let mut draft = Draft::new("lofgan");
    draft.set("train.seed", 0, "as in the reference's train.py");
    for (key, value) in draft.with_values(KEY_USES, keys) {
        if key == "model"
            && !value.as_str().is_some_and(|model| model.eq_ignore_ascii_case("lofgan"))
        {
            return Err(bad_input!(
                "`model` is {value}, and gantrain has only LoFGAN; if the networks are the same, write `model: LoFGAN`"
            ));
        }
        if key == "dataset" && value.as_str() == Some("vggface") {
            draft.set("eval.support", 30, "as in the reference's main_metric.py");
        }
        let path =
            value.as_str().filter(|_| key == "data_root").map(|own| draft.portable_path(own));
        draft.follow(KEY_USES, &key, path.map_or(value, Into::into));
    }
    Ok(draft)
}
