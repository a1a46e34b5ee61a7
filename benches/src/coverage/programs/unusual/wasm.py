"""Two seconds in WebAssembly that Cranelift has compiled, with calls back to the host."""

import time

import wasmtime

SOURCE = """(module
  (import "" "tick" (func $tick))
  (func $fibonacci (export "fibonacci") (param $n i32) (result i32)
    (if (i32.eq (local.get $n) (i32.const 20)) (then (call $tick)))
    (if (result i32) (i32.lt_u (local.get $n) (i32.const 2))
      (then (local.get $n))
      (else (i32.add (call $fibonacci (i32.sub (local.get $n) (i32.const 1)))
                     (call $fibonacci (i32.sub (local.get $n) (i32.const 2))))))))"""

store = wasmtime.Store()
tick = wasmtime.Func(store, wasmtime.FuncType([], []), lambda: None)
while time.process_time() < 2:
    instance = wasmtime.Instance(store, wasmtime.Module(store.engine, SOURCE), [tick])
    instance.exports(store)["fibonacci"](store, 30)
