"""scenes.py SCENE[=ARGUMENT]...: ways to run Python. Most scenes call getppid, and some work or wait."""
import ctypes
import os
import sys
import threading
import time


def probe():
    os.getppid()


def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


def busy():
    work(float(argument))


def forks():
    def in_child():
        probe()
        os._exit(0)

    for _ in range(20):
        if os.fork() == 0:
            in_child()
        os.wait()


def subinterpreter():
    module = __import__("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
    interpreter = module.create()
    module.run_string(interpreter, "import os\ndef inside():\n os.getppid()\ninside()")
    module.destroy(interpreter)


def greenlets():
    from greenlet import getcurrent, greenlet

    def resumed():
        home.switch()
        probe()

    def starter():
        sorted([child], key=greenlet.switch)

    home, child = getcurrent(), greenlet(resumed)
    # The frames that start the greenlet are gone by the time of its call.
    starter()
    child.switch()
    probe()


def crowd():
    def member():
        barrier.wait()
        probe()
        barrier.wait()

    barrier = threading.Barrier(200)
    for _ in range(200):
        threading.Thread(target=member).start()


def hang():
    def sleeper():
        time.sleep(600)

    def spinner():
        while True:
            pass

    threading.Thread(target=sleeper, daemon=True).start()
    threading.Thread(target=spinner, daemon=True).start()
    time.sleep(0.1)
    os.write(1, b"ready\n") and sys.stdin.read()


def nap():
    time.sleep(0.2)


def leak():
    ctypes.CDLL(None).malloc(123456)


def descend(depth):
    return descend(depth - 1) if depth else probe()


def deep():
    sys.setrecursionlimit(10000)
    sorted([int(argument)], key=descend)


def corrupt():
    """Each call of getppid finds one word of this frame, or of its code, overwritten."""
    def word(address):
        return ctypes.c_long.from_address(address).value

    def victim():
        poke, code = ctypes.PyDLL("./libpoke.so").poke, victim.__code__
        poke.argtypes = [ctypes.c_long] * 2
        frame = word(id(sys._getframe()) + 24)
        previous, own_code = frame + 48, frame + 32
        address, value = {
            "loop": (previous, frame),
            "wild-caller": (previous, 0xdead0000),
            "no-caller": (previous, 0),
            "wild-code": (own_code, 0xdead0000),
            "other-object": (own_code, id(sys)),
            "wild-name": (id(code) + 128, 0xdead0000),
            "name-is-no-text": (id(code) + 128, id(sys)),
            "wild-position": (frame + 56, 1 << 50),
            "huge-name": (id(code.co_qualname) + 16, 1 << 30),
            "endless-table": (id(code.co_linetable) + 16, 1 << 60),
        }[argument]
        poke(address, value)

    name = "a;b\n\x1b[31m" + "c" * 2000 if argument == "huge-name" else "victim"
    table = victim.__code__.co_linetable + bytes(300000)
    victim.__code__ = victim.__code__.replace(co_qualname=name, co_linetable=table)
    victim()


for scene in sys.argv[1:]:
    function, _, argument = scene.partition("=")
    globals()[function]()
