//! `parse` returns 100 four times and -1 once, and panics twice.

use std::hint::black_box;
use std::panic;

#[inline(never)]
fn parse(item: u8) -> i16 {
    assert!(item < 5);
    black_box(if item == 0 { -1 } else { 100 })
}

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let results = (0..7).flat_map(|item| panic::catch_unwind(|| parse(black_box(item))));
    assert_eq!(results.sum::<i16>(), 399);
}
