//! No output tells where KASLR put the kernel. The stock kernels have it on.

use ehbpf::output::read_profile;
use ehbpf::profile::ModuleKind;
use ehbpf_verifier_tests::guest::{Guest, KERNELS};

use super::recorded::part;
use super::recorder::PROGRAMS;

/// This script records frames in the image, in a module and in our own BPF programs.
const SCRIPT: &str = r#"
    insmod ./*overlay.ko; mkdir lower upper work merged; touch lower/file
    mount -t tmpfs none work; mkdir work/upper work/work
    mount -t overlay -o lowerdir=lower,upperdir=work/upper,workdir=work/work none merged
    work='./kernel hooks; ./kernel attributes merged/file'
    echo "==== symbols"; grep -E ' (_text|_etext|__x64_sys_mremap)$' /proc/kallsyms
    ehbpf record -F 97 --no-cache -o shown.pb.gz -o shown.folded -- sh -c "$work" 2>stderr
    ehbpf agent -F 97 --no-cache --metrics-addr off --output-dir agent -- sh -c "$work" 2>stderr
    cat agent/* >agent.pb.gz
    echo 2 >/proc/sys/kernel/kptr_restrict
    ehbpf record -F 97 --no-cache -o hidden.pb.gz -o hidden.folded -- ./kernel hooks 2>stderr
    for name in shown agent hidden; do echo "==== $name.pb"; zcat $name.pb.gz | od -An -v -tu1; done
    for name in shown hidden; do echo "==== $name.folded"; cat $name.folded; done"#;

#[test]
fn recordings_hold_only_offsets_in_the_image() {
    for guest in KERNELS.into_iter().filter_map(Guest::new) {
        let guest = guest.with_ehbpf().with_overlay_module().file(PROGRAMS.join("kernel"));
        check(&guest.run(SCRIPT));
    }
}

fn check(printed: &str) {
    let address_of = |name: &str| {
        let line =
            part(printed, "symbols").lines().find(|line| line.split(' ').nth(2) == Some(name));
        u64::from_str_radix(&line.unwrap()[..16], 16).unwrap()
    };
    let offset_of = |name| address_of(name) - address_of("_text");
    for name in ["shown", "agent", "hidden"] {
        let numbers = part(printed, &format!("{name}.pb")).split_whitespace();
        let bytes = Vec::from_iter(numbers.map(|number| number.parse::<u8>().unwrap()));
        let numbers =
            (0..bytes.len()).flat_map(|at| prost::encoding::decode_varint(&mut &bytes[at..]));
        assert_eq!(
            numbers.filter(|n| (0xffff << 48..u64::MAX << 8).contains(n)).count(),
            0,
            "{name}"
        );
        assert!(!String::from_utf8_lossy(&bytes).contains("0xffff"), "{name}");

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let profile = read_profile(file.path()).unwrap();
        let (mut in_call, mut in_module) = (0, 0);
        for (id, location) in profile.locations() {
            if profile[location.module].kind != ModuleKind::Kernel {
                continue;
            }
            assert!(location.address < offset_of("_etext"), "{name}: {location:x?}");
            match profile.names(id).frames.last().map(|frame| &profile[frame.function]) {
                Some("__x64_sys_mremap" | "__do_sys_mremap") => {
                    assert!(location.address.abs_diff(offset_of("__x64_sys_mremap")) < 0x8000);
                    in_call += 1;
                }
                Some(function)
                    if function.starts_with("ovl_") || function.starts_with("bpf_prog_") =>
                {
                    assert_eq!(location.address, 0, "{function}");
                    in_module += 1;
                }
                _ => {}
            }
        }
        assert!(name == "hidden" || in_call > 0 && in_module > 0, "{name}: {in_call} {in_module}");
    }
    let [shown, hidden] = ["shown.folded", "hidden.folded"].map(|name| part(printed, name));
    assert!(shown.contains(";ovl_setattr_[k]") && !shown.contains("0xffff"), "{shown}");
    assert!(hidden.contains(";[kernel]_[k]") && !hidden.contains("0xffff"), "{hidden}");
}
