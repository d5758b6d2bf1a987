//! The `memgauge` command on its own, for development. The wheel calls the library from Python.

fn main() -> std::process::ExitCode {
    memgauge_cli::main(std::env::args_os().skip(1).collect(), None).into()
}
