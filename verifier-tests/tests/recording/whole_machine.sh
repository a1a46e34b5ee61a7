#!/bin/sh
# Runs in a guest with two CPUs. Makes several recordings of one busy spell, and prints them.
set -eu
id=0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
container=/sys/fs/cgroup/pods/docker-$id.scope
cpu=/sys/devices/system/cpu/cpu1/online
profilers=

# start NAME COMMAND...
start() {
    name=$1
    shift
    mkfifo "$name.pipe"
    "$@" -F 97 --no-cache -o "$name.folded" --stats "$name.json" 2>"$name.pipe" &
    profilers="$profilers $!"
    exec 3<"$name.pipe"
    read -r line <&3
    case $line in *recording*) ;; *) echo "$line" && cat <&3 && exit 1 ;; esac
    cat <&3 >"$name.stderr" &
}

stop() {
    for profiler in $profilers; do
        kill "$profiler"
        wait "$profiler"
    done
    wait
}

# burn_as NAME [WRAPPER...]
burn_as() {
    cp tasks "$1"
    name=$1
    shift
    "$@" "./$name" named >/dev/null
}

mkdir -p "$container/below" /sys/fs/cgroup/pods/other
echo 0 >$cpu
start all ehbpf record -a --group-by process
start exe ehbpf record --exe storm-a
start cgroup ehbpf record --cgroup /pods --group-by cgroup
start container ehbpf record --container 0123456789ab
echo 1 >$cpu

echo $$ >"$container/below/cgroup.procs"
for _ in 1 2 3; do
    for storm in storm-a storm-b; do
        # Each round reuses the pids of the one before.
        echo 999 >/proc/sys/kernel/ns_last_pid
        ./$storm
    done
done
echo $$ >/sys/fs/cgroup/pods/other/cgroup.procs
burn_as onlined taskset 2
echo $$ >/sys/fs/cgroup/cgroup.procs
echo 0 >$cpu
echo 1 >$cpu
sleep 0.5
burn_as returned taskset 2

timeout 0.2 ./foreign || true
./kernel hooks
echo 0 >/sys/kernel/mm/ksm/sleep_millisecs
echo 1 >/sys/kernel/mm/ksm/run
./kernel mergeable
echo 0 >/sys/kernel/mm/ksm/run

insmod ./*overlay.ko
mkdir lower upper merged
mount -t tmpfs none lower
mount -t tmpfs none upper
mkdir upper/files upper/work
cp mappings red.so lower
cp blue.so upper/files
unshare -m sh -ec '
    mount -t overlay -o lowerdir=lower,upperdir=upper/files,workdir=upper/work none merged
    merged/mappings libraries merged/red.so merged/blue.so
    ./kernel attributes merged/blue.so'
stop

echo 2 >/proc/sys/kernel/kptr_restrict
cp tasks outside
mkfifo go over
{
    read -r _ <go
    ./outside named >/dev/null
    echo >over
} &
unshare -pf --mount-proc sh -ec '
    mkfifo inside.pipe
    ehbpf record -a -F 97 --no-cache -o inside.folded --stats inside.json 2>inside.pipe &
    exec 3<inside.pipe
    read -r _ <&3
    echo >go
    read -r _ <over
    ./tasks named >/dev/null
    kill $!
    cat <&3 >inside.stderr'

for name in all exe cgroup container inside; do
    for part in folded json stderr; do
        echo "==== $name.$part"
        cat "$name.$part"
    done
done
