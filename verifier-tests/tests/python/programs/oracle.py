"""oracle.py SEED PROGRAMS: runs random programs, and prints its own stack at each of their calls of getppid."""
import json
import os
import random
import sys
import threading

# Each is one way for the function NAME to call NEXT. GAP is any number of empty lines.
LINKS = [
    "def NAME(x):GAP\n return NEXT(x)",
    "def NAME(x):\n y = (1,GAP\n  NEXT(GAP\n x))\n return y",
    "NAME = lambda x: NEXT(x)",
    "def NAME(x):\n return [NEXT(y)GAP\n for y in (x,)]",
    "def NAME(x):\n return sorted([x], key=NEXT)",
    "def NAME(x):\n def inner():GAP\n  yield NEXT(x)\n return list(inner())",
    "def NAME(x):\n def inner():\n  yield NEXT(x)\n def outer():GAP\n  yield from inner()\n for _ in outer(): pass",
    "def NAME(x):\n def inner():\n  try: yield\n  except KeyError: yield NEXT(x)\n def outer():\n  yield from inner()\n"
    " g = outer()\n next(g)GAP\n g.throw(KeyError)",
    "def NAME(x):\n async def inner():GAP\n  NEXT(x)\n async def outer():\n  await inner()\n"
    " try: outer().send(None)\n except StopIteration: pass",
    "class NAME_class:\n def __init__(self, x):GAP\n  NEXT(x)\ndef NAME(x):\n return NAME_class(x)",
    "class NAME_class:\n @property\n def value(self):GAP\n  return NEXT(0)\ndef NAME(x):\n return NAME_class().value",
    "class NAME_class:\n def __del__(self):GAP\n  NEXT(0)\ndef NAME(x):\n y = NAME_class()\n y = None\n return y",
    "def NAME(x):\n try: 1 / 0\n except ZeroDivisionError: passGAP\n finally: NEXT(x)",
    "def NAME(x):\n class Body:GAP\n  NEXT(x)",
    "def NAME(x, depth=3):GAP\n return NAME(x, depth - 1) if depth else NEXT(x)",
    "def NAME(x):\n" + " x = x and abs(x)\n" * 400 + " return NEXT(x)",
]
# 3.9 itself loses the callers of a generator through which an exception is thrown.
LINKS = [link for link in LINKS if sys.version_info >= (3, 10) or "throw" not in link]
# The names need one, two and four bytes for a character.
ALPHABETS = ["plain", "größe", "函数", "𠀀𠀁"]
stacks = []


class Name(str):
    """An instance of a subclass keeps its characters apart from its header."""


def note(frame, _):
    stack = []
    while frame:
        code = frame.f_code
        stack.append([getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno or 0])
        frame = frame.f_back
    stacks.append(stack)


def probe(_):
    note(sys._getframe(), os.getppid())


def run(chance):
    """Makes a chain of functions and calls it. All of it is then freed, so the next reuses its addresses."""
    callee, scopes = probe, []
    for number in range(chance.randint(1, 12)):
        name, file = (f"{chance.choice(ALPHABETS)}{chance.randrange(100)}" for _ in range(2))
        source = "\n" * chance.randrange(5) + chance.choice(LINKS).replace("NAME", name)
        source = source.replace("GAP", "\n" * chance.choice([0, 1, 2, 200, 5000]))
        scopes.append({"NEXT": callee, "__name__": "random"})
        exec(compile(source, f"/random/{file}.py", "exec"), scopes[-1])
        callee = scopes[-1][name]
        if number % 5 == 4:
            callee.__code__ = callee.__code__.replace(co_filename=Name(f"/other/{file}.py"))
    # A call that is repeated gets specialized, and its frames are then linked in other ways.
    for _ in range(chance.choice([1, 1, 12])):
        callee(1)
    for scope in scopes:
        scope.clear()


def run_all(seed):
    chance = random.Random(seed)
    for _ in range(int(sys.argv[2])):
        run(chance)


threads = [threading.Thread(target=run_all, args=(f"{sys.argv[1]} {number}",)) for number in range(2)]
for thread in threads:
    thread.start()
run_all(sys.argv[1])
for thread in threads:
    thread.join()
json.dump(stacks, sys.stdout)
