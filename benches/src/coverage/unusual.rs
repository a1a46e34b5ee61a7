//! Programs of unusual make: assembly, other languages' compilers, fibers and JITs.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::inputs::files;
use crate::recording::output;

pub struct Program {
    pub name: &'static str,
    /// The Debian packages that it needs, unless another source is named.
    pub packages: &'static str,
    /// A shell command that fails if they are not installed.
    probe: &'static str,
    /// A shell command that builds the program or its input.
    build: &'static str,
    /// The words of the command, separated by spaces.
    command: &'static str,
}

const fn program(
    name: &'static str,
    packages: &'static str,
    [probe, build, command]: [&'static str; 3],
) -> Program {
    Program { name, packages, probe, build, command }
}

const MEDIA: &str = "[ -e words.txt ] || /usr/bin/python3 media.py";

/// The flags keep Chromium off the network.
const CHROMIUM: &str = "chromium --headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --user-data-dir=chromium --screenshot=page.png page.html";

#[rustfmt::skip]
pub const PROGRAMS: [Program; 25] = [
    program("x264", "x264", ["command -v x264", MEDIA,
        "x264 --quiet --preset slow -o video.264 video.y4m"]),
    program("rav1e", "rav1e", ["command -v rav1e", MEDIA,
        "rav1e -q -y -s 10 -l 6 -o video.ivf video.y4m"]),
    program("dav1d", "dav1d rav1e", ["command -v dav1d && command -v rav1e",
        "sh av1.sh", "dav1d -q -i long.ivf --muxer null"]),
    program("libjpeg-turbo", "libjpeg-turbo-progs", ["command -v tjbench", MEDIA,
        "tjbench picture.ppm 90 -benchtime 0.2 -warmup 0 -nowrite"]),
    program("zstd", "zstd", ["command -v zstd", "",
        "zstd -q -b3 -i1 data"]),
    program("openblas", "python3-numpy libopenblas0-pthread", [
        "/usr/bin/python3 -c 'import numpy' && ldconfig -p | grep libopenblas", "",
        "/usr/bin/python3 blas.py"]),
    program("gmp", "pari-gp", ["command -v gp", "",
        "gp -q -f -s 100M numbers.gp"]),
    program("ocaml", "ocaml-nox", ["command -v ocamlopt", "ocamlopt -o ocaml work.ml",
        "./ocaml"]),
    program("haskell", "shellcheck", ["command -v shellcheck", "sh script.sh",
        "shellcheck -S error long.sh"]),
    program("pascal", "fp-compiler", ["command -v fpc", "fpc -O2 -opascal work.pas",
        "./pascal"]),
    program("ada", "gnat", ["command -v gnatmake", "gnatmake -O2 tasks.adb",
        "./tasks"]),
    program("d", "ldc", ["command -v ldc2", "ldc2 -O fibers.d",
        "./fibers"]),
    program("ruby", "ruby", ["command -v ruby", "",
        "ruby fibers.rb"]),
    program("greenlet", "python3-greenlet", ["/usr/bin/python3 -c 'import greenlet'", "",
        "/usr/bin/python3 greenlets.py"]),
    program("sbcl", "sbcl", ["command -v sbcl", "",
        "sbcl --script work.lisp"]),
    program("guile", "guile-3.0", ["command -v guile", "",
        "env XDG_CACHE_HOME=guile guile work.scm"]),
    program("luajit", "luajit", ["command -v luajit", "",
        "luajit work.lua"]),
    program("pypy", "pypy3", ["command -v pypy3", "",
        "pypy3 pypy.py"]),
    program("php", "php-cli php-opcache", ["php -m | grep OPcache", "",
        "php -dopcache.enable_cli=1 -dopcache.jit=tracing -dopcache.jit_buffer_size=16M work.php"]),
    program("pcre", "grep", ["echo a | grep -P a", MEDIA,
        r"grep -cP (\w+)\s(?:\w+\s)*\1$ words.txt"]),
    program("erlang", "erlang-base", ["command -v erlc", "erlc work.erl",
        "erl -noshell -s work main"]),
    program("mono", "mono-runtime mono-mcs", ["command -v mono && command -v mcs", "mcs Work.cs",
        "mono Work.exe"]),
    program("wasmtime", "wasmtime, from PyPI", ["python3 -c 'import wasmtime'", "",
        "python3 wasm.py"]),
    program("qemu", "qemu-user", ["command -v qemu-x86_64", "",
        "qemu-x86_64 /usr/bin/xz -1 -kf data"]),
    program("chromium", "chromium", ["command -v chromium", "", CHROMIUM]),
];

pub fn write_sources(directory: &Path) -> Result<()> {
    #[rustfmt::skip]
    let sources = files!(
        "programs/unusual/";
        "media.py", "av1.sh", "blas.py", "numbers.gp", "work.ml", "script.sh", "work.pas",
        "tasks.adb", "fibers.d", "fibers.rb", "greenlets.py", "work.lisp", "work.scm", "work.lua",
        "pypy.py", "work.php", "work.erl", "Work.cs", "wasm.py", "page.html"
    );
    Ok(sources.into_iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))?)
}

impl Program {
    /// Builds what the program needs, and returns its command. Returns `None` if it is not
    /// installed.
    pub fn prepare(&self, directory: &Path) -> Result<Option<Vec<&'static str>>> {
        let shell = |script| output(Command::new("sh").args(["-c", script]).current_dir(directory));
        if shell(self.probe).is_err() {
            return Ok(None);
        }
        shell(self.build)?;
        let mut words = Vec::from_iter(self.command.split(' '));
        if self.command == CHROMIUM {
            words.push("--host-resolver-rules=MAP * ~NOTFOUND");
            // Chromium refuses to run as root with its sandbox on.
            words.extend((shell("id -u")?.trim() == "0").then_some("--no-sandbox"));
        }
        Ok(Some(words))
    }
}
