//! `gantrain completions`: a script for a shell.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

const EXAMPLES: &str = "\
Examples:
  gantrain completions bash > ~/.local/share/bash-completion/completions/gantrain
  gantrain completions zsh > ~/.zfunc/_gantrain
  gantrain completions fish > ~/.config/fish/completions/gantrain.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    shell: Shell,
}

pub fn run(Arguments { shell }: Arguments) -> Result<()> {
    // The generator panics if its writer fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Cli::command(), "gantrain", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
