#!/bin/sh
# Runs in a guest. Makes a recording of each kind whose totals are known.
# $EVERY_TARGET is `yes` or `no`.
set -eu

# run NAME MODE ARGUMENT...
run() {
    name=$1 mode=$2
    shift 2
    ehbpf "$mode" --no-inlines --cache-dir /cache -o "$name.folded" --stats "$name.json" "$@" >"$name.stdout" 2>"$name.stderr" ||
        { cat "$name.stderr" && exit 1; }
    for ending in folded json stderr stdout; do
        echo "==== $name.$ending"
        cat "$name.$ending"
    done
}

# start COMMAND...: returns once it has printed `ready`.
start() {
    "$@" >ready &
    until grep -qs ready ready; do sleep 0.1; done
}

run threads record -F 199 -- ./short_threads
run lives record --wall -F 499 -- ./lives 500

start ./asleep 4
run asleep record --wall -F 199 -d 1 -p $!
kill $!
rm ready
start ./states
run states stacks -p $!
if [ "$EVERY_TARGET" = no ]; then
    exit
fi

mkdir /sys/fs/cgroup/box
echo $! >/sys/fs/cgroup/box/cgroup.procs
run cgroup stacks --cgroup /box
run machine record --off-cpu -d 200ms -a
# The kernel would throttle this clock, so it ticks less often.
echo 500 >/proc/sys/kernel/perf_event_max_sample_rate
run limited record -F 999 -d 1 --cgroup /box
kill $!
echo 100000 >/proc/sys/kernel/perf_event_max_sample_rate
# Here the limit falls while the clock ticks. With few descriptors, ehbpf opens fewer and faster timers.
# shellcheck disable=SC3045 # busybox has it
ulimit -n 128
run throttled record -F 1999 --group-by cmdline -- sh -c \
    'echo 1 >/proc/sys/kernel/perf_event_max_sample_rate; ./titles --port 5432'
