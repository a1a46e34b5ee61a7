//! The commands in README.md and docs/ are run as they stand, and the links lead somewhere.
//! docs/architecture.md says what an example may take as given.

mod page;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use ehbpf_verifier_tests::guest::{Guest, KERNELS};
use ehbpf_verifier_tests::machine::{ehbpf, is_root};
use tempfile::TempDir;

use page::{Block, Page, Runs, pages, project};

/// In an example, this is the pid of a running `./server`.
const PID: &str = "1234";
const STAGED: [&str; 2] = ["sudo", "ehbpf"];
const REFUSED: [&str; 10] = [
    "apt",
    "apt-get",
    "cargo",
    "curl",
    "docker",
    "dpkg",
    "install",
    "kubectl",
    "setcap",
    "systemctl",
];
/// In the guest, the running server is in a container, inside a service.
const CGROUP: &str =
    "/sys/fs/cgroup/system.slice/server.service/docker-4f2a9c$(printf %058d 0).scope";

/// `bin/` holds the stand-ins, and `given/` what each page starts with.
fn stage() -> TempDir {
    let stage = tempfile::tempdir().unwrap();
    let (bin, given) = (stage.path().join("bin"), stage.path().join("given"));
    let sources = project().join("verifier-tests/tests/manual");
    for directory in [&bin, &given] {
        fs::create_dir(directory).unwrap();
    }
    for name in STAGED.into_iter().chain(REFUSED) {
        symlink(sources.join("stage.sh"), bin.join(name)).unwrap();
    }
    fs::copy(sources.join("server.c"), given.join("server.c")).unwrap();
    fs::write(given.join("Makefile"), "all:\n\t./server\n").unwrap();
    let script = "cc -O2 -g server.c -o server; ehbpf record --timeline -- ./server
        cp ehbpf.pb.gz ehbpf.old.pb.gz";
    run(stage.path(), &given, script).unwrap();
    stage
}

fn run(stage: &Path, directory: &Path, script: &str) -> Result<(), String> {
    let path = format!("{}/bin:{}", stage.display(), std::env::var("PATH").unwrap());
    // Not a pipe, which a process in the background would keep open.
    let log = File::create(stage.join("log")).unwrap();
    let mut shell = Command::new("timeout");
    shell.args(["300", "bash", "-exo", "pipefail", "-c", script]).current_dir(directory);
    shell.env("PATH", path).env("EHBPF", ehbpf().canonicalize().unwrap());
    shell.env("HOME", stage).env("XDG_CACHE_HOME", stage.join("cache"));
    shell.env_remove("DEBUGINFOD_URLS").stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    let is_success = shell.status().unwrap().success();
    is_success.then_some(()).ok_or_else(|| fs::read_to_string(stage.join("log")).unwrap())
}

fn blocks(page: &Page, runs: Runs) -> Vec<Block> {
    page.blocks().into_iter().filter(|block| block.runs() == runs).collect()
}

fn misuse(words: &[String]) -> Option<String> {
    let error = ehbpf::cli::definition().try_get_matches_from(words).err()?;
    error.use_stderr().then(|| error.to_string())
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn commands_run() {
    if !is_root() {
        return;
    }
    let (stage, mut failures) = (stage(), Vec::new());
    for page in pages() {
        let directory = tempfile::tempdir_in(stage.path()).unwrap();
        let copy = format!("cp ../given/* .; ln -s '{}'/*/ .; rm -f target", project().display());
        run(stage.path(), directory.path(), &copy).unwrap();
        let server = Command::new(directory.path().join("server")).arg("--forever").spawn();
        let server = Running(server.unwrap());
        for Block { place, script } in blocks(&page, Runs::Here) {
            let script = script.replace(PID, &server.0.id().to_string());
            let failure = run(stage.path(), directory.path(), &script).err();
            failures.extend(failure.map(|log| format!("{place}:\n{log}")));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn commands_for_the_whole_machine_run_in_a_guest() {
    let Some(guest) = Guest::new(KERNELS[0]).filter(|_| is_root()) else {
        return;
    };
    let stage = stage();
    let at = stage.path().display();
    let mut script = format!(
        "export EHBPF=/work/ehbpf PATH={at}/bin:$PATH; cd {at}/given
        ./server --forever & export SERVER=$!
        mkdir -p {CGROUP}; echo $SERVER >{CGROUP}/cgroup.procs\n"
    );
    for block in pages().iter().flat_map(|page| blocks(page, Runs::InGuest)) {
        let commands = format!("echo {}\n{}", block.place, block.script.replace(PID, "$SERVER"));
        script += &format!("sh -exc {}\n", shlex::try_quote(&commands).unwrap());
    }
    let guest = guest.steady_clock().with_ehbpf().file(stage.path());
    let printed = guest.run(&(script + "echo all have run"));
    assert!(printed.trim_end().ends_with("all have run"), "{printed}");
}

#[test]
fn commands_that_are_not_run_have_the_right_options() {
    for block in pages().iter().flat_map(|page| blocks(page, Runs::Nowhere)) {
        for words in block.ehbpf_commands() {
            assert_eq!(misuse(&words), None, "{}: {words:?}", block.place);
        }
    }
}

#[test]
fn blocks_are_told_apart() {
    let text = "<!-- setup: touch a -->\n```sh\nehbpf report a   # not -a\n```\n```c\nehbpf\n```\n\
        ```console\n$ sudo ehbpf record -a\nehbpf: wrote it\n```\n\
        ```sh\n# Not tested: it's remote\nsudo K=V ehbpf record \\\n  --wrong -a >log | less\n```\n";
    let blocks = Page { path: "page.md".into(), text: text.to_owned() }.blocks();
    let runs: Vec<_> = blocks.iter().map(Block::runs).collect();
    assert_eq!(runs, [Runs::Here, Runs::InGuest, Runs::Nowhere]);
    assert!(blocks[0].script.starts_with("touch a\nehbpf"));
    let commands = blocks[2].ehbpf_commands();
    assert_eq!(commands, [["ehbpf", "record", "--wrong", "-a"]]);
    assert!(misuse(&commands[0]).is_some());
}

#[test]
fn links_lead_to_files_and_headings() {
    let anchor = |heading: &str| {
        let kept = |c: char| c.is_alphanumeric() || " -_".contains(c);
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(|c| !kept(c), "")
            .replace(' ', "-")
    };
    let mut broken = Vec::new();
    for page in pages() {
        let links = page.prose().flat_map(|line| line.split("](").skip(1));
        for link in links.filter_map(|rest| rest.split(')').next()).filter(|l| !l.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() {
                page.path.clone()
            } else {
                page.path.with_file_name("").join(file)
            };
            let has_heading = |target: Page| {
                target.prose().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            if !project().join(&path).exists()
                || !heading.is_empty() && !has_heading(Page::read(path))
            {
                broken.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
