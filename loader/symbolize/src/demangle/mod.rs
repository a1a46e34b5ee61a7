//! Demangles C++, Rust and D symbols.

mod cpp;
mod d;

use std::borrow::Cow;
use std::fmt::{self, Write};

use ehbpf_elf::limits::MAX_NAME_BYTES;

/// Demangles a C++, Rust or D symbol, leaving out parameters, return type, hash and clone suffix.
/// Any other name only loses what a linker appended: `@VERSION`, `.llvm.HASH` and Go's `.abi0`.
pub fn demangle(symbol: &str) -> Cow<'_, str> {
    let symbol = without_version(symbol);
    if let Some(name) = demangle_mangled(symbol) {
        return name.into();
    }
    let symbol = symbol.split_once(".llvm.").map_or(symbol, |(name, _)| name);
    symbol.strip_suffix(".abi0").unwrap_or(symbol).into()
}

/// Returns the demangled name, or `None` if `symbol` is not a mangled name that we can read.
pub(crate) fn demangle_mangled(symbol: &str) -> Option<String> {
    if symbol.starts_with("_D") {
        return d::demangle(symbol);
    }
    let is_mangled = symbol.starts_with("_Z") || symbol.starts_with("_R");
    is_mangled.then(|| rust(symbol).or_else(|| cpp::demangle(symbol)))?
}

fn without_version(symbol: &str) -> &str {
    match symbol.split_once('@') {
        Some((name, version)) if !name.is_empty() && version != "plt" => name,
        _ => symbol,
    }
}

fn rust(symbol: &str) -> Option<String> {
    // The legacy scheme is a subset of C++'s, told apart by a last component `h` + 16 hex digits.
    let end = if symbol.starts_with("_R") {
        symbol.find('.').unwrap_or(symbol.len())
    } else {
        let mut ends = symbol.rmatch_indices("17h").map(|(hash, _)| hash + 20);
        ends.find(|&end| symbol.as_bytes().get(end - 1) == Some(&b'E'))?
    };
    let demangled = rustc_demangle::try_demangle(&symbol[..end]).ok()?;
    let mut name = BoundedString::default();
    write!(name, "{demangled:#}").ok()?;
    Some(name.0)
}

/// A string that refuses to grow past [`MAX_NAME_BYTES`]. Back references let a short symbol stand
/// for an exponentially long name.
#[derive(Default)]
struct BoundedString(String);

impl Write for BoundedString {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_NAME_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn crafted_names_stay_mangled() {
        let doubled = (0..34).map(|at| char::from_digit(at + 1, 36).unwrap().to_ascii_uppercase());
        let doubled = String::from_iter(doubled.map(|at| format!("S_IS{at}_S{at}_E")));
        for symbol in [
            // A backtracking parser would read each level of this twice.
            format!("_Z1aI{}!", "L1aI".repeat(40)),
            format!("_Z1aI{}iE", "P".repeat(60_000)),
            format!("_ZN{}E", "1a".repeat(30_000)),
            format!("_Z1aI1bS_IiE{doubled}E"),
            "_Z1aIS9_E".into(),
            // These are valid, but we can't print them correctly.
            "_ZW3mod1fIS_1AEvv".into(),
            "_ZN2CvcvOT_IRiEEv".into(),
            "_Z3valIJXadixL_Z3arrELl1EEEEvv".into(),
            "_Z1\u{e9}".into(),
            format!("_D1aF{}iZv", "P".repeat(60_000)),
            format!("_D1a{}", "FS1a".repeat(60)),
            "_D1a__T1bVAiA99999999999nZ1bFZv".into(),
            "_D1\u{e9}Qa".into(),
            "_DYNAMIC".into(),
        ] {
            assert_eq!(demangle(&symbol), symbol);
        }
    }

