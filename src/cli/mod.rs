//! The command line and its exit codes.

mod adopt;
mod branch;
mod compare;
mod completions;
mod data;
mod doctor;
mod eval;
mod export;
mod import;
mod init;
mod model;
mod onnx;
mod plan;
mod ranks;
mod report;
mod sample;
mod setup;
mod status;
mod submit;
mod sweep;
mod terminal;
mod train;
mod verify;

use std::process::ExitCode;

use clap::error::ContextKind;
use clap::{Parser, Subcommand};
use gantrain_fit::{ending_of, explained};
use gantrain_host::error::bad_input;
use gantrain_host::{Ending, os};
use terminal::say;

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const DOES_NOT_FIT: u8 = 3;
/// `EX_TEMPFAIL`: try again later.
const STOPPED: u8 = 75;

const EXAMPLES: &str = "\
Examples:
  gantrain init quickstart               write quickstart.toml
  gantrain --auto-fit quickstart.toml    train; the same command again resumes
  gantrain --auto-fit runs/quickstart    resume a run by its folder
  gantrain --auto-fit paper.toml --data ~/celeba-hq --memory 6GiB
  gantrain --auto-fit paper.toml --ranks 4   the same experiment on four cards
  gantrain --auto-fit paper.toml --from runs/paper@40000 --out runs/slow --set KEY=VALUE
  gantrain --auto-fit paper.toml --sweep train.seed=1,2,3
  gantrain verify paper.toml --memory 6GiB
  gantrain submit paper.toml --time 24:00:00 --mem 16G --gpus 1
  gantrain import flower_lofgan.yaml     write a config from a paper's own
  gantrain sample runs/quickstart        make pictures; eval, report and export work alike

Exit codes:
  0 finished, 1 failed, 2 bad arguments, config or data, 3 does not fit,
  75 stopped by a signal with a checkpoint saved";

/// Trains GANs and diffusion models through running out of memory, without changing the experiment.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    train: train::Arguments,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented config to start from
    Init(init::Arguments),
    /// Turn a paper repository's YAML file or command line into a config
    Import(import::Arguments),
    /// Check a data set: decode every image, count sizes and formats, and draw what the model will see
    Data(data::Arguments),
    /// Compute a step under the fitted plan and a very different one, and compare the gradients
    Verify(verify::Arguments),
    /// Preflight a run: print each pass's plan, memory and time, and write a fit.toml
    Plan(plan::Arguments),
    /// Submit a run to Slurm, where it requeues and resumes until it is done
    Submit(Box<submit::Arguments>),
    /// Show the state, progress, recoveries and exactness of runs
    Status(status::Arguments),
    /// Generate images with a trained model, or translate images and video
    Sample(Box<sample::Arguments>),
    /// Measure a generator: FID, KID, FD-DINOv2, precision and recall, SWD, LPIPS, PSNR and SSIM
    Eval(Box<eval::Arguments>),
    /// Put runs side by side: the settings that differ, scores, time and memory
    Compare(compare::Arguments),
    /// Write one HTML page about a run
    Report(report::Arguments),
    /// Write a run's networks as safetensors files that PyTorch loads, or its generator as ONNX
    Export(export::Arguments),
    /// Show what this build and this machine offer, and how to mend what is missing
    Doctor(doctor::Arguments),
    /// Print a shell's completion script
    Completions(completions::Arguments),
}

fn run() -> anyhow::Result<u8> {
    let parsed =
        Cli::try_parse_from(os::arguments()).or_else(|error| match std::env::args_os().nth(1) {
            Some(first) if first == "train" => {
                Err(bad_input!("training needs no subcommand: gantrain [--auto-fit] CONFIG"))
            }
            _ if error.get(ContextKind::InvalidSubcommand).is_some() => {
                Err(bad_input!("give one config, or a subcommand first; see --help"))
            }
            _ => error.exit(),
        });
    let Cli { command, train } = parsed?;
    let done = match command {
        None => return train::run(train),
        Some(Command::Init(arguments)) => init::run(arguments),
        Some(Command::Data(arguments)) => data::run(arguments),
        Some(Command::Verify(arguments)) => verify::run(arguments),
        Some(Command::Plan(arguments)) => plan::run(arguments),
        Some(Command::Submit(arguments)) => submit::run(*arguments),
        Some(Command::Status(arguments)) => status::run(arguments),
        Some(Command::Import(arguments)) => import::run(arguments),
        Some(Command::Sample(arguments)) => return arguments.ranks.run(|| sample::run(*arguments)),
        Some(Command::Eval(arguments)) => return arguments.ranks.run(|| eval::run(*arguments)),
        Some(Command::Compare(arguments)) => compare::run(arguments),
        Some(Command::Report(arguments)) => report::run(arguments),
        Some(Command::Export(arguments)) => export::run(arguments),
        Some(Command::Doctor(arguments)) => doctor::run(arguments),
        Some(Command::Completions(arguments)) => completions::run(arguments),
    };
    done.and_then(|()| terminal::check_output()).map(|()| 0)
}

pub fn main() -> ExitCode {
    let code = os::run_main(|| exit_code(run()));
    os::declare_ending();
    code.into()
}

/// Prints the error, if there is one.
fn exit_code(result: anyhow::Result<u8>) -> u8 {
    let error = match result {
        Ok(code) => return code,
        Err(error) => error,
    };
    let code = match ending_of(&error) {
        Ending::Stopped => return STOPPED,
        Ending::DoesNotFit => DOES_NOT_FIT,
        Ending::BadInput => BAD_INPUT,
        Ending::Failed | Ending::Poisoned => FAILED,
    };
    say(&format!("error: {:#}", explained(error)));
    code
}
