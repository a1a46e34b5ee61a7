//! Guesses which files a program will have mapped by the time it runs, to compile them first.
//! A wrong guess costs only time: what is really mapped comes from the kernel's records.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ehbpf_compiler::elf::open_loadable;
use ehbpf_elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH};
use ehbpf_fs::Root;

const MAX_FILES: usize = 256;
/// The most library directories that are taken from one file's `DT_RUNPATH` or `DT_RPATH`.
const MAX_DIRECTORIES: usize = 64;
/// How much of a script's `#!` line the kernel reads.
const SCRIPT_LINE_BYTES: usize = 256;
const SYSTEM_DIRECTORIES: [&str; 5] =
    ["/usr/local/lib", "/lib64", "/usr/lib64", "/usr/lib", "/lib"];

/// Returns the program, its interpreter if it is a script, the dynamic loader, and all the
/// libraries that they need.
pub fn with_libraries(program: &Path) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = program.canonicalize().into_iter().collect();
    let mut next = 0;
    while let Some(file) = files.get(next) {
        for needed in needed_by(file).unwrap_or_default() {
            if files.len() < MAX_FILES && !files.contains(&needed) {
                files.push(needed);
            }
        }
        next += 1;
    }
    files
}

fn needed_by(path: &Path) -> Option<Vec<PathBuf>> {
    let file = Root::host().open_file(path).ok()?;
    if let Some(interpreter) = script_interpreter(&file) {
        return Some(vec![interpreter.canonicalize().ok()?]);
    }
    let Needs { names, directories } = Needs::read(file)?;
    let origin = path.parent()?.to_string_lossy();
    let expand =
        |text: &String| text.replace("${ORIGIN}", "$ORIGIN").replacen("$ORIGIN", &origin, 1);
    let mut directories: Vec<PathBuf> =
        directories.iter().map(|text| expand(text).into()).collect();
    directories.extend(system_directories());
    let find =
        |name| directories.iter().find_map(|directory| directory.join(name).canonicalize().ok());
    Some(names.iter().filter_map(find).collect())
}

/// Returns the interpreter that a script's `#!` line names.
pub fn script_interpreter(file: &File) -> Option<PathBuf> {
    let mut start = [0; SCRIPT_LINE_BYTES];
    file.read_at(&mut start, 0).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|byte| b"\n\0".contains(byte)).next()?;
    let name = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(name).into())
}

/// What a file asks of the dynamic loader.
pub struct Needs {
    /// The dynamic loader's path, if there is one, and then the `DT_NEEDED` libraries.
    pub names: Vec<OsString>,
    pub directories: Vec<String>,
}

impl Needs {
    /// Reads the dynamic segment by way of the program headers, as the loader does, since a file
    /// need not have section headers.
    pub fn read(file: File) -> Option<Self> {
        let elf = open_loadable(&file).ok()?;
        let loader = elf.interpreter().map(OsString::from_vec);
        let dynamic = elf.dynamic_section().unwrap_or_default();
        let values = |tag| dynamic.values(tag);
        let string = |value| elf.dynamic_string(&dynamic, value).map(OsString::from_vec);
        let needed = values(DT_NEEDED).take(MAX_FILES).filter_map(string);
        let list = values(DT_RUNPATH).chain(values(DT_RPATH)).next().and_then(string);
        let list = list.unwrap_or_default();
        Some(Self {
            names: loader.into_iter().chain(needed).collect(),
            directories: (list.to_string_lossy().split(':').filter(|text| !text.is_empty()))
                .take(MAX_DIRECTORIES)
                .map(str::to_owned)
                .collect(),
        })
    }
}

/// Returns the directories that are searched for any program's libraries, in order.
pub fn system_directories() -> Vec<PathBuf> {
    let listed = std::env::var_os("LD_LIBRARY_PATH");
    let mut directories: Vec<PathBuf> = listed.iter().flat_map(std::env::split_paths).collect();
    directories.push(format!("/lib/{}-linux-gnu", std::env::consts::ARCH).into());
    directories.extend(SYSTEM_DIRECTORIES.map(PathBuf::from));
    directories
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_programs_own_directories_are_searched_but_not_without_end() {
        let directory = tempfile::tempdir().unwrap();
        let script = "set -e; echo 'int main() {}' >a.c; mkdir lib; cc -shared a.c -o lib/libown.so
            build() { cc a.c -o $1 -Llib -Wl,--no-as-needed -lown -Wl,-rpath,$2; }
            build near '${ORIGIN}/lib'; build far $(seq -s: 1000)";
        let mut shell = Command::new("sh");
        assert!(shell.args(["-c", script]).current_dir(&directory).status().unwrap().success());
        let path = |name| directory.path().canonicalize().unwrap().join(name);
        assert!(with_libraries(&path("near")).contains(&path("lib/libown.so")));
        let far = Needs::read(File::open(path("far")).unwrap()).unwrap();
        assert_eq!(far.directories.len(), MAX_DIRECTORIES);
    }
}
