#!/bin/sh
# Runs in a guest. Profiles all of it while two cgroups are made and used, and prints the profile.
set -eu
id=0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef

# burn_in CGROUP NAME
burn_in() {
    mkdir -p "/sys/fs/cgroup/$1"
    sh -c 'echo $$ >"$0/cgroup.procs"; printf "$1" >/proc/self/comm; while :; do :; done' "/sys/fs/cgroup/$1" "$2" &
    sleep 2
    kill $!
}

mkfifo pipe
ehbpf agent -a --interval 1s --output-dir out --metrics-addr off --no-cache --export-timeout 1m 2>pipe &
agent=$!
exec 3<pipe
read -r _ <&3
burn_in system.slice/web.service/sub web
burn_in "system.slice/docker-$id.scope" boxed
kill $agent
cat <&3
wait $agent
ehbpf report out -o all.pb.gz
echo ====
od -An -v -tx1 all.pb.gz
