// Two seconds in Mono's JIT code, its compiler and its garbage collector.
using System;
using System.Linq;

static class Work
{
    static long Fibonacci(int n) => n < 2 ? n : Fibonacci(n - 1) + Fibonacci(n - 2);

    static void Main()
    {
        for (var stop = DateTime.UtcNow.AddSeconds(2); DateTime.UtcNow < stop;)
        {
            var words = Enumerable.Range(0, 20000).Select(i => (i * 31 % 9973).ToString());
            words.GroupBy(word => word).OrderBy(group => group.Key, StringComparer.Ordinal).ToList();
            Fibonacci(30);
        }
    }
}
