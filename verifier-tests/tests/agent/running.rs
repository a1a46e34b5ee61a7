//! An agent that profiles `busy.c`, in a directory of its own.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use ehbpf_verifier_tests::machine::{ehbpf, is_root};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{eventually, output};

/// The names in `busy.c`, as they are exported.
pub const THREAD: &str = "a\"\\ <,} \u{fffd}z";
pub const FUNCTION: &str = "spin<\"&'\\ > [2J\u{fffd}";
const SYMBOL: &[u8] = b"spin=spin<\"&'\\\n>\x1b[2J\xff";
pub const BUILD_ID: &str = "0123456789abcdef0123456789abcdef01234567";

pub struct WorkDir(TempDir);

pub struct Running<'a> {
    dir: &'a WorkDir,
    child: Child,
}

impl WorkDir {
    /// Builds `busy` in a new directory, or skips the test if we aren't root.
    pub fn new() -> Option<Self> {
        let dir = Self(is_root().then(|| tempfile::tempdir().unwrap())?);
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/agent/busy.c");
        let build_id = format!("-Wl,--build-id=0x{BUILD_ID}");
        output(dir.command("gcc").args(["-O1", "-g", "-o", "busy", &build_id]).arg(source));
        let symbol = OsStr::from_bytes(SYMBOL);
        output(dir.command("objcopy").arg("--redefine-sym").arg(symbol).arg("busy"));
        Some(dir)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Returns a command with a clean environment, since ours may set a proxy or headers.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = std::env::var_os("PATH").unwrap();
        command.current_dir(&self.0).env_clear().env("PATH", path).env("HOME", self.0.path());
        command
    }

    /// Returns an `ehbpf` command. `arguments` are split as a shell would split them.
    pub fn ehbpf(&self, arguments: &str) -> Command {
        let mut command = self.command(ehbpf().canonicalize().unwrap());
        command.args(shlex::split(arguments).unwrap());
        command
    }

    pub fn agent(&self, arguments: &str) -> Command {
        let interval = if arguments.contains("--interval") { "" } else { "--interval 100ms" };
        let usual = "-F 499 --metrics-addr 0 --stats stats.json";
        let timeout =
            if arguments.contains("--export-timeout") { "" } else { "--export-timeout 1m" };
        self.ehbpf(&format!("agent {usual} {interval} {timeout} {arguments} -- ./busy"))
    }

    pub fn start(&self, arguments: &str) -> Running<'_> {
        self.spawn(&mut self.agent(arguments))
    }

    pub fn spawn(&self, agent: &mut Command) -> Running<'_> {
        let child = agent.stderr(File::create(self.path("stderr")).unwrap()).spawn().unwrap();
        let running = Running { dir: self, child };
        running.wait_for_stderr("/metrics\n");
        running
    }

    /// Reads a field of the `--stats` file, which the agent writes when it stops.
    pub fn stat(&self, name: &str) -> u64 {
        let stats = fs::read(self.path("stats.json")).unwrap();
        serde_json::from_slice::<serde_json::Value>(&stats).unwrap()[name].as_u64().unwrap()
    }

    /// Returns the number of samples in all of the agent's profiles.
    pub fn samples(&self) -> u64 {
        self.stat("samples") - self.stat("lost")
    }
}

impl Running<'_> {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.dir.path("stderr")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_stderr(&self, text: &str) {
        eventually(|| {
            let stderr = self.stderr();
            assert!(!stderr.contains("error: "), "{stderr}");
            stderr.contains(text).then_some(())
        });
    }

    pub fn metrics_address(&self) -> String {
        let stderr = self.stderr();
        let (_, rest) = stderr.split_once("metrics are at http://").unwrap();
        rest.split_once('/').unwrap().0.to_owned()
    }

    /// Sends a GET request to the metrics endpoint, and returns the response's head and body.
    pub fn get(&self, path: &str) -> (String, String) {
        let mut stream = TcpStream::connect(self.metrics_address()).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.to_owned(), body.to_owned())
    }

    /// Reads the value of a series, such as `samples_total{outcome="lost"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> u64 {
        let (page, start) = (self.get("/metrics").1, format!("ehbpf_{series} "));
        let value = page.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, least: u64) {
        eventually(|| (self.metric(series) >= least).then_some(()));
    }

    /// Sends SIGTERM to the agent, and returns its standard error.
    pub fn stop(mut self) -> String {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        let status = eventually(|| self.child.try_wait().unwrap());
        // The agent exits with the status of its command, which got SIGTERM too.
        assert_eq!(status.code(), Some(128 + libc::SIGTERM), "{}", self.stderr());
        self.stderr()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the agent said:\n{}", self.stderr());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
