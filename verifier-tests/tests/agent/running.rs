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

pub struct Site(TempDir);

pub struct Running<'a> {
    site: &'a Site,
    child: Child,
}

impl Site {
    /// `None`, with the test reported as skipped, if we aren't root.
    pub fn new() -> Option<Self> {
        let site = Self(is_root().then(|| tempfile::tempdir().unwrap())?);
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/agent/busy.c");
        let build_id = format!("-Wl,--build-id=0x{BUILD_ID}");
        output(site.command("gcc").args(["-O1", "-g", "-o", "busy", &build_id]).arg(source));
        let symbol = OsStr::from_bytes(SYMBOL);
        output(site.command("objcopy").arg("--redefine-sym").arg(symbol).arg("busy"));
        Some(site)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// With none of our environment, in which a proxy or headers may be set.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = std::env::var_os("PATH").unwrap();
        command.current_dir(&self.0).env_clear().env("PATH", path).env("HOME", self.0.path());
        command
    }

    /// `arguments` are split as a shell would.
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
        let child = agent.stderr(File::create(self.path("said")).unwrap()).spawn().unwrap();
        let running = Running { site: self, child };
        running.wait_to_say("/metrics\n");
        running
    }

    /// One of the figures of the agent that has stopped.
    pub fn stat(&self, name: &str) -> u64 {
        let stats = fs::read(self.path("stats.json")).unwrap();
        serde_json::from_slice::<serde_json::Value>(&stats).unwrap()[name].as_u64().unwrap()
    }

    /// All that its profiles hold.
    pub fn samples(&self) -> u64 {
        self.stat("samples") - self.stat("lost")
    }
}

impl Running<'_> {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn said(&self) -> String {
        fs::read_to_string(self.site.path("said")).unwrap()
    }

    #[track_caller]
    pub fn wait_to_say(&self, text: &str) {
        eventually(|| {
            let said = self.said();
            assert!(!said.contains("error: "), "{said}");
            said.contains(text).then_some(())
        });
    }

    pub fn metrics_address(&self) -> String {
        let said = self.said();
        let (_, rest) = said.split_once("metrics are at http://").unwrap();
        rest.split_once('/').unwrap().0.to_owned()
    }

    /// The head and the body.
    pub fn get(&self, path: &str) -> (String, String) {
        let mut stream = TcpStream::connect(self.metrics_address()).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.to_owned(), body.to_owned())
    }

    /// `series` is such as `samples_total{outcome="lost"}`.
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

    /// Sends SIGTERM, and gives all that it said.
    pub fn stop(mut self) -> String {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        let status = eventually(|| self.child.try_wait().unwrap());
        // That of the command, which has had SIGTERM too.
        assert_eq!(status.code(), Some(128 + libc::SIGTERM), "{}", self.said());
        self.said()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the agent said:\n{}", self.said());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
