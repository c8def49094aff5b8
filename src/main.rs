fn main() -> std::process::ExitCode {
    gantrain::run_cli(gantrain::Registry::builtin())
}
