//! aarch64, in emulated guests. A sample runs always, and `--include-ignored` runs the rest.

mod cases;
mod oracle;
