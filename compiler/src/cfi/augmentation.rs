//! Removes from CIEs the augmentation letters that gimli rejects and that don't affect unwinding.

use std::borrow::Cow;

use super::entries::{Entries, RawEntry};
use crate::arch::Arch;

/// `B` means that return addresses are signed with the B key, and `G` that the frame's memory is
/// tagged. Neither has augmentation data.
const IGNORED: &[u8] = b"BG";
const MAX_LETTERS: usize = 16;
const DW_CFA_NOP: u8 = 0;

/// Returns the section with those letters removed. The rest of the CIE moves down and is padded, so
/// every entry keeps its offset and length. That breaks a personality routine's relative address,
/// but nothing here reads it.
pub(crate) fn without_ignored_letters(
    arch: Arch,
    section: &[u8],
    is_cie: fn(&RawEntry) -> bool,
) -> Cow<'_, [u8]> {
    let mut bytes = Cow::Borrowed(section);
    let mut entries = Entries::new(section);
    if arch != Arch::Aarch64 {
        return bytes;
    }
    loop {
        for cie in entries.by_ref().filter(is_cie) {
            // The augmentation string follows the version byte.
            let start = (cie.body() + 1).min(cie.end);
            let letters = section[start..cie.end].iter().take(MAX_LETTERS);
            let len = letters.take_while(|&&letter| letter != 0).count();
            for at in (start..start + len).rev().filter(|&at| IGNORED.contains(&section[at])) {
                let bytes = bytes.to_mut();
                bytes.copy_within(at + 1..cie.end, at);
                bytes[cie.end - 1] = DW_CFA_NOP;
            }
        }
        if !entries.skip_terminator() {
            return bytes;
        }
    }
}
