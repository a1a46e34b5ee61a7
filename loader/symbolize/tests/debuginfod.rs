//! Downloads from elfutils' server, and from servers that misbehave.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ehbpf_symbolize::{Debuginfod, ErrorKind, Options};

use crate::workshop::{INLINED_CALL, Workshop, can_run, describe, has_tool};

fn stripped_program() -> (Workshop, u64) {
    let shop = Workshop::new();
    let call = shop.build_inlined("-Wl,--build-id=0xab12cd34");
    shop.run("mkdir served; objcopy --only-keep-debug program served/program.debug; strip program");
    (shop, call)
}

fn options(client: Debuginfod) -> Options {
    let mut options = Options::default();
    options.debuginfod = Some(client);
    options
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// elfutils' server listens on every interface, so the test gets a network with only loopback.
#[test]
fn fetches_from_elfutils_server() {
    if !["debuginfod", "debuginfod-find", "unshare", "ip"].into_iter().all(has_tool) {
        return;
    }
    if std::env::var_os("IN_PRIVATE_NETWORK").is_none() {
        let test = std::env::current_exe().unwrap();
        let output = Workshop::new().run(&format!(
            "IN_PRIVATE_NETWORK=1 unshare -rn sh -c 'ip link set lo up; \"$0\" fetches_from_elfutils >&2' {test:?} && echo passed"
        ));
        return assert_eq!(output, "passed\n");
    }
    let (shop, call) = stripped_program();
    let url = "http://127.0.0.1:8002";
    let server = Command::new("debuginfod")
        .args(["-d", ":memory:", "-F"])
        .arg(shop.path("served"))
        .env_remove("DEBUGINFOD_URLS")
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    let server = Server(server.unwrap());
    let find = format!("DEBUGINFOD_URLS={url} debuginfod-find debuginfo ab12cd34");
    shop.run(&format!(
        "for try in $(seq 300); do DEBUGINFOD_CACHE_PATH=probe$try {find} && exit; sleep 0.1; done; false"
    ));

    let reports = Arc::new(Mutex::new(Vec::new()));
    let log = reports.clone();
    let client = Debuginfod::new([format!("{url}/")], shop.path("cache"))
        .with_progress(move |d| log.lock().unwrap().push((d.received, d.total, d.is_finished)));
    let options = options(client);
    let lookup = || describe(&shop.symbolizer_with("program", &options).lookup(call));
    assert_eq!(lookup(), INLINED_CALL);
    let size = shop.path("served/program.debug").metadata().unwrap().len();
    assert_eq!(reports.lock().unwrap().last(), Some(&(size, Some(size), true)));

    shop.run("gcc -s -Wl,--build-id=0xffee -o unknown $SRC/exports.c");
    assert_eq!(shop.symbolizer_with("unknown", &options).take_warnings(), []);
    drop(server);

    // With the server gone, the cache answers for the file and for the miss, and to elfutils too.
    assert_eq!(lookup(), INLINED_CALL);
    assert_eq!(shop.symbolizer_with("unknown", &options).take_warnings(), []);
    shop.run(&format!("DEBUGINFOD_CACHE_PATH=cache {find}"));
}

/// A server that answers each request with the next reply, and then waits for the client to hang up.
fn serve(replies: Vec<Vec<u8>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for reply in replies {
            let (mut stream, _) = listener.accept().unwrap();
            assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
            stream.write_all(&reply).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });
    address.to_string()
}

fn reply(shop: &Workshop, file: &str) -> Vec<u8> {
    let body = std::fs::read(shop.path(file)).unwrap();
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
    [head.into_bytes(), body].concat()
}

#[test]
fn a_server_that_was_busy_is_asked_again() {
    let (shop, _) = stripped_program();
    let busy = b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n".to_vec();
    let url = serve(vec![busy, reply(&shop, "served/program.debug")]);
    let client = Debuginfod::new([url], shop.path("cache"));
    let fetch = || client.fetch(b"\xab\x12\xcd\x34");
    assert!(fetch().unwrap_err().to_string().contains("HTTP status 503"));
    assert!(fetch().unwrap().is_some());
}

#[test]
fn another_users_link_in_the_cache_leads_root_nowhere_else() {
    if !can_run(rustix::process::geteuid().is_root(), "root") {
        return;
    }
    let (shop, _) = stripped_program();
    shop.run("mkdir theirs roots; ln -s ../roots theirs/ab12cd34; ln -s ../roots theirs/cache");
    shop.run("chown -hR 61000:61000 theirs");
    let fetch = |cache| {
        let url = serve(vec![reply(&shop, "served/program.debug")]);
        Debuginfod::new([url], shop.path(cache)).fetch(b"\xab\x12\xcd\x34")
    };
    for cache in ["theirs", "theirs/cache"] {
        assert!(fetch(cache).unwrap_err().to_string().contains("link of uid 61000"));
    }
    assert_eq!(shop.run("ls -A roots"), "");
    fetch("theirs/new").unwrap();
    assert_eq!(shop.run("find theirs/new -printf '%U '"), "61000 ".repeat(3));
}

#[test]
fn servers_that_stall_or_lie_are_passed_over() {
    let (shop, call) = stripped_program();
    shop.run("gcc -g -o other $SRC/exports.c");
    let right = reply(&shop, "served/program.debug");
    let urls = [Vec::new(), right[..500].to_vec(), reply(&shop, "other"), right]
        .map(|reply| serve(vec![reply]));
    let client = Debuginfod::new(urls, shop.path("cache")).with_timeout(Duration::from_secs(1));
    let mut symbolizer = shop.symbolizer_with("program", &options(client));
    assert_eq!(describe(&symbolizer.lookup(call)), INLINED_CALL);
    let kinds = Vec::from_iter(symbolizer.take_warnings().iter().map(|w| w.kind()));
    assert_eq!(kinds, [ErrorKind::Io, ErrorKind::Io, ErrorKind::Mismatch]);
    assert_eq!(shop.run("ls -A cache/ab12cd34"), "debuginfo\n");
}

#[test]
fn https_trusts_only_the_systems_certificates() {
    if let Ok(url) = std::env::var("TEST_SERVER") {
        let cache = Workshop::new();
        let fetched = Debuginfod::new([url], cache.path("")).fetch(b"\xab\x12\xcd\x34");
        return println!("fetched: {:?}", fetched.map(|path| path.is_some()));
    }
    if !has_tool("openssl") {
        return;
    }
    let (shop, _) = stripped_program();
    shop.run(
        "mkdir -p buildid/ab12cd34; mv served/program.debug buildid/ab12cd34/debuginfo
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
           -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false -keyout key -out cert",
    );
    let server = Command::new("openssl")
        .args("s_server -WWW -accept 127.0.0.1:0 -key key -cert cert".split(' '))
        .current_dir(shop.path(""))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn();
    let mut server = Server(server.unwrap());
    let mut lines = BufReader::new(server.0.stdout.take().unwrap()).lines();
    let address = lines.find_map(|line| Some(line.unwrap().strip_prefix("ACCEPT ")?.to_owned()));
    // The trusted certificates are read once, so each client is a process of its own.
    let (url, test) = (format!("https://{}", address.unwrap()), std::env::current_exe().unwrap());
    let fetch = |trust| {
        shop.run(&format!(
            "NO_PROXY=127.0.0.1 {trust} TEST_SERVER={url} {test:?} https_trusts --nocapture"
        ))
    };
    assert!(fetch("SSL_CERT_FILE=cert").contains("fetched: Ok(true)"));
    assert!(fetch("").contains("invalid peer certificate"));
}
