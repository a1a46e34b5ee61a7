//! A GET request that gives up on a server that stalls.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

/// A server must send this much within each timeout. elfutils has the same rule.
const BLOCK_BYTES: u64 = 100 << 10;

pub(super) struct ResponseBody {
    pub size: Option<u64>,
    blocks: Receiver<io::Result<Vec<u8>>>,
    timeout: Duration,
}

impl ResponseBody {
    /// Sends the request. The outer error means that the server didn't answer, and the inner error
    /// is the HTTP status of an answer that has no file.
    pub fn get(url: &str, timeout: Duration) -> io::Result<Result<Self, u16>> {
        // Cap the timeout, so that adding it to the current time can't overflow.
        let timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        // Even an HTTP URL needs the system's certificates, because it may redirect to HTTPS.
        let config = ehbpf_https::client(None, None)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_send_request(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_recv_body(Some(Duration::from_secs(24 * 3600)));
        let body = match ehbpf_https::call(|| config.build().new_agent().get(url).call())? {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(status)) => return Ok(Err(status)),
            Err(error) => return Err(error.into_io()),
        };
        let size = body.content_length();
        // ureq can only time the body as a whole. So another thread reads it, and this one times
        // each block.
        let (sender, blocks) = mpsc::sync_channel(4);
        let mut reader = body.into_reader();
        std::thread::Builder::new().spawn(move || {
            loop {
                let mut block = Vec::new();
                let read = reader.by_ref().take(BLOCK_BYTES).read_to_end(&mut block);
                if matches!(read, Ok(0)) || sender.send(read.map(|_| block)).is_err() {
                    break;
                }
            }
        })?;
        Ok(Ok(Self { size, blocks, timeout }))
    }

    /// Returns the next part of the body, or `None` at its end.
    pub fn next_block(&mut self) -> io::Result<Option<Vec<u8>>> {
        match self.blocks.recv_timeout(self.timeout) {
            Ok(block) => block.map(Some),
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}
