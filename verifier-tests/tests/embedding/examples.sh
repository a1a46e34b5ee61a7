#!/bin/sh
# examples.sh PIN_DIR OBJECT: runs both examples on `shop`. The programs are on PATH.
set -eu
started=
trap 'kill $started 2>/dev/null || true' EXIT

# start LOG TEXT COMMAND...: sets `last` to its pid, and returns once it has printed TEXT.
start() {
    log=$1 text=$2
    shift 2
    : >"$log"
    "$@" >>"$log" 2>&1 &
    last=$!
    started="$started $last"
    wait_for "$log" "$text" 1 "$last"
}

# wait_for LOG TEXT COUNT PID
wait_for() {
    until [ "$(grep -c "$2" "$1")" -ge "$3" ]; do
        kill -0 "$4" 2>/dev/null || { cat "$1"; exit 1; }
        sleep 0.1
    done
}

rounds=0
serve() {
    rounds=$((rounds + 1))
    kill -USR1 "$shop"
    wait_for shop.log '^done' "$rounds" "$shop"
}

stop() {
    kill "$1"
    wait "$1" || { cat ./*.log; exit 1; }
}

start shop.log open shop
shop=$last
binary=$(readlink "/proc/$shop/exe")

start attach.log '^ready$' ehbpf attach --no-cache --pin "$1" -p "$shop"
attach=$last
start libbpf.log tracing slow_calls "$1" "$shop" "$binary" wait_for_stock 50000
serve
stop "$last"
stop "$attach"
[ ! -e "$1" ]

start aya.log tracing usdt-stacks "$2" "$shop" "$binary" shop:sale shop:refund
serve
stop "$last"
serve

for log in libbpf.log aya.log shop.log; do
    echo =====
    cat "$log"
done
