//! The YAML files of LoFGAN's repository.

use anyhow::Result;
use gantrain_host::error::bad_input;

use super::KeyUse::{self, RngKey, Unused};
use super::yaml::Keys;
use super::{Draft, OWN_READERS};

const FIXED_GENERATOR: KeyUse = Unused("the reference's generator does not read it either");
const ANY_SHOTS: KeyUse = Unused("`gantrain sample --input` takes any number of images");
const FATES: &[(&str, KeyUse)] = &[
    ("snapshot_save_iter", RngKey("train.checkpoint_every")),
    ("snapshot_val_iter", RngKey("train.sample_every")),
    ("snapshot_log_iter", RngKey("train.log_every")),
    ("max_iter", RngKey("schedule.steps")),
    ("weight_decay", RngKey("optimizer.weight_decay")),
    ("lr_gen", RngKey("optimizer.generator_rate")),
    ("lr_dis", RngKey("optimizer.discriminator_rate")),
    ("init", RngKey("model.init")),
    ("w_adv_g", RngKey("loss.generator_weight")),
    ("w_adv_d", RngKey("loss.discriminator_weight")),
    ("w_recon", RngKey("loss.reconstruction_weight")),
    ("w_cls", RngKey("loss.class_weight")),
    ("w_gp", RngKey("loss.penalty_weight")),
    ("model", Unused("it is the recipe")),
    ("gen.nf", FIXED_GENERATOR),
    ("gen.n_downs", FIXED_GENERATOR),
    ("gen.norm", FIXED_GENERATOR),
    ("gen.rate", RngKey("model.fusion_rate")),
    ("dis.nf", RngKey("model.discriminator_width")),
    ("dis.n_res_blks", RngKey("model.discriminator_blocks")),
    ("dis.num_classes", RngKey("model.classes")),
    ("dataset", Unused("the first `model.classes` classes train, and the rest are held out")),
    ("num_workers", OWN_READERS),
    ("batch_size", RngKey("train.batch_size")),
    ("n_sample_train", RngKey("data.shots")),
    ("n_sample_val", ANY_SHOTS),
    ("n_sample_test", ANY_SHOTS),
    ("num_generate", RngKey("sample.variations")),
    ("data_root", RngKey("data.path")),
];

pub fn import(keys: Keys) -> Result<Draft> {
    let mut draft = Draft::new("lofgan");
    draft.set("train.seed", 0, "as in the reference's train.py");
    for (key, value) in draft.with_values(FATES, keys) {
        if key == "model"
            && !value.as_str().is_some_and(|model| model.eq_ignore_ascii_case("lofgan"))
        {
            return Err(bad_input!(
                "`model` is {value}, and gantrain has only LoFGAN; if the networks are the same, write `model: LoFGAN`"
            ));
        }
        draft.follow(FATES, &key, value);
    }
    Ok(draft)
}
