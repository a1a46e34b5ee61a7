"""Prints each line table of some standard modules, with the interpreter's own line for each instruction."""
import dis
import importlib.util
import json
import sys


def lines(code):
    if hasattr(code, "co_lines"):
        return [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]
    starts, found = dict(dis.findlinestarts(code)), [code.co_firstlineno]
    for offset in range(0, len(code.co_code), 2):
        found.append(starts.get(offset, found[-1]))
    return found[1:]


def describe(code):
    table = code.co_linetable if hasattr(code, "co_lines") else code.co_lnotab
    yield [table.hex(), code.co_firstlineno, lines(code)]
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from describe(constant)


codes = []
for name in ["argparse", "asyncio.base_events", "_pydecimal", "tarfile", "typing", "html.entities"]:
    specification = importlib.util.find_spec(name)
    codes += describe(compile(specification.loader.get_source(name), name, "exec"))
json.dump([sys.version_info.minor, codes], sys.stdout)
