//! The agent's peers, on loopback: an OTLP receiver that accepts everything, and a metrics scraper.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

/// Starts the OTLP receiver, and returns its URL.
pub fn start_receiver() -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(accept(stream)))
    });
    Ok(url)
}

fn accept(stream: TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(&stream);
    loop {
        let head = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let lengths = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let length = lengths.last().ok_or(io::ErrorKind::UnexpectedEof)?;
        io::copy(&mut (&mut reader).take(length), &mut io::sink())?;
        (&stream).write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")?;
    }
}

#[derive(Default)]
pub struct Metrics(String);

impl Metrics {
    pub fn scrape(address: &str) -> Result<Self> {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
        Ok(Self(io::read_to_string(stream)?))
    }

    /// Adds up the series of this metric whose labels contain `label`.
    pub fn sum(&self, name: &str, label: &str) -> u64 {
        let series =
            self.0.lines().filter_map(|line| line.strip_prefix("ehbpf_")?.strip_prefix(name));
        let wanted = series.filter(|rest| rest.contains(label));
        wanted.filter_map(|rest| rest.rsplit(' ').next()?.parse::<u64>().ok()).sum()
    }
}
