//! TLS, and headers that hold secrets.

use std::fs;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

use super::receiver::{OK, Receiver, Response};
use super::running::WorkDir;
use super::{eventually, output};

/// Makes `ca.pem`, and `NAME.pem` with `NAME.key` for the others.
const CERTIFICATES: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=ca -keyout ca.key -out ca.pem
    for name in server:127.0.0.1 stranger:127.0.0.2 client:127.0.0.3; do
        $new -subj /CN=${name%:*} -keyout ${name%:*}.key -out ${name%:*}.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:${name#*:} -addext basicConstraints=CA:FALSE
    done";

/// A receiver that demands a client's certificate.
fn tls_receiver(dir: &WorkDir, name: &str) -> Receiver {
    let certificate =
        |name| CertificateDer::from_pem_file(dir.path(&format!("{name}.pem"))).unwrap();
    let provider = Arc::new(rustls_graviola::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca")).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(dir.path(&format!("{name}.key"))).unwrap();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate(name)], key);
    Receiver::start(&[OK], Some(config.unwrap().into()))
}

#[test]
fn tls_needs_a_trusted_certificate_for_that_host() {
    let Some(dir) = WorkDir::new() else { return };
    output(dir.command("sh").args(["-ec", CERTIFICATES]));
    let (server, stranger) = (tls_receiver(&dir, "server"), tls_receiver(&dir, "stranger"));
    let identity = "--tls-cert client.pem --tls-key client.key --export-timeout 3";

    let agent = dir.start(&format!("--otlp {} {identity}", server.url));
    agent.wait_for_stderr("UnknownIssuer");
    drop(agent);
    assert!(server.requests().is_empty());

    let urls = format!("--otlp {} --pyroscope {}", server.url, stranger.url);
    let agent = dir.start(&format!("{urls} {identity} --tls-ca ca.pem"));
    assert!(super::otlp::total(&server.wait_for(2)[0]) > 0);
    agent.wait_for_stderr("not valid for name");
    drop(agent);
    assert!(stranger.requests().is_empty());

    // The agent uses the system's certificates, from the place that the environment names.
    let mut agent = dir.agent(&format!("--pyroscope {} {identity}", server.url));
    let agent = dir.spawn(agent.env("SSL_CERT_FILE", dir.path("ca.pem")));
    agent.wait_for_metric(r#"export_attempts_total{sink="pyroscope",result="accepted"}"#, 1);
}

#[test]
fn secrets_reach_their_own_back_end_and_no_log() {
    let Some(dir) = WorkDir::new() else { return };
    let echo = |text: &str| Receiver::new(&[Response::Answer(401, "", text.into()), OK]);
    let (otlp, pyroscope) =
        (echo("bad token secret-a"), echo("Basic secret-b is wrong for /secret-path?secret-query"));
    fs::write(dir.path("headers"), "Authorization: Basic secret-b\r\n").unwrap();
    let urls =
        format!("--otlp {} --pyroscope {}/secret-path?secret-query", otlp.url, pyroscope.url);
    let mut agent = dir.agent(&format!("{urls} --pyroscope-headers-file headers"));
    agent.env("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20secret-a");
    let agent =
        dir.spawn(agent.env("EHBPF_PYROSCOPE_HEADERS", "X-Scope-OrgID=7,authorization=old"));
    let (first, second) = (&otlp.wait_for(2)[0].headers, &pyroscope.wait_for(2)[0].headers);
    assert_eq!((&*first["authorization"], first.get("x-scope-orgid")), ("Bearer secret-a", None));
    assert_eq!((&*second["authorization"], &*second["x-scope-orgid"]), ("Basic secret-b", "7"));

    let replace = |text| {
        fs::write(dir.path("next"), text).unwrap();
        fs::rename(dir.path("next"), dir.path("headers")).unwrap();
    };
    replace("secret-c\n");
    agent.wait_for_stderr("headers: line 1 is not");
    replace("Authorization: secret-d");
    eventually(|| {
        pyroscope.requests().pop().filter(|last| last.headers["authorization"] == "secret-d")
    });
    let shown = agent.get("/metrics").1 + &agent.stop();
    assert!(!shown.contains("secret") && shown.contains("bad token ***"), "{shown}");
}

#[test]
fn bad_arguments_are_refused_before_the_run() {
    let Some(dir) = WorkDir::new() else { return };
    fs::write(dir.path("token"), "secret").unwrap();
    let receiver = Receiver::new(&[OK]);
    let (url, address) = (&receiver.url, receiver.url.trim_start_matches("http://"));
    for (arguments, status, message) in [
        (String::new(), 2, "--otlp <URL>|--pyroscope <URL>|--output-dir <DIR>"),
        (format!("--otlp {address}"), 2, "starts with http://"),
        (format!("--otlp http://me:secret@{address}"), 2, "--otlp-headers-file"),
        (format!("--otlp {url}99999"), 2, "no valid host and port"),
        (format!("--otlp {url} --otlp-headers-file token"), 125, "token: line 1"),
        (format!("--otlp {url} --otlp-headers-file /dev/zero"), 125, "over 4 MiB"),
        (format!("--otlp {url} --tls-ca token"), 125, "token holds no PEM certificate"),
        (format!("--otlp {url} --label a-b=c"), 2, "a key starts with"),
        (format!("--otlp {url} --label container.id=c"), 2, "sets `container.id` itself"),
        (format!("--otlp {url} --label a.b=c --label a_b=d"), 2, "given twice"),
        (format!("--otlp {url} --interval 0"), 2, "from 100ms"),
        (format!("--otlp {url} --metrics-addr {address}"), 125, "can't serve metrics"),
        ("--output-dir token/below".to_owned(), 125, "--output-dir token/below"),
    ] {
        let output = dir.ehbpf(&format!("agent {arguments} -- touch ran")).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{arguments}: {stderr}");
        assert!(stderr.contains(message) && !stderr.contains("secret"), "{arguments}: {stderr}");
    }
    assert!(!dir.path("ran").exists());
}
