<?php
// Two seconds in PHP's JIT code, its library and a fiber.
function fibonacci(int $n): int
{
    return $n < 2 ? $n : fibonacci($n - 1) + fibonacci($n - 2);
}

$producer = new Fiber(function () {
    for ($i = 0;; $i++) {
        Fiber::suspend(md5((string) $i));
    }
});
$producer->start();
for ($stop = microtime(true) + 2; microtime(true) < $stop;) {
    $words = array_map(fn () => $producer->resume(), range(1, 10000));
    usort($words, fn ($a, $b) => strcmp($a, $b));
    preg_match_all('/\d+[a-c]/', json_encode($words));
    fibonacci(28);
}
