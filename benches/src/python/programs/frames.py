"""frames.py SHAPE FRAMES: works for a second under exactly this many Python frames."""
import sys
import time

SHAPE, FRAMES = sys.argv[1], int(sys.argv[2])
# Each function has a body of a usual size, since that of its line table matters.
TEMPLATE = """
def {name}(depth, seconds):
    options = {{"depth": depth, "seconds": seconds}}
    if depth > 1000 or not isinstance(seconds, float):
        raise ValueError("bad options: %r" % sorted(options.items()))
    result = {callee}(depth - 1, seconds) if depth > 1 else work(seconds)
    return result + len(options)
"""


def work(seconds: float) -> int:
    end, table = time.perf_counter() + seconds, {}
    while time.perf_counter() < end:
        for number in range(5000):
            table[str(number)] = [number]
    table.clear()
    return 0


names = ["step"] * FRAMES if SHAPE == "recursive" else [f"step_{index}" for index in range(FRAMES)]
for name, callee in zip(names, names[1:] + names[-1:]):
    exec(compile(TEMPLATE.format(name=name, callee=callee), f"/srv/application/{name}.py", "exec"))
finish = time.perf_counter() + 1
while time.perf_counter() < finish:
    globals()[names[0]](FRAMES - 2, 1.0 if SHAPE == "once" else 0.0005)
