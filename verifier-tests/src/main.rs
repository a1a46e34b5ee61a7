//! A copy of the `ehbpf` command, since cargo builds only a package's own binaries for its tests.

fn main() -> std::process::ExitCode {
    ehbpf::cli::main()
}
