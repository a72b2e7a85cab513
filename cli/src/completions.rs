//! `cuflow completions`.

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

use crate::terminal;

/// Print a script that makes a shell complete cuflow's commands and options
#[derive(clap::Args)]
#[command(after_help = "Examples:
  cuflow completions bash > ~/.local/share/bash-completion/completions/cuflow
  cuflow completions zsh > ~/.zfunc/_cuflow
  cuflow completions fish > ~/.config/fish/completions/cuflow.fish")]
pub struct Args {
    shell: Shell,
}

/// clap's script offers options wherever an input is due. Offering nothing there makes bash list files.
const BASH_INPUTS: &str = r#"
_cuflow_or_files() {
    _cuflow "$@"
    [[ $2 == -* ]] && return
    local word words=("${COMPREPLY[@]}")
    COMPREPLY=()
    for word in "${words[@]}"; do
        [[ $word == -* || $3 == ctl ]] || COMPREPLY+=("$word")
    done
}
complete -F _cuflow_or_files -o bashdefault -o default cuflow
"#;

pub fn run(args: &Args, all: &clap::Command) -> Result<ExitCode> {
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("cuflow").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "cuflow", &mut script);
    if args.shell == Shell::Bash {
        script.extend(BASH_INPUTS.as_bytes());
    }
    terminal::print(String::from_utf8_lossy(&script).trim_end())?;
    Ok(ExitCode::SUCCESS)
}
