//! The options of `train.py` in pytorch-CycleGAN-and-pix2pix.

use anyhow::Result;
use gantrain_host::error::bad_input;

use super::KeyUse::{self, ConfigKey, Unused};
use super::OWN_READERS;

const DISPLAY: KeyUse = Unused("gantrain writes report.html and TensorBoard's files");
const FOLDER: KeyUse = Unused("--out names the run folder");
const RESUME: KeyUse =
    Unused("a run resumes by itself, and --weights starts a new one from a checkpoint");

pub const KEY_USES: &[(&str, KeyUse)] = &[
    ("--dataroot", ConfigKey("data.path")),
    ("--direction", ConfigKey("data.direction")),
    ("--preprocess", ConfigKey("data.preprocess")),
    ("--load_size", ConfigKey("data.load_size")),
    ("--crop_size", ConfigKey("data.crop_size")),
    ("--max_dataset_size", ConfigKey("data.max_images")),
    ("--no_flip", ConfigKey("data.mirror")),
    ("--serial_batches", ConfigKey("data.shuffle")),
    ("--netG", ConfigKey("model.generator")),
    ("--netD", ConfigKey("model.discriminator")),
    ("--n_layers_D", ConfigKey("model.discriminator_layers")),
    ("--ngf", ConfigKey("model.ngf")),
    ("--ndf", ConfigKey("model.ndf")),
    ("--input_nc", ConfigKey("model.input_channels")),
    ("--output_nc", ConfigKey("model.output_channels")),
    ("--norm", ConfigKey("model.norm")),
    ("--no_dropout", ConfigKey("model.dropout")),
    ("--init_type", ConfigKey("model.init")),
    ("--init_gain", ConfigKey("model.init_gain")),
    ("--gan_mode", ConfigKey("loss.gan_mode")),
    ("--no_lsgan", ConfigKey("loss.gan_mode")),
    ("--use_dropout", ConfigKey("model.dropout")),
    ("--lambda_L1", ConfigKey("loss.l1_weight")),
    ("--lambda_A", ConfigKey("loss.cycle_weight_a")),
    ("--lambda_B", ConfigKey("loss.cycle_weight_b")),
    ("--lambda_identity", ConfigKey("loss.identity_share")),
    ("--pool_size", ConfigKey("loss.pool_size")),
    ("--lr", ConfigKey("optimizer.learning_rate")),
    ("--beta1", ConfigKey("optimizer.beta1")),
    ("--lr_policy", ConfigKey("schedule.policy")),
    ("--n_epochs", ConfigKey("schedule.epochs")),
    ("--n_epochs_decay", ConfigKey("schedule.decay_epochs")),
    ("--lr_decay_iters", ConfigKey("schedule.step_epochs")),
    ("--batch_size", ConfigKey("train.batch_size")),
    ("--print_freq", ConfigKey("train.log_every")),
    ("--display_freq", ConfigKey("train.sample_every")),
    ("--save_latest_freq", ConfigKey("train.checkpoint_every")),
    ("--model", Unused("it is the recipe")),
    ("--name", Unused("it names the config, and so the run")),
    ("--dataset_mode", Unused("the recipe implies it")),
    ("--align_data", Unused("the recipe implies it")),
    ("--local_rank", Unused("the launcher sets it")),
    ("--phase", Unused("training reads the train folders")),
    ("--gpu_ids", Unused("--device chooses the card")),
    ("--num_threads", OWN_READERS),
    ("--checkpoints_dir", FOLDER),
    ("--suffix", FOLDER),
    ("--continue_train", RESUME),
    ("--epoch", RESUME),
    ("--epoch_count", RESUME),
    ("--load_iter", RESUME),
    ("--save_epoch_freq", Unused("`train.checkpoint_every` counts steps")),
    ("--save_by_iter", Unused("checkpoints are always named by step")),
    ("--verbose", DISPLAY),
    ("--no_html", DISPLAY),
    ("--update_html_freq", DISPLAY),
    ("--use_wandb", DISPLAY),
    ("--wandb_project_name", DISPLAY),
    ("--display_id", DISPLAY),
    ("--display_env", DISPLAY),
    ("--display_ncols", DISPLAY),
    ("--display_port", DISPLAY),
    ("--display_server", DISPLAY),
    ("--display_winsize", DISPLAY),
];

/// Options that take no value. Most of those that map to a config key turn it off.
pub const SWITCHES: [&str; 11] = [
    "--no_lsgan",
    "--use_dropout",
    "--align_data",
    "--no_flip",
    "--serial_batches",
    "--no_dropout",
    "--continue_train",
    "--save_by_iter",
    "--verbose",
    "--no_html",
    "--use_wandb",
];

/// Options that count images, whose config keys count steps.
pub const FREQUENCIES: [&str; 3] = ["--print_freq", "--display_freq", "--save_latest_freq"];

/// Option names in releases before 2020, and their current names.
pub const OLD_NAMES: [(&str, &str); 13] = [
    ("--identity", "--lambda_identity"),
    ("--which_epoch", "--epoch"),
    ("--display_single_pane_ncols", "--display_ncols"),
    ("--niter", "--n_epochs"),
    ("--niter_decay", "--n_epochs_decay"),
    ("--batchSize", "--batch_size"),
    ("--loadSize", "--load_size"),
    ("--fineSize", "--crop_size"),
    ("--which_model_netG", "--netG"),
    ("--which_model_netD", "--netD"),
    ("--which_direction", "--direction"),
    ("--resize_or_crop", "--preprocess"),
    ("--nThreads", "--num_threads"),
];

/// Programs whose commands look alike, each with options that give it away.
const OTHER_PROGRAMS: [(&str, &[&str]); 6] = [
    ("SPADE", &["--label_dir", "--image_dir", "--use_vae", "--contain_dontcare_label"]),
    (
        "pix2pixHD",
        &[
            "--label_nc",
            "--no_instance",
            "--instance_feat",
            "--no_ganFeat_loss",
            "--no_vgg_loss",
            "--niter_fix_global",
            "--n_local_enhancers",
        ],
    ),
    ("CUT", &["--CUT_mode", "--lambda_NCE", "--nce_idt", "--nce_layers"]),
    ("BicycleGAN", &["--nz", "--lambda_kl", "--where_add"]),
    ("the TensorFlow code of StyleGAN2", &["--num-gpus", "--total-kimg", "--mirror-augment"]),
    ("StarGAN", &["--c_dim", "--num_domains", "--selected_attrs"]),
];

/// Refuses the command of a model that gantrain does not have.
pub fn check_program(words: &[String]) -> Result<()> {
    let has = |option: &&&str| words.iter().any(|word| word.split('=').next() == Some(option));
    match OTHER_PROGRAMS.iter().find_map(|(program, own)| Some((program, own.iter().find(has)?))) {
        Some((program, option)) => Err(bad_input!(
            "{option} is an option of {program}, which gantrain does not import. `gantrain init` lists the models that it has"
        )),
        None => Ok(()),
    }
}
