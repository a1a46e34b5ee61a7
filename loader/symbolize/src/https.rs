//! The HTTP client that all of ehbpf uses: rustls, with cryptography that builds no C.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, ClientCert, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Trusts `roots`, or else what the system does.
pub fn client(roots: Option<RootCerts>, identity: Option<ClientCert>) -> ConfigBuilder<AgentScope> {
    static SYSTEM: LazyLock<RootCerts> = LazyLock::new(|| {
        let system = rustls_native_certs::load_native_certs().certs;
        system.iter().map(|der| Certificate::from_der(der).to_owned()).into()
    });
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls_graviola::default_provider().into())
        .root_certs(roots.unwrap_or_else(|| SYSTEM.clone()))
        .client_cert(identity);
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("ehbpf/", env!("CARGO_PKG_VERSION")))
}

/// Makes a request. The cryptography asserts that the CPU has what it needs: on x86-64, ADX and AVX2.
pub fn call<T>(request: impl FnOnce() -> T) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(request))
        .map_err(|_| io::Error::other("this CPU is too old for our HTTPS"))
}
