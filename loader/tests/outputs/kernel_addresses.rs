//! Profiles that hold the kernel's real addresses, as those of 0.1.0 do. `report` must not pass
//! those on.

use std::fs;

use ehbpf::output::read_profile;
use object::{Object, ObjectSymbol};
use prost::encoding::{bytes, uint64};

use super::Scratch;

const LINKED_TEXT: u64 = 0xffff_ffff_8100_0000;
/// This `_text` is so high that the modules are near enough to be mistaken for a part of the image.
const TEXT: u64 = 0xffff_ffff_bd20_0000;
const IN_MODULE: u64 = 0xffff_ffff_c012_3456;
const KERNEL: &str = "[kernel.kallsyms]_text";

/// Appends a message to the profile as `field`. It holds `inner`, and then each number under its
/// own field.
fn push(profile: &mut Vec<u8>, field: u32, numbers: &[(u32, u64)], inner: &[u8]) {
    let mut message = inner.to_vec();
    numbers.iter().for_each(|(field, number)| uint64::encode(*field, number, &mut message));
    bytes::encode(field, &message, profile);
}

/// Returns a profile with one mapping, of build ID `ab12`, and one sample for each frame.
fn pprof(comment: &str, mapping: &str, start: u64, frames: &[(u64, &str)]) -> Vec<u8> {
    let mut profile = Vec::new();
    let strings = ["", comment, mapping, "ab12", "samples", "count"];
    for text in strings.into_iter().chain(frames.iter().map(|frame| frame.1)) {
        bytes::encode(6, &text.as_bytes().to_vec(), &mut profile);
    }
    uint64::encode(13, &1, &mut profile);
    push(&mut profile, 1, &[(1, 4), (2, 5)], &[]);
    let limit = if mapping == KERNEL { u64::MAX } else { start + 0x1000 };
    push(&mut profile, 3, &[(1, 1), (2, start), (3, limit), (5, 2), (6, 3)], &[]);
    for (id, &(address, _)) in (1..).zip(frames) {
        let mut line = Vec::new();
        push(&mut line, 4, &[(1, id)], &[]);
        push(&mut profile, 4, &[(1, id), (2, 1), (3, address)], &line);
        push(&mut profile, 5, &[(1, id), (2, strings.len() as u64 - 1 + id)], &[]);
        push(&mut profile, 2, &[(1, id), (2, 1)], &[]);
    }
    profile
}

/// Saves `old` again in every format, and asserts that none has a kernel address, as text or as a
/// protobuf varint. Returns the addresses of the new profile's locations.
#[track_caller]
fn save_again(scratch: &Scratch, old: impl AsRef<[u8]>) -> Vec<u64> {
    scratch.put("old", old);
    let names = ["new.folded", "new.svg", "new.json", "new.txt", "new.pprof"];
    scratch.report(&format!("old -o {}", names.join(" -o ")));
    let new = read_profile(&scratch.path("new.pprof")).unwrap();
    let files = names[..4].iter().map(|name| fs::read(scratch.path(name)).unwrap());
    for bytes in files.chain([ehbpf::output::pprof::encode(&new)]) {
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains("0xffff"), "{text}");
        assert!(!text.contains(&(IN_MODULE - TEXT).to_string()), "{text}");
        let numbers =
            (0..bytes.len()).flat_map(|at| prost::encoding::decode_varint(&mut &bytes[at..]));
        assert_eq!(numbers.filter(|n| (0xffff << 48..u64::MAX << 8).contains(n)).count(), 0);
    }
    new.locations().map(|(_, location)| location.address).collect()
}

#[test]
fn an_old_recording_passes_on_only_offsets_in_the_image() {
    let scratch = Scratch::new();
    let frames = [
        (TEXT + 0x1234, "vfs_read"),
        (TEXT + 0x2000, "[kernel+0xffffffffbd202000]"),
        (IN_MODULE, "fuse_open"),
        (IN_MODULE + 1, "[kernel+0xffffffffc0123457]"),
    ];
    let addresses = save_again(&scratch, pprof("ehbpf format 1", KERNEL, TEXT, &frames));
    assert_eq!(addresses, [0x1234, 0x2000, 0, 0]);
    let folded = "[kernel+0x2000]_[k] 1\n[kernel]_[k] 1\nfuse_open_[k] 1\nvfs_read_[k] 1\n";
    assert_eq!(scratch.text("new.folded"), folded);
    assert_eq!(scratch.report("new.pprof -o -"), folded);

    // With `kptr_restrict`, 0.1.0 didn't learn where `_text` was.
    assert_eq!(save_again(&scratch, pprof("ehbpf format 1", KERNEL, 0, &frames[1..2])), [0]);
    save_again(&scratch, "app;[kernel+0xffffffffbd202000]_[k];[kernel+0x20]_[k] 3\n");
    assert_eq!(scratch.text("new.folded"), "app;[kernel]_[k];[kernel+0x20]_[k] 3\n");
}

#[test]
fn nor_does_another_tools_profile_pass_any_on() {
    let scratch = Scratch::new();
    let old = pprof("perf", "[fuse]", IN_MODULE - 0x456, &[(IN_MODULE, "fuse_open")]);
    assert_eq!(save_again(&scratch, old), [0]);
    assert_eq!(scratch.text("new.folded"), "fuse_open 1\n");
}

#[test]
fn a_vmlinux_names_old_and_new_recordings() {
    let scratch = Scratch::new();
    scratch.put("kernel.c", "int from_vmlinux(int x) { return x * x; }\n");
    let link = format!(
        "-Wl,--build-id=0xab12,-Ttext-segment={LINKED_TEXT:#x},--defsym=_text=__executable_start"
    );
    let options =
        ["-g", "-nostdlib", "-static", "-efrom_vmlinux", "-fno-asynchronous-unwind-tables"];
    if scratch
        .tool("gcc", &[&options[..], &[&link, "-o", "vmlinux", "kernel.c"]].concat())
        .is_none()
    {
        return;
    }
    let image = fs::read(scratch.path("vmlinux")).unwrap();
    let image = object::File::parse(&*image).unwrap();
    let offset = image.symbol_by_name("from_vmlinux").unwrap().address() - LINKED_TEXT;
    let frames = [(TEXT + offset + 4, "recorded"), (IN_MODULE, "fuse_open")];
    save_again(&scratch, pprof("ehbpf format 1", KERNEL, TEXT, &frames));
    for name in ["old", "new.pprof"] {
        let folded = scratch.report(&format!("{name} --vmlinux vmlinux -o -"));
        assert_eq!(folded, "from_vmlinux_[k] 1\nfuse_open_[k] 1\n");
    }
}
