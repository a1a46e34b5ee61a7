#!/bin/bash
# build.sh [ARM64-ROOT]: builds the programs of the recording tests into the current directory.
# With the root that `vm/fetch DIR arm64` unpacks, it builds for aarch64.
set -euo pipefail
src=$(dirname "$0")
machine=$(uname -m) compiler=(gcc)
if [ $# -gt 0 ]; then
    machine=aarch64 compiler=("$src/../../../vm/arm64-cc" "$1" gcc -mbranch-protection=standard)
fi

build() {
    "${compiler[@]}" -O2 -fomit-frame-pointer -fno-optimize-sibling-calls -fno-stack-protector -Wall -Wextra \
        -D_GNU_SOURCE -I"$src/../../../workloads/src" -o "$@"
}

for name in tasks mappings many_libraries stacks kernel; do
    build "$name" "$src/$name.c" -pthread -ldl
done

# The wide alignment gives related builds the same function addresses.
relay=("$src/relay.c" -shared -fPIC -falign-functions=256)
build red.so "${relay[@]}" -DNAME=red -DSIZE=40
build blue.so "${relay[@]}" -DNAME=blue -DSIZE=400
build rows.o -c "$src/rows.S"
for number in 1 2 3 4 5 6; do
    build "large$number.so" "${relay[@]}" rows.o -DNAME=large -DSIZE="${number}00"
done
storm=("$src/storm.c" -fno-pie -no-pie -falign-functions=256 -ldl)
build storm-a "${storm[@]}" -DSTAGE=stage_a -DSIZE=40 -DOTHER='"./storm-b"'
build storm-b "${storm[@]}" -DSTAGE=stage_b -DSIZE=400 -DOTHER='"./storm-a"'
if [ "$machine" = aarch64 ]; then
    llvm-mc -triple armv7-linux-gnueabi -filetype obj -o foreign.o <<<'.arch armv7-a; .globl _start; _start: b _start'
    ld.lld -o foreign foreign.o
else
    build foreign "$src/foreign.S" -m32 -nostdlib -static
fi
