"""Two seconds in PyPy's traces, its tracer and its garbage collector."""

import json
import re
import time


def fibonacci(n: int) -> int:
    """Recurses, so that traces call each other."""
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


while time.process_time() < 2:
    counts = {str(i * 31 % 9973): i for i in range(50_000)}
    sorted(re.findall(r"\d+", json.dumps(counts)))
    fibonacci(27)
