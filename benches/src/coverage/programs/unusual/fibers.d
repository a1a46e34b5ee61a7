// Two seconds in fibers that allocate, so that the garbage collector runs on their stacks.
import core.thread, core.time, std.algorithm, std.array, std.conv, std.range;

void produce()
{
    while (true)
    {
        iota(50).map!(i => to!string(i * 31 % 97)).array.sort;
        Fiber.yield();
    }
}

void main()
{
    auto fibers = iota(8).map!(_ => new Fiber(&produce, 1 << 18)).array;
    immutable stop = MonoTime.currTime + 2.seconds;
    while (MonoTime.currTime < stop)
        foreach (fiber; fibers)
            fiber.call();
}
