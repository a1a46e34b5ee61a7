//! The Prometheus endpoint, and the bounds that it shows.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use ehbpf_verifier_tests::machine::{locked_directory, skip};

use super::output;
use super::running::{FUNCTION, WorkDir};

/// Finds `promtool`, or unpacks it. Installing its package would start a server.
fn promtool() -> Option<PathBuf> {
    const UNPACK: &str = "apt-get download prometheus
        dpkg-deb --fsys-tarfile prometheus_*.deb | tar x ./usr/bin/promtool
        mv usr/bin/promtool . && rm prometheus_*.deb";
    if Command::new("promtool").arg("--version").output().is_ok() {
        return Some("promtool".into());
    }
    let (directory, _lock) = locked_directory("promtool");
    let program = directory.join("promtool");
    if !program.exists() {
        let unpacked = Command::new("sh").args(["-ec", UNPACK]).current_dir(directory).output();
        if !program.exists() {
            skip(format_args!("promtool can't be had: {unpacked:?}"));
        }
    }
    program.exists().then_some(program)
}

#[test]
fn the_page_passes_promtool_and_its_figures_are_live() {
    let Some(dir) = WorkDir::new() else { return };
    let agent = dir.start("--output-dir out --label host=box --label 'a.b=x\"} 1\n\\\x1b'");
    assert!(agent.metrics_address().starts_with("127.0.0.1:"));
    let _stalled = TcpStream::connect(agent.metrics_address()).unwrap();
    agent.wait_for_metric(r#"export_samples_total{sink="directory",outcome="exported"}"#, 50);
    agent.wait_for_metric(r#"samples_total{outcome="complete"}"#, 50);
    agent.wait_for_metric("samples_in_kernel_total", 1);
    // The three mappings are the program, the dynamic loader and the C library.
    assert_eq!(agent.metric("mappings_opened_total"), 3);
    assert_eq!(agent.metric(r#"mappings_not_opened_total{cause="gone"}"#), 0);
    assert_eq!(agent.metric("processes"), 1);
    let [used, capacity] = ["used", "capacity"]
        .map(|what| agent.metric(&format!("map_{what}_bytes{{map=\"tables\"}}")));
    assert!([1, used, capacity, agent.metric("map_memory_bytes")].is_sorted());
    assert_eq!(agent.metric(r#"labels_info{host="box",a_b="x\"} 1 \\ "}"#), 1);
    assert!(agent.get("/").0.starts_with("HTTP/1.1 404"));

    let (head, page) = agent.get("/metrics?a=b");
    assert!(head.contains("Content-Type: text/plain; version=0.0.4"), "{head}");
    let manual = include_str!("../../../docs/reference/agent.md");
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "docs/reference/agent.md lacks {name}");
    }
    let Some(promtool) = promtool() else { return };
    fs::write(dir.path("page"), page).unwrap();
    let page = File::open(dir.path("page")).unwrap();
    output(dir.command(promtool).args(["check", "metrics"]).stdin(page));
}

#[test]
fn a_file_that_went_with_its_process_is_counted() {
    let Some(dir) = WorkDir::new() else { return };
    // The agent is stopped until the copy has run and is deleted.
    let script =
        "cp /bin/true copy; kill -STOP $PPID; sleep 0.2; ./copy; rm copy; kill -CONT $PPID";
    let arguments = "agent --interval 100ms --metrics-addr 0 --output-dir out";
    let agent = dir.spawn(&mut dir.ehbpf(&format!("{arguments} -- sh -c '{script}; exec ./busy'")));
    agent.wait_for_metric(r#"mappings_not_opened_total{cause="gone"}"#, 1);
}

#[test]
fn names_keep_within_their_memory_and_lose_only_their_lines() {
    let Some(dir) = WorkDir::new() else { return };
    let agent = dir.start("--output-dir out --max-name-memory 8K");
    agent.wait_for_stderr("raise --max-name-memory");
    let exported = r#"export_profiles_total{sink="directory",outcome="exported"}"#;
    agent.wait_for_metric(exported, agent.metric(exported) + 3);
    assert!(agent.metric("name_bytes") <= 8 << 10);
    agent.stop();
    let folded = output(&mut dir.ehbpf("report out -o -"));
    assert!(
        folded.contains(&format!(";main;{FUNCTION} ")) && !folded.contains("[busy+"),
        "{folded}"
    );
}
