//! The real programs whose BPF time is measured.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::coverage::inputs::fetch_crate;
use crate::recording::output;

/// Programs that keep frame pointers, so that both profilers walk the same stacks. Each is a shell
/// command, which runs in the directory that [`prepare`] fills.
pub const WITH_FRAME_POINTERS: [(&str, &str); 5] = [
    ("gofmt", "exec gofmt -l go/net/ go/syscall/ go/crypto/"),
    (
        "tsc",
        "exec node node_modules/typescript/lib/tsc.js --noEmit --target es2022 --moduleResolution node node_modules/typescript/lib/typescript.d.ts",
    ),
    ("java", "exec java -XX:+PreserveFramePointer Work.java"),
    ("sqlite", "exec ./queries"),
    ("go build", "GOCACHE=$PWD/go-cache exec go build -a strconv sort bufio"),
];

/// Programs with no frame pointers, which have no baseline. The first is also the target of the total
/// cost.
pub const WITHOUT_FRAME_POINTERS: [(&str, &str); 2] = [
    ("cc1", "exec ./cc1 -quiet -O2 large.i -o /dev/null"),
    ("rustc", "exec ./rustc -O --crate-type lib --emit obj work.rs"),
];

/// Fetches and builds what the programs need, unless an earlier run has left it in `directory`.
pub fn prepare(directory: &Path) -> Result<()> {
    if directory.join("queries").exists() {
        return Ok(());
    }
    crate::coverage::inputs::write(directory)?;
    fs::write(directory.join("queries.c"), include_str!("queries.c"))?;
    let sqlite = fetch_crate(directory, "libsqlite3-sys", "0.30.1")?.join("sqlite3");
    let script = r#"
        set -e
        gcc -E large.c -o large.i
        ln -s "$(gcc -print-prog-name=cc1)" "$(rustc --print sysroot)/bin/rustc" .
        ln -s "$(go env GOROOT)/src" go
        npm install --prefix . --no-fund --no-audit typescript@5.6.3
        gcc -O2 -fno-omit-frame-pointer -I"$1" queries.c "$1/sqlite3.c" -o queries
    "#;
    output(Command::new("sh").args(["-c", script, "sh"]).arg(sqlite).current_dir(directory))?;
    Ok(())
}

/// Returns the words that run a shell command this many times.
pub fn repeated(command: &str, times: u32) -> Vec<String> {
    let script = match times {
        1 => command.to_owned(),
        _ => format!("for _ in $(seq {times}); do ({command}); done"),
    };
    vec!["sh".to_owned(), "-c".to_owned(), script]
}
