//! USDT probes: their sites, arguments and semaphores.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ehbpf::probe::tracefs::Tracefs;
use ehbpf_verifier_tests::machine::ehbpf;
use serde_json::Value;

use super::stacks::{attach, send_command, stop};
use super::*;

fn listed(binary: impl AsRef<Path>) -> Vec<Value> {
    let output = Command::new(ehbpf()).args(["probes", "--json"]).arg(binary.as_ref()).output();
    let printed = output.unwrap().stdout;
    serde_json::Deserializer::from_slice(&printed).into_iter().map(Result::unwrap).collect()
}

#[test]
fn a_probe_a_uprobe_and_samples_give_one_stack() {
    let Some(tracer) = tracer() else { return };
    let chain = "usdt;MAIN;serve;handle_request";
    let both = "-e usdt:./usdt:workload:request -e uprobe:./usdt:handle_request -- ./usdt 50";
    let traced = trace(&tracer, both);
    let hits = traced.count(|_| true) / 2;
    let [at_probe, at_entry] = ["usdt:./usdt:workload:request", "uprobe:./usdt:handle_request"]
        .map(|probe| format!("{chain};{probe}"));
    assert!(hits > 0);
    assert_only(&traced, &[(&at_probe, hits), (&at_entry, hits)]);

    let sampled = tracer.record("-- ./usdt 200");
    let in_leaf = sampled.count(|stack| stack.ends_with(";handle_request"));
    assert!(in_leaf > 0 && total(&sampled, chain) == in_leaf, "{:#?}", sampled.stacks);

    let traced = trace(&tracer, "-e usdt:./usdt:workload:request --weight arg0 -- ./usdt 50");
    let hits = traced.stat("samples");
    assert_only(&traced, &[(chain, hits * (hits - 1) / 2)]);
}

#[test]
fn every_call_site_reads_its_own_argument() {
    let Some(tracer) = tracer() else { return };
    let traced = trace(&tracer, "-e usdt:./calls:calls:tick --weight arg0 -- ./calls nest 10");
    let chains = [("calls;MAIN;nest;outer", 10_000), ("calls;MAIN;nest;outer;middle;leaf", 30)];
    assert_only(&traced, &chains);
}

/// The names of the probes of `specs`, and the weight that each ends in.
pub fn spec_probes(program: &Path) -> Vec<(String, u64)> {
    let probe = |site: &Value| {
        let name = site["name"].as_str().unwrap();
        (name.to_owned(), name.rsplit('_').next().unwrap().parse().unwrap())
    };
    let probes: Vec<_> = listed(program).iter().map(probe).collect();
    assert!(probes.len() >= 20);
    probes
}

#[test]
fn every_form_of_argument() {
    let Some(tracer) = tracer() else { return };
    for program in ["specs", "specs-fixed"] {
        let probes = spec_probes(&tracer.path(program));
        let probe = |name| format!("usdt:{program}:spec:{name}");
        let options: String =
            probes.iter().map(|(name, _)| format!("-e {} ", probe(name))).collect();
        let traced = trace(&tracer, &format!("{options} --weight arg0 -- ./{program}"));
        for (name, weight) in &probes {
            assert_has(&traced, &[(&format!("{program};MAIN;{}", probe(name)), *weight)]);
        }
        // A probe whose argument can't be read is still hit.
        assert_eq!(traced.stat("samples"), probes.len() as u64);
        assert_eq!(traced.stderr.matches("no arguments are read").count(), 2, "{}", traced.stderr);
    }
}

