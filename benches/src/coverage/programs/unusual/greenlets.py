"""Two seconds in greenlets, which switch by copying slices of the C stack."""

import json
import time

import greenlet


def produce(depth: int) -> None:
    """Yields from under `depth` native calls."""
    if depth:
        list(map(produce, [depth - 1]))
    while True:
        greenlet.getcurrent().parent.switch(json.dumps(list(range(20))))


producers = [greenlet.greenlet(produce) for _ in range(8)]
while time.process_time() < 2:
    for number, producer in enumerate(producers):
        producer.switch(number)
