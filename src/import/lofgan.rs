//! The YAML files of LoFGAN's repository.

use anyhow::Result;

use super::Fate::{self, Key, Unused};
use super::yaml::Keys;
use super::{Draft, OWN_READERS};
use crate::error::bad_input;

const FIXED_GENERATOR: Fate = Unused("the reference's generator does not read it either");
const ANY_SHOTS: Fate = Unused("`gantrain sample --input` takes any number of images");
const FATES: &[(&str, Fate)] = &[
    ("snapshot_save_iter", Key("train.checkpoint_every")),
    ("snapshot_val_iter", Key("train.sample_every")),
    ("snapshot_log_iter", Key("train.log_every")),
    ("max_iter", Key("schedule.steps")),
    ("weight_decay", Key("optimizer.weight_decay")),
    ("lr_gen", Key("optimizer.generator_rate")),
    ("lr_dis", Key("optimizer.discriminator_rate")),
    ("init", Key("model.init")),
    ("w_adv_g", Key("loss.generator_weight")),
    ("w_adv_d", Key("loss.discriminator_weight")),
    ("w_recon", Key("loss.reconstruction_weight")),
    ("w_cls", Key("loss.class_weight")),
    ("w_gp", Key("loss.penalty_weight")),
    ("model", Unused("it is the recipe")),
    ("gen.nf", FIXED_GENERATOR),
    ("gen.n_downs", FIXED_GENERATOR),
    ("gen.norm", FIXED_GENERATOR),
    ("gen.rate", Key("model.fusion_rate")),
    ("dis.nf", Key("model.discriminator_width")),
    ("dis.n_res_blks", Key("model.discriminator_blocks")),
    ("dis.num_classes", Key("model.classes")),
    ("dataset", Unused("the first `model.classes` classes train, and the rest are held out")),
    ("num_workers", OWN_READERS),
    ("batch_size", Key("train.batch_size")),
    ("n_sample_train", Key("data.shots")),
    ("n_sample_val", ANY_SHOTS),
    ("n_sample_test", ANY_SHOTS),
    ("num_generate", Key("sample.variations")),
    ("data_root", Key("data.path")),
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
