#!/bin/sh
# Runs in a guest. Makes a trace with each kind of probe, and prints them. $PENDING is set.
set -eu

# show NAME
show() {
    for ending in folded json stderr; do
        echo "==== $1.$ending"
        cat "$1.$ending"
    done
}

# trace NAME ARGUMENT...
trace() {
    name=$1
    shift
    ehbpf trace -o "$name.folded" --stats "$name.json" "$@" 2>"$name.stderr" || { cat "$name.stderr" && exit 1; }
    show "$name"
}

# shellcheck disable=SC2086 # It is several words.
trace pending $PENDING -- ./calls nest 10
trace family -e uprobe:./calls:leaf -- ./calls family 30
trace ifunc -e uprobe:libc:memset --weight arg2 -- ./calls strings 10
trace specs -e 'usdt:./specs:spec:*' --weight arg0 -- ./specs

# A process that is no target makes the same calls meanwhile.
while :; do ./calls writes 10 && sleep 0.2; done &
trace weights -e usdt:./calls:calls:tick -e uprobe:libc:write -e kprobe:ksys_write \
    -e tracepoint:syscalls:sys_enter_write --weight arg0 -- ./calls nest,writes 10
kill $!

umount /sys/kernel/tracing
mkfifo pipe
ehbpf trace -a -e tracepoint:syscalls:sys_enter_write --weight count -o all.folded --stats all.json 2>pipe &
exec 3<pipe
read -r _ <&3
./calls writes 10
kill $!
cat <&3 >all.stderr
wait $!
show all

echo "==== refusals"
for probe in kprobe:ksys_wriet 'kprobe:*' kprobe:do_int3 kprobe:notify_die tracepoint:sched:sched_swich; do
    ehbpf trace -e "$probe" -- true 2>&1 || true
done
echo "==== left"
grep tracefs /proc/mounts || true
mount -t tracefs tracefs /sys/kernel/tracing
cat /sys/kernel/tracing/uprobe_events /sys/kernel/tracing/kprobe_events