    #[test]
    fn back_references_that_compilers_number_differently_are_unknown() {
        for (symbol, name) in [
            // gcc 12 and clang 14 on a lambda that takes `(B, C, D, B)` and initializes a variable.
            ("_Z4callIN1vMUl1B1C1DS0_E_EEvT_", "call<v::{lambda(B, C, D, ?)#1}>"),
            ("_Z4callIN1vMUl1B1C1DS1_E_EEvT_", "call<v::{lambda(B, C, D, ?)#1}>"),
            // Only a compiler that counts the variable can refer to the last substitution.
            ("_Z4callIN1vMUl1BPS1_S1_E_EEvT_", "call<v::{lambda(B, B*, B)#1}>"),
            // Both on a lambda that takes `(B, C*)`, in a function whose signature has `T::in::n`.
            (
                "_Z4callIZ1fI1AEv1NIXsrNT_2inE1nEE1B1C1DEUlS6_PS7_E_EvT_",
                "call<f<A>::{lambda(?, ?*)#1}>",
            ),
            (
                "_Z4callIZ1fI1AEv1NIXsrNT_2inE1nEE1B1C1DEUlS5_PS6_E_EvT_",
                "call<f<A>::{lambda(?, ?*)#1}>",
            ),
            // A reference to what comes before the doubtful part has one meaning.
            ("_Z4callIZ1fI1AEv1NIXsrNT_2inE1nEEEUlS1_E_EvT_", "call<f<A>::{lambda(A)#1}>"),
            // With `Box<T>::n` instead, the syntax shows the compiler.
            (
                "_Z4callIZ1fI1AEv1NIXsr3BoxIT_E1nEE1B1C1DEUlS7_PS8_E_EvT_",
                "call<f<A>::{lambda(B, C*)#1}>",
            ),
            (
                "_Z4callIZ1fI1AEv1NIXsr3BoxIT_EE1nEE1B1C1DEUlS5_PS6_E_EvT_",
                "call<f<A>::{lambda(B, C*)#1}>",
            ),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn names_are_as_people_write_them() {
        for (symbol, name) in [
            ("main", "main"),
            ("inner.cold", "inner.cold"),
            ("inner.llvm.1234", "inner"),
            ("free@@GLIBC_2.2.5", "free"),
            ("free@plt", "free@plt"),
            ("runtime.goexit.abi0", "runtime.goexit"),
            ("_Z3fooi.isra.0", "foo"),
            ("_ZN12_GLOBAL__N_16hiddenEv", "(anonymous namespace)::hidden"),
            ("_ZNK1a4GridIdLi3EEclEv", "a::Grid<double, 3>::operator()"),
            ("_ZN1a5visitIiEEvT_", "a::visit<int>"),
            ("_ZN5chain4main17h0123456789abcdefE.llvm.77", "chain::main"),
            ("_ZN5chain4main17h0123456789abcdefE.12", "chain::main"),
            ("_RNvCs1234_5chain4main", "chain::main"),
            ("_ZZ1fvENKUlvE_clEv", "f::{lambda()#1}::operator()"),
            ("_ZZ3runRKSsiENKUliE_clEi", "run::{lambda(int)#1}::operator()"),
            ("_ZZNKR1A1fEPFviEEN1B1gEv", "A::f::B::g"),
            (
                "_ZZZ1fiENKUlvE_clEvENKUlcE_clEc",
                "f::{lambda()#1}::operator()::{lambda(char)#1}::operator()",
            ),
            (
                "_ZZN12_GLOBAL__N_11fENS_1AEENKUlvE_clEv",
                "(anonymous namespace)::f::{lambda()#1}::operator()",
            ),
            ("_Z4callIZ1fiEUlvE_EvT_", "call<f::{lambda()#1}>"),
            ("_ZN1AIFviEE1fEv", "A<void (int)>::f"),
            ("_ZThn16_N1D1gEv", "non-virtual thunk to D::g"),
            ("_ZTv0_n24_NK1D3a_bEv", "virtual thunk to D::a_b"),
            ("_ZTch0_v0_n32_N1D5cloneEv", "covariant return thunk to D::clone"),
            ("_ZThn16", "_ZThn16"),
            ("_ZN1a2eqIcEEN1b9enable_ifIXsrSt9__is_charIT_E7__valueEbE4typeEv", "a::eq<char>"),
            (
                "_ZNSsC1Ev",
                "std::basic_string<char, std::char_traits<char>, std::allocator<char> >::basic_string",
            ),
            ("_ZNSo3putEc", "std::ostream::put"),
            ("_ZN1AIiJEED2Ev", "A<int>::~A"),
            ("_ZN1A4nameB5cxx11Ev", "A::name[abi:cxx11]"),
            ("_ZN1AcvPT_IcEEv", "A::operator char*<char>"),
            ("_ZN1AltIiEEbT_", "A::operator< <int>"),
            ("_Znam", "operator new[]"),
            ("_Z1fIPFvPKcES1_RA3_iEvv", "f<void (*)(char const*), char const*, int (&) [3]>"),
            ("_Z1fIM1AKFivOEMS0_iEvv", "f<int (A::*)() const &&, int A::*>"),
            ("_Z1fILb1ELin2ELm3EXadL_Z1giEEEvv", "f<true, -2, (unsigned long)3, &g>"),
            ("_ZZ1fvENKUlOT_E0_clIiEEDaS0_", "f::{lambda(auto:1&&)#2}::operator()<int>"),
            ("_ZZ1fIiEDTcl1gfp_EET_EN1B1hEv", "f<int>::B::h"),
            // The same function, from clang and from gcc.
            ("_ZZ1fIiEN1eIXsr1tIT_EE1vEE1rEvEN1B1hEv", "f<int>::B::h"),
            ("_ZZ1fIiEN1eIXsr1tIT_E1vEE1rEvEN1B1hEv", "f<int>::B::h"),
            // A parameter that stands for itself.
            ("_ZN1AcvT_IT_EEv", "A::operator auto:1<auto:1>"),
            ("_Z1fILd3ff8000000000000EEvv", "f<(double)[3ff8000000000000]>"),
            ("_ZTV1A", "vtable for A"),
            ("_ZTC1A0_1B", "construction vtable for B-in-A"),
            ("_D6fibers7produceFZv", "fibers.produce"),
            (
                "_D4core6thread5fiber5Fiber9switchOutMFNbNiZv.cold",
                "core.thread.fiber.Fiber.switchOut",
            ),
            (
                "_D4core6thread8osthread6Thread7getThisFNbNiNfZCQBtQBrQBnQBh",
                "core.thread.osthread.Thread.getThis",
            ),
            ("_D1m__T4sortVAyaa1_3cTAiZQsFQhZv", "m.sort"),
            ("_D1m5outerFS1m1SMPiZ5innerMFZv", "m.outer.inner"),
            ("_Znot_mangled!", "_Znot_mangled!"),
        ] {
            assert_eq!(demangle(symbol), name);
            assert_eq!(demangle(name), name);
        }
    }
}
