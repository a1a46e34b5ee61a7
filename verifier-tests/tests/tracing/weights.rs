//! A weight is read at its true size and sign, and one that isn't added is counted.

use super::returns::{Case, check};

const THREE_BILLION: u64 = 3_000_000_000;

/// Cases whose programs have no DWARF.
pub const FROM_CODE: &[Case] = &[
    Case {
        command: "minus_one",
        options: "-e uretprobe:./minus_one:fetch --weight retval",
        stacks: &[("main", 100_000)],
        left_out: &[("doubtful_weights", 1)],
    },
    Case {
        command: "types",
        options: "-e uretprobe:./types:is_set -e uretprobe:./types:tripled \
            -e uretprobe:./types:large --weight retval",
        stacks: &[("uretprobe:./types:is_set", 2), ("uretprobe:./types:tripled", THREE_BILLION)],
        left_out: &[("negative_weights", 1), ("doubtful_weights", 1)],
    },
    Case {
        command: "types",
        options: "-e uprobe:./types:takes_int -e uprobe:./types:takes_size --weight arg0",
        stacks: &[
            ("uprobe:./types:takes_int", 20),
            ("uprobe:./types:takes_size", 3 * THREE_BILLION),
        ],
        left_out: &[("doubtful_weights", 1)],
    },
];

#[test]
fn from_the_code_where_there_is_no_dwarf() {
    check(FROM_CODE);
}

#[test]
fn a_result_that_is_no_integer_has_none() {
    check(&[Case {
        command: "types-dwarf",
        options: "-e uretprobe:./types-dwarf:halved -e uretprobe:./types-dwarf:takes_int \
            -e uretprobe:./types-dwarf:large --weight retval",
        stacks: &[("uretprobe:./types-dwarf:large", THREE_BILLION)],
        left_out: &[("unread_weights", 3)],
    }]);
}

#[test]
fn as_stated() {
    check(&[
        Case {
            command: "minus_one",
            options: "-e uretprobe:./minus_one:fetch --weight retval:i32",
            stacks: &[("main", 100_000)],
            left_out: &[("negative_weights", 1)],
        },
        Case {
            command: "types",
            options: "-e uretprobe:./types:large --weight retval:u32",
            stacks: &[("main", THREE_BILLION)],
            left_out: &[],
        },
        // A type that is given on the command line overrides the one in DWARF.
        Case {
            command: "types-dwarf",
            options: "-e uprobe:./types-dwarf:takes_int --weight arg0:u8",
            stacks: &[("takes_int", 20 + 255)],
            left_out: &[],
        },
    ]);
}

#[test]
fn from_dwarf_in_the_file_a_debug_file_or_a_split_unit() {
    macro_rules! cases {
        ($program:literal) => {
            &[
                Case {
                    command: $program,
                    options: concat!(
                        "-e 'uretprobe:./",
                        $program,
                        ":[lj][au][rd]ge' --weight retval"
                    ),
                    stacks: &[("main", THREE_BILLION + 10)],
                    left_out: &[("negative_weights", 1)],
                },
                Case {
                    command: $program,
                    options: concat!("-e 'uprobe:./", $program, ":takes_*' --weight arg0"),
                    stacks: &[
                        ("takes_int", 20),
                        ("takes_size", 3 * THREE_BILLION),
                        ("takes_many", 100),
                    ],
                    left_out: &[("negative_weights", 2)],
                },
                Case {
                    command: $program,
                    options: concat!("-e uprobe:./", $program, ":takes_many --weight arg1"),
                    stacks: &[("takes_many", 60_001)],
                    left_out: &[],
                },
            ]
        };
    }
    check(cases!("types-dwarf"));
    check(cases!("types-stripped"));
    check(cases!("types-split"));
}
