%% Two seconds in the BEAM's JIT code, with messages, maps and the garbage collector.
-module(work).
-export([main/0]).

fibonacci(N) when N < 2 -> N;
fibonacci(N) -> fibonacci(N - 1) + fibonacci(N - 2).

main() ->
    Parent = self(),
    Keys = [integer_to_binary(I * 31 rem 9973) || I <- lists:seq(1, 20000)],
    spawn(fun() -> Parent ! {maps:from_keys(lists:sort(Keys), 0), fibonacci(28)} end),
    receive Result -> term_to_binary(Result) end,
    case statistics(runtime) of
        {Milliseconds, _} when Milliseconds < 2000 -> main();
        _ -> halt()
    end.
