//! A GET request that gives up on a server that stalls.

use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// A server must send this much within the timeout, as elfutils demands too.
const BLOCK_BYTES: u64 = 100 << 10;

pub(super) struct Response {
    pub size: Option<u64>,
    blocks: Receiver<io::Result<Vec<u8>>>,
    timeout: Duration,
}

impl Response {
    /// `None` if the server doesn't have it.
    pub fn get(url: &str, timeout: Duration) -> io::Result<Option<Self>> {
        // Far from where a deadline would overflow.
        let timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls())
            .user_agent(concat!("ehbpf/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_send_request(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_recv_body(Some(Duration::from_secs(24 * 3600)));
        // The cryptography asserts that the CPU has what it needs: on x86-64, ADX and AVX2.
        let call = AssertUnwindSafe(|| config.build().new_agent().get(url).call());
        let no_tls = |_| io::Error::other("this CPU is too old for our HTTPS");
        let body = match catch_unwind(call).map_err(no_tls)? {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return Ok(None),
            Err(error) => return Err(error.into_io()),
        };
        let size = body.content_length();
        // The client can only time the body as a whole, so a thread reads while this one times.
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
        Ok(Some(Self { size, blocks, timeout }))
    }

    pub fn next_block(&mut self) -> io::Result<Option<Vec<u8>>> {
        match self.blocks.recv_timeout(self.timeout) {
            Ok(block) => block.map(Some),
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}

/// Trusts what the system does. A plain URL needs it too, as it may redirect to HTTPS.
fn tls() -> TlsConfig {
    static ROOTS: LazyLock<RootCerts> = LazyLock::new(|| {
        let system = rustls_native_certs::load_native_certs().certs;
        system.iter().map(|der| Certificate::from_der(der).to_owned()).into()
    });
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls_graviola::default_provider().into())
        .root_certs(ROOTS.clone())
        .build()
}
