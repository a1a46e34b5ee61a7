//! A `.debug_frame` that describes another build of the code.

use ehbpf_compiler::{Artifact, Fault, Source, check, compile, compile_from};

use super::{build, describe, symbols};

#[test]
fn a_stale_debug_frame_gives_way_to_the_code() {
    for machine in ["x86_64", "aarch64"] {
        let with = |flags: &str| {
            let common = "-nostdlib -static -O2 -fno-asynchronous-unwind-tables -fno-unwind-tables";
            build(&format!("{machine}-linux-gnu-gcc {common} {flags}"), "stale.c")
        };
        let Some(old) = with("-g -DFIRST=200") else { continue };
        let source = |artifact: &Artifact, elf: &[u8], name: &str| {
            let (_, address) = symbols(elf).into_iter().find(|symbol| symbol.0 == name).unwrap();
            artifact.rows().find(|row| (row.start..row.end).contains(&address)).unwrap().source
        };
        assert_eq!(source(&compile(&old).unwrap(), &old, "first"), Source::DebugFrame);

        // One function is rewritten in place, or all of them move.
        for (flags, second) in
            [("-DFIRST=400", Source::DebugFrame), ("-DFIRST=200 -DSHIFT", Source::Code)]
        {
            let new = with(flags).unwrap();
            let (elf, debug) = (&new[..], &old[..]);
            let (artifact, by_code) =
                (compile_from(&elf, Some(&debug)).unwrap(), compile(elf).unwrap());
            assert_eq!(source(&artifact, elf, "first"), Source::Code, "{machine} {flags}");
            assert_eq!(source(&artifact, elf, "second"), second, "{machine} {flags}");
            for row in artifact.rows().filter(|row| row.source == Source::Code) {
                let expected = describe(artifact.arch(), by_code.table().lookup(row.start));
                assert_eq!(describe(artifact.arch(), Some(row.rule)), expected);
            }
            let findings = check(&artifact, &elf, Some(&debug)).unwrap().findings;
            assert!(findings.iter().all(|finding| finding.fault != Fault::Table), "{findings:?}");
        }
    }
}
