//! The oracle's own programs, in `oracle/`: each odd kind of control flow, built in several ways.

use std::io;
use std::path::Path;
use std::process::Command;

use crate::machine::source;

pub struct Program {
    pub name: &'static str,
    source: &'static str,
    /// The compiler and its flags.
    build: &'static str,
}

pub const PROGRAMS: &[Program] = &[
    Program { name: "lazy-binding", source: "tour.c", build: "gcc -O2 -Wl,-z,lazy" },
    Program { name: "static-glibc", source: "tour.c", build: "gcc -O2 -static -s" },
    Program {
        name: "static-musl",
        source: "tour.c",
        build: "musl-gcc -O2 -static -s -fno-asynchronous-unwind-tables",
    },
    Program {
        name: "no-cfi-lld",
        source: "tour.c",
        build: "gcc -O2 -s -fuse-ld=lld -fno-asynchronous-unwind-tables -fstack-clash-protection",
    },
    Program {
        name: "no-cfi-unoptimized",
        source: "tour.c",
        build: "musl-gcc -O0 -static -fno-asynchronous-unwind-tables",
    },
    Program { name: "generated", source: "generated.c", build: "gcc -O2 -static" },
    Program { name: "exceptions", source: "exceptions.cc", build: "g++ -O2 -static-pie" },
    #[cfg(target_arch = "x86_64")]
    Program {
        name: "thunks",
        source: "retpolines.c",
        build: "gcc -O2 -static -fcf-protection=none -mindirect-branch=thunk -mfunction-return=thunk",
    },
    #[cfg(target_arch = "x86_64")]
    Program {
        name: "inline-thunks",
        source: "retpolines.c",
        build: "gcc -O2 -static -fcf-protection=none -mindirect-branch=thunk-inline \
            -mfunction-return=thunk-inline",
    },
    #[cfg(target_arch = "x86_64")]
    Program {
        name: "no-cfi-thunks",
        source: "retpolines.c",
        build: "gcc -O2 -static -s -fcf-protection=none -mindirect-branch=thunk \
            -mfunction-return=thunk -fno-asynchronous-unwind-tables",
    },
    #[cfg(target_arch = "x86_64")]
    Program {
        name: "no-cfi-inline-thunks",
        source: "retpolines.c",
        build: "gcc -O2 -static -s -fcf-protection=none -mindirect-branch=thunk-inline \
            -mfunction-return=thunk-inline -fno-asynchronous-unwind-tables",
    },
    #[cfg(target_arch = "x86_64")]
    Program {
        name: "clang-thunks",
        source: "retpolines.c",
        build: "clang -O2 -static -s -mretpoline",
    },
];

impl Program {
    /// Builds the program in `directory`. The error is `NotFound` if its compiler isn't installed.
    pub fn build(&self, directory: &Path) -> io::Result<Command> {
        let binary = directory.join(self.name);
        self.build_with(|compiler| Command::new(compiler), &binary)?;
        let mut command = Command::new(binary);
        // Each environment variable costs the dynamic loader thousands of steps.
        command.env_clear();
        Ok(command)
    }

    /// Builds the program with another compiler. `compiler` maps a name such as `gcc` to a command.
    pub fn build_with(
        &self,
        compiler: impl FnOnce(&str) -> Command,
        binary: &Path,
    ) -> io::Result<()> {
        let mut words = self.build.split(' ');
        let output = compiler(words.next().unwrap_or_default())
            .args(words)
            .arg(source("oracle").join(self.source))
            .args(["-pthread", "-o"])
            .arg(binary)
            .output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        Ok(())
    }
}
