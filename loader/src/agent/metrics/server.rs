//! Serves the metrics over HTTP, one request a connection.
//!
//! It answers only one path, which is not worth a server framework and its async runtime. `ureq` is
//! only a client.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use super::Metrics;

pub const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9743);
/// The number of serving threads. A client that stalls holds one for at most `CLIENT_TIMEOUT`.
const THREADS: usize = 4;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REQUEST_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricsAddress {
    Off,
    At(SocketAddr),
}

/// Parses `--metrics-addr`. A port with no host means the loopback address.
pub fn address(text: &str) -> Result<MetricsAddress, String> {
    if text == "off" {
        return Ok(MetricsAddress::Off);
    }
    let port = text.strip_prefix(':').unwrap_or(text).parse().ok();
    let address = port.map(|port| SocketAddr::new(DEFAULT_ADDRESS.ip(), port));
    let address = address.or_else(|| text.to_socket_addrs().ok()?.next());
    let expected = "expected a port, an address such as 0.0.0.0:9743 or [::1]:9743, or `off`";
    address.map(MetricsAddress::At).ok_or_else(|| expected.to_owned())
}

pub fn serve(listener: TcpListener, metrics: &Arc<Metrics>) -> io::Result<()> {
    let listener = Arc::new(listener);
    for _ in 0..THREADS {
        let (listener, metrics) = (listener.clone(), metrics.clone());
        Builder::new().name("ehbpf-metrics".into()).spawn(move || {
            for stream in listener.incoming() {
                match stream {
                    // A failed connection is the client's problem, so it is ignored.
                    Ok(stream) => drop(answer(stream, &metrics)),
                    // We are most likely out of descriptors, so an immediate retry would fail too.
                    Err(_) => std::thread::sleep(CLIENT_TIMEOUT),
                }
            }
        })?;
    }
    Ok(())
}

fn answer(mut stream: TcpStream, metrics: &Metrics) -> io::Result<()> {
    let head = read_head(&mut stream)?;
    let mut words = head.split([' ', '?']);
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (status, body) = match (method, path) {
        ("GET" | "HEAD", "/metrics") => ("200 OK", metrics.text()),
        ("GET" | "HEAD", _) => ("404 Not Found", "The metrics are at /metrics.\n".to_owned()),
        _ => ("405 Method Not Allowed", String::new()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == "HEAD" { "" } else { &body }
    );
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    stream.write_all(response.as_bytes())
}

/// Reads the request's whole head. Closing a socket with unread data would reset the connection.
fn read_head(stream: &mut TcpStream) -> io::Result<String> {
    let (deadline, mut head) = (Instant::now() + CLIENT_TIMEOUT, String::new());
    while !head.contains("\r\n\r\n") && !head.contains("\n\n") {
        // Once the deadline has passed, the timeout is zero, which makes this fail.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let mut block = [0; 2048];
        let length = stream.read(&mut block)?;
        if length == 0 || head.len() > MAX_REQUEST_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        head += &String::from_utf8_lossy(&block[..length]);
    }
    Ok(head)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_that_is_spelled_out_leaves_loopback() {
        let at = |text: &str| Ok(MetricsAddress::At(text.parse().unwrap()));
        assert_eq!(address("80"), at("127.0.0.1:80"));
        assert_eq!(address(":80"), at("127.0.0.1:80"));
        assert_eq!(address("0.0.0.0:80"), at("0.0.0.0:80"));
        assert_eq!(address("[::1]:80"), at("[::1]:80"));
        assert!(address("70000").is_err() && address("127.0.0.1").is_err());
        assert!(DEFAULT_ADDRESS.ip().is_loopback());
    }
}
