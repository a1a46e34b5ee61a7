//! Rules that are added or replaced while a table is in use.

use ehbpf_compiler::amend::{Amender, defer_gaps};
use ehbpf_compiler::rows::Rows;
use ehbpf_compiler::{Analysis, MachineCode, compile_with};

use super::*;

#[test]
fn code_that_is_analysed_on_demand_gets_the_rules_that_it_would_up_front() {
    for machine in ["x86_64", "aarch64"] {
        let flags = "-nostdlib -static -s -O2 -fno-asynchronous-unwind-tables -fno-unwind-tables";
        let filler = "-I../verifier-tests/workloads/src ../verifier-tests/workloads/src/filler.S";
        let command = format!("{machine}-linux-gnu-gcc {flags} -DFIRST=200 {filler}");
        let Some(elf) = build(&command, "stale.c") else { continue };
        let (elf, whole) = (&elf[..], compile(&elf).unwrap());
        let lazy = compile_with(&elf, None, Analysis::OnDemand).unwrap();
        assert!(lazy.summary().is_cut_short && !whole.summary().is_cut_short);
        assert!(lazy.summary().rows < 100 && whole.summary().rows > 30_000);

        let deferred = defer_gaps(&elf, &lazy).unwrap();
        let rows = Vec::from_iter(whole.rows());
        let wanted = rows.iter().step_by(1001).chain(&rows[rows.len() - 6..]);
        let addresses = Vec::from_iter(wanted.map(|row| row.start));
        let amended = Amender::default().amend(&elf, &deferred, &addresses, &Rows::default());
        let amended = amended.unwrap();
        for address in addresses {
            let [found, expected] = [&amended, &whole].map(|it| it.table().lookup(address));
            assert_eq!(found, expected, "{machine} at {address:#x}");
        }
        let pending =
            rows.iter().filter(|row| amended.table().lookup(row.start) == Some(Rule::Pending));
        assert!(pending.count() > rows.len() / 2, "{machine}: far too much was analysed");
    }
}

#[test]
fn wrong_cfi_is_replaced_and_right_cfi_is_kept() {
    let x86_64 = [
        ("in_misses_push", "rsp_32 rbx_16"),
        ("before_early_frame", "rsp_8"),
        ("in_helper", "rsp_16 rbx_16"),
    ];
    let aarch64 = [
        ("in_misses_push", "sp_32 at_8 x29_16"),
        ("before_early_frame", "sp_0 in_x30"),
        ("in_helper", "sp_16 at_8 x29_16"),
    ];
    for (arch, expected) in [(Arch::X86_64, x86_64), (Arch::Aarch64, aarch64)] {
        let Some(elf) = assemble(arch, "-static", "../repairs.S") else { continue };
        let labels = symbols(&elf);
        let address = |name: &str| labels.iter().find(|label| label.0 == name).unwrap().1;
        let (artifact, code) = (compile(&elf).unwrap(), MachineCode::new(elf.clone()).unwrap());
        for right in ["_start", "cold_part"] {
            code.audit(artifact.table(), address(right));
            assert!(code.take_repairs().is_none(), "{arch}: {right}");
        }
        expected.iter().for_each(|(label, _)| code.audit(artifact.table(), address(label)));
        let repairs = code.take_repairs().unwrap();
        let repaired = Amender::default().amend(&&elf[..], &artifact, &[], &repairs).unwrap();
        for (label, rule) in expected {
            assert_eq!(describe(arch, repaired.table().lookup(address(label))), rule, "{label}");
        }
    }
}
