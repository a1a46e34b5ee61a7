#!/bin/sh
# Runs in a guest. Records off-CPU time, wall time and leaks, and makes a trace in which BPF programs
# interrupt and preempt one another. $HITS is set.
set -eu

# run NAME MODE ARGUMENT...
run() {
    name=$1 mode=$2
    shift 2
    ehbpf "$mode" --no-inlines -o "$name.folded" --stats "$name.json" "$@" >"$name.stdout" 2>"$name.stderr" ||
        { cat "$name.stderr" && exit 1; }
    for ending in folded json stderr stdout; do
        echo "==== $name.$ending"
        cat "$name.$ending"
    done
}

run off-cpu record --off-cpu -- ./waits
run wall record --wall -F 100 -- ./waits
run leaks trace --leaks -- ./leaks
case $(uname -m) in
x86_64) interrupt=irq_vectors:local_timer_entry ;;
*) interrupt=irq:irq_handler_entry ;;
esac
run rivals trace -e uprobe:./waits:leaf -e "tracepoint:$interrupt" -- ./waits rivals "$HITS"
