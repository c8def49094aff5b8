//! The options of `train.py` in pytorch-CycleGAN-and-pix2pix.

use super::KeyUse::{self, RngKey, Unused};
use super::OWN_READERS;

const DISPLAY: KeyUse = Unused("gantrain writes report.html and TensorBoard's files");
const FOLDER: KeyUse = Unused("--out names the run folder");
const RESUME: KeyUse =
    Unused("a run resumes by itself, and --weights starts a new one from a checkpoint");

pub const FATES: &[(&str, KeyUse)] = &[
    ("--dataroot", RngKey("data.path")),
    ("--direction", RngKey("data.direction")),
    ("--preprocess", RngKey("data.preprocess")),
    ("--load_size", RngKey("data.load_size")),
    ("--crop_size", RngKey("data.crop_size")),
    ("--max_dataset_size", RngKey("data.max_images")),
    ("--no_flip", RngKey("data.mirror")),
    ("--serial_batches", RngKey("data.shuffle")),
    ("--netG", RngKey("model.generator")),
    ("--netD", RngKey("model.discriminator")),
    ("--n_layers_D", RngKey("model.discriminator_layers")),
    ("--ngf", RngKey("model.ngf")),
    ("--ndf", RngKey("model.ndf")),
    ("--input_nc", RngKey("model.input_channels")),
    ("--output_nc", RngKey("model.output_channels")),
    ("--norm", RngKey("model.norm")),
    ("--no_dropout", RngKey("model.dropout")),
    ("--init_type", RngKey("model.init")),
    ("--init_gain", RngKey("model.init_gain")),
    ("--gan_mode", RngKey("loss.gan_mode")),
    ("--lambda_L1", RngKey("loss.l1_weight")),
    ("--lambda_A", RngKey("loss.cycle_weight_a")),
    ("--lambda_B", RngKey("loss.cycle_weight_b")),
    ("--lambda_identity", RngKey("loss.identity_share")),
    ("--pool_size", RngKey("loss.pool_size")),
    ("--lr", RngKey("optimizer.learning_rate")),
    ("--beta1", RngKey("optimizer.beta1")),
    ("--lr_policy", RngKey("schedule.policy")),
    ("--n_epochs", RngKey("schedule.epochs")),
    ("--n_epochs_decay", RngKey("schedule.decay_epochs")),
    ("--lr_decay_iters", RngKey("schedule.step_epochs")),
    ("--batch_size", RngKey("train.batch_size")),
    ("--print_freq", RngKey("train.log_every")),
    ("--display_freq", RngKey("train.sample_every")),
    ("--save_latest_freq", RngKey("train.checkpoint_every")),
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

/// Options that take no value. Those that map to a config key turn it off.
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

/// Options that count images, whose config keys count steps.
pub const FREQUENCIES: [&str; 3] = ["--print_freq", "--display_freq", "--save_latest_freq"];

/// Option names in releases before 2020, and their current names.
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
