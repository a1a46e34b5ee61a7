//! The compiler: from a binary or an expression to an artifact, and from an artifact to a stack.

#[expect(dead_code)]
#[path = "../../../compiler/tests/unwind/handmade.rs"]
mod handmade;

use std::ops::Range;
use std::sync::LazyLock;

use ehbpf_compiler::amend::{Amender, defer_gaps};
use ehbpf_compiler::expression::Op;
use ehbpf_compiler::{
    Artifact, Cfa, Code, Fault, FrameAddress, MachineCode, RegisterRule, Registers, Rule, Table,
    Walker, Witness, check, compile, first_impossible_caller,
};

use crate::Target;
use handmade::{CODE, EhFrame, with_expression};

const BINARIES: &[&str] = &["code-", "go-", "debug-frame"];
/// Only this many rows are walked, since the rest of a long table is much like its start.
const WALKED_ROWS: usize = 256;

pub const ELF: Target = Target {
    name: "elf",
    seeds: |binaries| binaries.named(BINARIES),
    run: |elf| {
        // Chunks and the check take most of the time, so few inputs get them.
        let artifact = match crc32fast::hash(elf) % 8 {
            0 => compile_and_check(elf).map(|(artifact, _)| artifact),
            _ => compile(elf).ok(),
        };
        let Some(artifact) = artifact else { return false };
        assert_eq!(Artifact::from_bytes(&artifact.to_bytes()).unwrap(), artifact);
        assert!(artifact.matches(&elf, None).unwrap());
        walk(artifact.table())
    },
};

/// A binary, whose rows' ends stand for callees and for return addresses.
pub const PROOF: Target = Target {
    name: "proof",
    seeds: |binaries| binaries.named(BINARIES),
    run: |elf| {
        let (Ok(artifact), Ok(code)) = (compile(elf), MachineCode::new(elf.to_vec())) else {
            return false;
        };
        let witness = Witness { code: &code, table: artifact.table(), bias: 0 };
        for (row, _) in artifact.table().ranges().take(WALKED_ROWS) {
            for return_address in row.clone().take(64) {
                let frames = [FrameAddress::Pc(row.end), FrameAddress::Return(return_address)];
                let prove = || first_impossible_caller(frames, |_| None, |_| Some(witness));
                assert_eq!(prove(), prove(), "the kept verdict differs");
                code.audit(artifact.table(), return_address);
            }
        }
        true
    },
};

/// A binary, whose gaps are analysed on demand and whose wrong CFI is repaired.
pub const AMEND: Target = Target {
    name: "amend",
    seeds: |binaries| binaries.named(BINARIES),
    run: |elf| {
        let (Ok(artifact), Ok(code)) = (compile(elf), MachineCode::new(elf.to_vec())) else {
            return false;
        };
        let Ok(deferred) = defer_gaps(&elf, &artifact) else { return false };
        let rows = deferred.table().ranges().take(WALKED_ROWS);
        let addresses = Vec::from_iter(rows.map(|(row, _)| row.start.midpoint(row.end)));
        addresses.iter().for_each(|&address| code.audit(deferred.table(), address));
        let repairs = code.take_repairs().unwrap_or_default();
        let Ok(amended) = Amender::default().amend(&elf, &deferred, &addresses, &repairs) else {
            return false;
        };
        for address in addresses {
            assert_ne!(amended.table().lookup(address), Some(Rule::Pending));
        }
        walk(amended.table())
    },
};

/// The first byte chooses the architecture, and which rule the expression is for.
pub const EXPRESSION: Target = Target {
    name: "expression",
    seeds: |_| {
        let plt = b"\x77\x08\x80\0\x3f\x1a\x3b\x2a\x33\x24\x22";
        let branches = b"\x73\0\x28\x05\0\x76\x10\x2f\x03\0\x77\x08\x06";
        let loops = b"\x76\0\x33\x31\x1c\x12\x28\xfa\xff\x13";
        let expressions = [&b"\x76\x78\x06\x23\x08"[..], plt, branches, loops];
        (0..8).flat_map(|choice| expressions.map(|bytes| [&[choice], bytes].concat())).collect()
    },
    run: |input| {
        let Some((&choice, expression)) = input.split_first() else { return false };
        let (frames, returns) = match choice & 1 {
            0 => (EhFrame::new(), 16),
            _ => (EhFrame::aarch64("", 4, 30), 30),
        };
        let uses = [&[0x0f][..], &[0x10, returns], &[0x16, returns], &[0x10, 3]];
        let instruction = with_expression(uses[usize::from(choice >> 1) % 4], expression);
        let elf = frames.fde(CODE, 16, &instruction).elf_with(&[CODE], 16);
        let (artifact, faults) = compile_and_check(&elf).unwrap();
        if artifact.table().lookup(CODE).is_some_and(|rule| is_within_limits(&rule)) {
            assert!(!faults.contains(&Fault::Table), "gimli gives another value");
        }
        walk(artifact.table())
    },
};

