(* Two seconds of maps, exceptions, callbacks from C and the garbage collector. *)
module Counts = Map.Make (String)

let rec fibonacci n = if n < 2 then n else fibonacci (n - 1) + fibonacci (n - 2)

let count counts key =
  Counts.add key (1 + try Counts.find key counts with Not_found -> 0) counts

let () =
  while Sys.time () < 2.0 do
    let keys = List.init 20_000 (fun i -> string_of_int (i * 31 mod 9973)) in
    Gc.finalise (fun _ -> ignore (fibonacci 25)) keys;
    ignore (List.fold_left count Counts.empty (List.sort compare keys));
    ignore (fibonacci 28)
  done
