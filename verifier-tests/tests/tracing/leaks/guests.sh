#!/bin/sh
# Runs in a guest. Traces leaks, and prints the results.
set -eu

# show NAME
show() {
    for ending in folded json stderr; do
        echo "==== $1.$ending"
        cat "$1.$ending"
    done
}

# The guest's own shell is static and stripped, so no probe sees it start a program.
echo "==== late"
/work/ehbpf trace --leaks -o late.folded --stats late.json -- /work/dash -ec '
    LD_PRELOAD=libjemalloc.so.2 ./operators unwind
    ./jemalloc
    ./standard-static
    ./starter dlopen ./libplugin.so' 2>late.stderr || { cat late.stderr && exit 1; }
show late

mkfifo input ready stderr
./crowd 1200 <input >ready &
exec 3>input
read -r _ <ready
# shellcheck disable=SC3045 # busybox has it.
(ulimit -n 1024 && exec ehbpf trace --leaks -o crowd.folded --stats crowd.json -p $! 2>stderr 3>&-) &
exec 4<stderr
read -r _ <&4
exec 3>&-
cat <&4 >crowd.stderr
wait $! || { cat crowd.stderr && exit 1; }
show crowd

# Here the probes are set in every process, and ehbpf has the same C library as its target.
mkdir /sys/fs/cgroup/target
ehbpf trace --leaks -o cgroup.folded --stats cgroup.json --cgroup /sys/fs/cgroup/target 2>stderr &
exec 4<stderr
read -r _ <&4
echo "==== cgroup"
dash -ec 'echo $$ >/sys/fs/cgroup/target/cgroup.procs; ./jemalloc; ./standard-static'
kill $!
cat <&4 >cgroup.stderr
wait $! || { cat cgroup.stderr && exit 1; }
show cgroup

echo "==== left"
cat /sys/kernel/tracing/uprobe_events
