//! The options of `train.py` in pytorch-CycleGAN-and-pix2pix.

use super::Fate::{self, Key, Unused};
use super::OWN_READERS;

const DISPLAY: Fate = Unused("gantrain writes report.html and TensorBoard's files");
const FOLDER: Fate = Unused("--out names the run folder");
const RESUME: Fate =
    Unused("a run resumes by itself, and --weights starts a new one from a checkpoint");

pub const FATES: &[(&str, Fate)] = &[
    ("--dataroot", Key("data.path")),
    ("--direction", Key("data.direction")),
    ("--preprocess", Key("data.preprocess")),
    ("--load_size", Key("data.load_size")),
    ("--crop_size", Key("data.crop_size")),
    ("--max_dataset_size", Key("data.max_images")),
    ("--no_flip", Key("data.mirror")),
    ("--serial_batches", Key("data.shuffle")),
    ("--netG", Key("model.generator")),
    ("--netD", Key("model.discriminator")),
    ("--n_layers_D", Key("model.discriminator_layers")),
    ("--ngf", Key("model.ngf")),
    ("--ndf", Key("model.ndf")),
    ("--input_nc", Key("model.input_channels")),
    ("--output_nc", Key("model.output_channels")),
    ("--norm", Key("model.norm")),
    ("--no_dropout", Key("model.dropout")),
    ("--init_type", Key("model.init")),
    ("--init_gain", Key("model.init_gain")),
    ("--gan_mode", Key("loss.gan_mode")),
    ("--lambda_L1", Key("loss.l1_weight")),
    ("--lambda_A", Key("loss.cycle_weight_a")),
    ("--lambda_B", Key("loss.cycle_weight_b")),
    ("--lambda_identity", Key("loss.identity_share")),
    ("--pool_size", Key("loss.pool_size")),
    ("--lr", Key("optimizer.learning_rate")),
    ("--beta1", Key("optimizer.beta1")),
    ("--lr_policy", Key("schedule.policy")),
    ("--n_epochs", Key("schedule.epochs")),
    ("--n_epochs_decay", Key("schedule.decay_epochs")),
    ("--lr_decay_iters", Key("schedule.step_epochs")),
    ("--batch_size", Key("train.batch_size")),
    ("--print_freq", Key("train.log_every")),
    ("--display_freq", Key("train.sample_every")),
    ("--save_latest_freq", Key("train.checkpoint_every")),
    ("--model", Unused("it is the recipe")),
    ("--name", Unused("it names the config, and so the run")),
    ("--dataset_mode", Unused("the recipe implies it")),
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

/// They take no value. Those that have a key turn it off.
pub const SWITCHES: [&str; 8] = [
    "--no_flip",
    "--serial_batches",
    "--no_dropout",
    "--continue_train",
    "--save_by_iter",
    "--verbose",
    "--no_html",
    "--use_wandb",
];

/// They count images, where their keys count steps.
pub const FREQUENCIES: [&str; 3] = ["--print_freq", "--display_freq", "--save_latest_freq"];

/// As releases before 2020 spelt them.
pub const OLD_NAMES: [(&str, &str); 10] = [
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
