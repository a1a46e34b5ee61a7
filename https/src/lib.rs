//! The HTTP client that all of ehbpf uses: rustls, with cryptography that builds no C.
//!
//! This is a part of `ehbpf`, and has no stable interface of its own.
#![warn(missing_docs)]

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, ClientCert, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// The start of the message with which graviola panics if the CPU lacks an instruction that it needs.
const CPU_ASSERTION: &str = "graviola requires ";

/// Starts the configuration of a client. It trusts `roots`, or the system's certificates if that
/// is `None`, and presents `identity` to servers that ask for a client certificate.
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

/// Runs `request`, and turns a panic in it into an error. Every request must be made through this
/// function, because a panic is the only way in which graviola reports a CPU that is too old.
pub fn call<T>(request: impl FnOnce() -> T) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(request)).map_err(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref().copied()).unwrap_or("no message");
        io::Error::other(match message.strip_prefix(CPU_ASSERTION) {
            Some(needs) => {
                let features = needs.split(" CPU support").next().unwrap_or(needs);
                format!("this CPU is too old for our HTTPS, which needs {features}")
            }
            None => format!("the request met a bug in ehbpf ({message}); please report it"),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::call;

    #[test]
    fn only_the_check_of_the_cpu_blames_the_cpu() {
        let error = |request: fn()| call(request).unwrap_err().to_string();
        assert_eq!(
            error(|| panic!("graviola requires aes, neon, pmull, and sha2 CPU support")),
            "this CPU is too old for our HTTPS, which needs aes, neon, pmull, and sha2"
        );
        for (request, cause) in [
            ((|| panic!("a bad header")) as fn(), "a bad header"),
            (|| panic!("a length of {}", std::hint::black_box(7)), "a length of 7"),
            (|| std::panic::panic_any(7), "no message"),
        ] {
            let said = error(request);
            assert!(said.contains(cause) && !said.contains("CPU"), "{said}");
        }
    }
}