/// An artifact, or else a bare table.
pub const ARTIFACT: Target = Target {
    name: "artifact",
    seeds: |binaries| {
        let compiled = |elf: &Vec<u8>| {
            let (artifact, _) = compile_and_check(elf).unwrap();
            [artifact.to_bytes(), artifact.table().as_bytes().to_vec()]
        };
        binaries.named(BINARIES).iter().flat_map(compiled).collect()
    },
    run: |input| {
        let Ok(artifact) = Artifact::from_bytes(&sealed(input)) else {
            return Table::from_bytes(input).is_ok_and(|table| walk(&table));
        };
        artifact.rows().for_each(|row| drop(row.rule.display(artifact.arch()).to_string()));
        if let Some(chunks) = artifact.chunks() {
            chunks.listing();
            chunks.plan(artifact.table()).modules().for_each(drop);
            let runner = chunks.runner();
            for (row, _) in artifact.table().ranges().take(WALKED_ROWS) {
                let registers = &mut Registers::of(artifact.arch(), row.start, 0x8000);
                let _ = runner.step(row.start, 0, registers, &mut Some);
            }
        }
        walk(artifact.table())
    },
};

/// Compiles and checks a binary. Whatever it holds, its chunks must agree with its table.
fn compile_and_check(elf: &[u8]) -> Option<(Artifact, Vec<Fault>)> {
    let mut artifact = compile(elf).ok()?;
    artifact.generate_chunks(&elf).unwrap();
    let findings = check(&artifact, &elf, None).ok()?.findings;
    assert!(findings.iter().all(|finding| finding.fault != Fault::Chunk), "{findings:?}");
    Some((artifact, findings.iter().map(|finding| finding.fault).collect()))
}

/// Returns whether the table holds all of the rule, with no loop that could run out of steps.
fn is_within_limits(rule: &Rule) -> bool {
    let Rule::Frame(frame) = rule else { return false };
    let goes_back = |(at, op): (u16, &Op)| matches!(*op, Op::Branch(target) if target <= at);
    let is_straight = |ops: &[Op]| !(0..).zip(ops).any(goes_back);
    let rules = frame.registers.iter().map(|(_, rule)| rule);
    rules.chain([&frame.return_address]).all(|rule| match rule {
        RegisterRule::Undefined => false,
        RegisterRule::At(expression) | RegisterRule::Value(expression) => {
            is_straight(&expression.0)
        }
        _ => true,
    }) && !matches!(&frame.cfa, Cfa::Expression(expression) if !is_straight(&expression.0))
}

/// Patches in this compiler's fingerprint and a correct checksum, so that mutations reach the
/// decoders.
fn sealed(input: &[u8]) -> Vec<u8> {
    const CHECKSUM: Range<usize> = 12..16;
    const FINGERPRINT: Range<usize> = 16..24;
    static FRESH: LazyLock<Vec<u8>> =
        LazyLock::new(|| compile(&EhFrame::new().elf()).unwrap().to_bytes());
    let mut file = input.to_vec();
    if file.len() >= FINGERPRINT.end {
        file[FINGERPRINT].copy_from_slice(&FRESH[FINGERPRINT]);
        let checksum = crc32fast::hash(&file[CHECKSUM.end..]);
        file[CHECKSUM].copy_from_slice(&checksum.to_le_bytes());
    }
    file
}

/// Looks up rows, and walks from each through a stack that returns to the next.
fn walk(table: &Table) -> bool {
    table.to_string();
    let (arch, mut walker) = (table.arch(), Walker::new(8));
    for (row, number) in table.ranges().take(WALKED_ROWS) {
        for address in [row.start, row.end - 1] {
            assert_eq!(table.word_at(address), table.words()[number as usize]);
        }
        let mut registers = Registers::of(arch, row.start, 0x8000);
        for register in arch.callee_saved().iter().copied().chain(arch.link()) {
            registers.set(register, 0x8100);
        }
        let read = |_| Some(row.end.wrapping_add(1));
        let stack = walker.walk(&registers, read, |_| Code::Table { table, bias: 0 });
        assert!((1..=8).contains(&stack.frames.len()));
    }
    table.ranges().next().is_some()
}
