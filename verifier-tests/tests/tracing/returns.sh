#!/bin/sh
# Runs in a guest, before the lines that returns.rs adds.
set -eu
tracefs=/sys/kernel/tracing

# trace NAME ARGUMENT...
trace() {
    name=$1
    shift
    ehbpf trace -o "$name.folded" --stats "$name.json" "$@" 2>"$name.stderr" || { cat "$name.stderr" && exit 1; }
    for ending in folded json stderr; do
        echo "==== $name.$ending"
        cat "$name.$ending"
    done
}

# take_returns OFFSET...: sets the kernel's own uretprobes in ./calls.
take_returns() {
    for offset; do
        echo "r:other/at_$offset $PWD/calls:$offset" >>$tracefs/uprobe_events
    done
    echo 1 >$tracefs/events/other/enable
}

show_hits() {
    echo "==== hits"
    grep -c ': at_0x' $tracefs/trace
}

