"""jobs.py JOB: real work for about ten seconds. `steady SECONDS` prints how fast it ran."""
import ast
import asyncio
import difflib
import glob
import http.client
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from typing import Iterator

with open(difflib.__file__) as file:
    SOURCE = file.read()


def turns(seconds: float = 10) -> Iterator[int]:
    end, turn = time.monotonic() + seconds, 0
    while time.monotonic() < end:
        yield turn
        turn += 1


def reformat(_: object = None) -> int:
    """Parses a module, writes it out again, and compares the two."""
    written = ast.unparse(ast.parse(SOURCE))
    return len(list(difflib.unified_diff(SOURCE.splitlines(), written.splitlines())))


def steady(seconds: str) -> None:
    print("ready", flush=True)
    start = time.monotonic()
    print(sum(1 for turn in turns(float(seconds)) if reformat()) / (time.monotonic() - start), flush=True)
    # A profiler that has fallen behind may still need the process.
    sys.stdin.read()


def web() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "-w", "2", "-b", f"fd://{listener.fileno()}", "web:app"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                for turn in turns():
                    client = http.client.HTTPConnection(*listener.getsockname())
                    client.request("GET", f"/page/{turn % 97}" if turn % 2 else f"/api?price={turn % 97}")
                    assert b"tem" in client.getresponse().read()
                    client.close()
            finally:
                server.terminate()


def analyse() -> None:
    import numpy
    import pandas

    random = numpy.random.default_rng(1)
    for _ in turns():
        frame = pandas.DataFrame({"key": random.integers(0, 5000, 300_000), "value": random.normal(size=300_000)})
        means = frame.groupby("key").agg(mean=("value", "mean"), middle=("value", "median"))
        joined = frame.merge(means, on="key").sort_values("value")
        joined.head(20_000).to_csv(index=False)
        joined["value"].rolling(50).std().describe()


def install() -> None:
    for _ in range(3):
        with tempfile.TemporaryDirectory() as target:
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", target]
            subprocess.run(pip + glob.glob("wheels/*.whl"), check=True)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async for line in reader:
        writer.write(json.dumps(sorted(json.loads(line))).encode() + b"\n")
        await writer.drain()
    writer.close()


async def ask(address: tuple[str, int]) -> None:
    reader, writer = await asyncio.open_connection(*address)
    for turn in turns():
        writer.write(json.dumps([turn * number % 101 for number in range(30)]).encode() + b"\n")
        await asyncio.wait_for(reader.readline(), 60)
    writer.close()


async def converse() -> None:
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        await asyncio.gather(*(ask(server.sockets[0].getsockname()) for _ in range(20)))


def share_out() -> None:
    with multiprocessing.Pool(2) as pool:
        for _ in turns():
            pool.map(reformat, range(16))


JOBS = {
    "steady": lambda: steady(sys.argv[2]),
    "web": web,
    "pandas": analyse,
    "pip": install,
    "asyncio": lambda: asyncio.run(converse()),
    "pool": share_out,
}
if __name__ == "__main__":
    JOBS[sys.argv[1]]()
