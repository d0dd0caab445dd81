"""Splits PTX text into declarations, routines and statements. Bodies wait until they are needed."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpusim.memory import round_up

_NOISE = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\b[^\n]*", re.DOTALL | re.MULTILINE)
_HEADER = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<end>[{;])"
)
_VARIABLE = re.compile(
    r"(?P<extern>\.extern\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<align>\d+)\s+)?(?:\.v(?P<lanes>\d)\s+)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr\s*(?:\.(?!align)\w+\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$%]+)(?P<shape>(?:\[\d*\])*)(?:\s*=\s*(?P<values>[^;]+))?"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+\s*:(?!:)|[^;]*;)")
_BRACE = re.compile(r"[{}]")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+")


@dataclass
class Variable:
    name: str
    space: str
    width: int
    size: int
    alignment: int
    extern: bool
    values: list[str]


def variables(text: str) -> list[Variable]:
    found = []
    for match in _VARIABLE.finditer(text):
        width = int(match["bits"]) // 8
        element = width * int(match["lanes"] or 1)
        count = math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", match["shape"]))
        values = re.findall(r"[^\s,{}]+", match["values"] or "")
        size, alignment = element * count, int(match["align"] or element)
        extern = bool(match["extern"])
        found.append(
            Variable(match["name"], match["space"], width, size, alignment, extern, values)
        )
    return found


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def integer(text: str) -> int:
    """The bits of a literal. PTX writes floats in hexadecimal, after `0f` or `0d`."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0)


class Routine:
    def __init__(self, header: re.Match[str], body: str) -> None:
        self.name: str = header["name"]
        self.is_entry: bool = header["kind"] == "entry"
        self.results = variables(header["results"] or "")
        self.parameters = variables(header["parameters"] or "")
        self._body = body
        bound = re.search(r"\.(?:max|req)ntid([\d\s,]+)", header["directives"])
        self.max_threads = math.prod(map(int, bound[1].split(","))) if bound else 1024
        self.layout: list[tuple[int, int]] = []
        self.parameter_size = 0
        for parameter in self.parameters:
            offset = round_up(self.parameter_size, parameter.alignment)
            self.layout.append((offset, parameter.size))
            self.parameter_size = offset + parameter.size

    @functools.cached_property
    def statements(self) -> list[str]:
        """Braces, labels with their colon, and everything else without its semicolon."""
        found = (statement.removesuffix(";") for statement in _STATEMENT.findall(self._body))
        return [statement for statement in found if statement]


class Source:
    def __init__(self, text: str) -> None:
        self.routines: dict[str, Routine] = {}
        outside = "".join(self._take_routines(_NOISE.sub("", text)))
        self.variables = {variable.name: variable for variable in variables(outside)}

    def _take_routines(self, text: str) -> Iterator[str]:
        position = 0
        while header := _HEADER.search(text, position):
            yield text[position : header.start()]
            position = header.end()
            if header["end"] == ";":
                continue
            depth = 1
            for brace in _BRACE.finditer(text, position):
                depth += 1 if brace[0] == "{" else -1
                if not depth:
                    self.routines[header["name"]] = Routine(header, text[position : brace.start()])
                    position = brace.end()
                    break
        yield text[position:]