#[test]
fn the_listing_agrees_with_readelf() {
    let Some(tracer) = tracer() else { return };
    let notes = String::from_utf8(tracer.run("readelf -n /usr/bin/python3").stdout).unwrap();
    let sites = listed("/usr/bin/python3");
    assert_eq!(sites.len(), notes.matches("NT_STAPSDT").count());
    for site in &sites {
        let [address, semaphore] =
            ["address", "semaphore"].map(|field| &site[field].as_str().unwrap()[2..]);
        let name = site["name"].as_str().unwrap();
        let note = notes.split("Name: ").find(|note| note.contains(&format!("0x{address:0>16},")));
        let lines: Vec<&str> = note.unwrap().lines().map(str::trim).collect();
        let arguments = site["arguments"].as_array().unwrap().iter().map(|a| a.as_str().unwrap());
        assert_eq!(lines[0], name);
        assert!(lines[1].ends_with(&format!("0x{semaphore:0>16}")) && site["error"].is_null());
        assert_eq!(lines[2], format!("Arguments: {}", Vec::from_iter(arguments).join(" ")));
    }
}

#[test]
fn python_s_probes() {
    let Some(tracer) = tracer() else { return };
    // The argument is the generation, which is 2 only in a full collection.
    let collect = |times| {
        let program = format!("import gc; gc.disable(); [gc.collect() for _ in range({times})]");
        let probe = "-e usdt:/usr/bin/python3:python:gc-start --weight arg0";
        let traced = trace(&tracer, &format!("{probe} -- /usr/bin/python3 -c '{program}'"));
        assert_eq!(traced.stat("complete"), traced.stat("samples"), "{}", traced.stderr);
        traced.count(|stack| stack.starts_with("python3;_start;"))
    };
    assert_eq!(collect(50) - collect(0), 100);
}

#[test]
fn the_probes_of_libstdcxx() {
    let Some(tracer) = tracer() else { return };
    let traced = trace(&tracer, "-e 'usdt:libstdc++:libstdcxx:*' -- ./names");
    let chains =
        [("names;MAIN;shop::check;__cxa_throw", 1), ("names;*;*;*;*;__cxa_begin_catch", 1)];
    assert_only(&traced, &chains);
}

/// The groups of events in tracefs that belong to a process.
pub fn groups_of(pid: u32) -> BTreeSet<String> {
    let events = Tracefs::open().unwrap().read("uprobe_events").unwrap();
    let groups = events.lines().filter_map(|line| line.split('/').next());
    groups
        .filter(|group| group.split('_').nth(2) == Some(&pid.to_string()))
        .map(From::from)
        .collect()
}

#[test]
fn a_semaphore_is_lowered_however_we_leave() {
    let Some(tracer) = tracer() else { return };
    let mut server = tracer.start_until_ready("exec ./calls serve 10");
    let probe = "usdt:./calls:calls:tick";

    let tracing = attach(&tracer, probe, &server);
    let pid = tracing.id();
    assert!(send_command(&mut server, b'n') > 0 && groups_of(pid).len() == 1);
    assert_eq!(stop(&tracer, tracing).count(|_| true), 21);
    assert!(send_command(&mut server, b'n') == 0 && groups_of(pid).is_empty());

    let mut tracing = attach(&tracer, probe, &server);
    assert!(send_command(&mut server, b'n') > 0);
    tracing.kill().unwrap();
    tracing.wait().unwrap();
    assert_eq!(send_command(&mut server, b'n'), 0);
    trace(&tracer, "-e uprobe:./calls:main -- ./calls");
    assert!(groups_of(tracing.id()).is_empty());
    server.wait().unwrap();
}

/// The kernel refuses a second probe at one address if only the first has a semaphore.
#[test]
fn a_failure_part_way_undoes_everything() {
    let Some(tracer) = tracer() else { return };
    let mut server = tracer.start_until_ready("exec ./calls serve 10");
    let address = listed(tracer.path("calls"))[0]["address"].as_str().unwrap().to_owned();
    let probes = format!("-e usdt:./calls:calls:tick -e uprobe:./calls:{address}");
    let tracing =
        tracer.shell(&format!("exec $TRACE {probes} -p {}", server.id())).spawn().unwrap();
    let (pid, output) = (tracing.id(), tracing.wait_with_output().unwrap());
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && stderr.contains("the kernel refuses"), "{stderr}");
    assert!(send_command(&mut server, b'n') == 0 && groups_of(pid).is_empty());
    server.wait().unwrap();
}
