"""One instruction, and the means to turn it into a closure.

A register holds unsigned integers of its own width, or booleans. Operands are converted on the way
in and results on the way out. A step computes for every thread and never changes an array in
place; the caller puts back what the inactive threads held.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from gpusim.ptx.syntax import integer, split_operands
from gpusim.ptx.threads import Threads, Value

Step = Callable[[Threads], None]
Reader = Callable[[list[Value]], Value]
Writer = Callable[[list[Value], Value], None]
Compiler = Callable[["Instruction"], Step]

TYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "bf16"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2"), np.dtype("u4")),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "pred": np.dtype(bool),
}
FLOATS = {"f16", "bf16", "f16x2", "bf16x2", "f32", "f64"}
CARRY = "%carry"

_NAME = re.compile(r"(?<![\w.$%])[A-Za-z_$%][\w$]*(?:\.[xyz]\b)?")
_PARTS = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_NO_RESULT = {"bra", "brx", "call", "nanosleep", "bar", "barrier"}


class UnsupportedError(Exception):
    """The PTX asks for something that the interpreter does not have."""


@dataclass
class Register:
    slot: int
    dtype: np.dtype[Any]


def storage(type_name: str) -> np.dtype[Any]:
    dtype = TYPES[type_name]
    return dtype if type_name == "pred" else np.dtype(f"u{dtype.itemsize}")


class Scope:
    """Names within a pair of braces: registers, addresses of variables, and labels."""

    def __init__(self, parent: Scope | None, registers: list[Register]) -> None:
        self.parent = parent
        self.registers = registers
        self.names: dict[str, Any] = {}
        self.families: dict[str, str] = {}  # `%r` for `.reg .b32 %r<9>`.

    def declare(self, name: str, type_name: str) -> Register:
        register = self.names[name] = Register(len(self.registers), storage(type_name))
        self.registers.append(register)
        return register

    def find(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if (family := name.rstrip("0123456789")) in self.families and family != name:
            return self.declare(name, self.families[family])
        return self.parent.find(name) if self.parent else None


class Instruction:
    def __init__(self, text: str, scope: Scope) -> None:
        parts = _PARTS.match(text)
        if parts is None:
            raise UnsupportedError(f"cannot parse `{text}`")
        self.text = text
        self.scope = scope
        self.guard: str | None = parts[1]
        opcode, *suffixes = parts[2].split(".")
        self.opcode: str = opcode
        self.types = [suffix for suffix in suffixes if suffix in TYPES]
        self.modifiers = [suffix for suffix in suffixes if suffix not in TYPES]
        self.type = self.types[-1] if self.types else ""
        self.operands = split_operands(parts[3])

    def __str__(self) -> str:
        return " ".join(self.text.split())

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choice(self, options: Any, default: str = "") -> str:
        """The first modifier that is among `options`."""
        return next((modifier for modifier in self.modifiers if modifier in options), default)

    @property
    def bits(self) -> int:
        return 8 * TYPES[self.type].itemsize

    def slots(self) -> tuple[set[int], set[int]]:
        """The registers that it reads, and those that it writes."""
        writes = self.operands and self.operands[0][0] != "["
        results = int(bool(writes and (self.opcode not in _NO_RESULT or "red" in self)))
        read = [*self.operands[results:], self.guard or "", CARRY * (self.opcode in _CARRYING)]
        written = [*self.operands[:results], CARRY * ("cc" in self)]
        return self._slots(read + written if self.guard else read), self._slots(written)

    def _slots(self, operands: list[str]) -> set[int]:
        found = map(self.scope.find, _NAME.findall(" ".join(operands)))
        return {each.slot for each in found if isinstance(each, Register)}

    def text_of(self, operand: int | str) -> str:
        return self.operands[operand] if isinstance(operand, int) else operand

    def elements(self, operand: int) -> list[str]:
        """The parts of `{a, b}`, `(a, b)` or `a|b`."""
        return re.findall(r"[^{}(),|]+", self.operands[operand])

    def constant(self, operand: int | str) -> int | None:
        """The value of a literal, or the address of a variable."""
        text = self.text_of(operand)
        if text[0] in "-0123456789":
            return integer(text)
        name, _, offset = text.partition("+")
        found = self.scope.find(name)
        if found is None:
            raise UnsupportedError(f"unknown name {name}")
        return found + integer(offset or "0") if isinstance(found, int) else None

    def read(self, operand: int | str, type_name: str = "") -> Reader:
        text, type_name = self.text_of(operand), type_name or self.type
        dtype, stored = TYPES[type_name], storage(type_name)
        if text[0] == "!":
            positive = self.read(text[1:].strip(), "pred")
            return lambda registers: ~positive(registers)
        if dtype.kind == "f" and text[0] in "-0123456789":
            width = {"0f": "4", "0d": "8"}.get(text[:2].lower())
            number = (
                np.array(integer(text), f"u{width}").view(f"f{width}") if width else float(text)
            )
            literal = np.array(number, dtype)[()]
            return lambda _: literal
        if (bits := self.constant(text)) is not None:
            value = np.uint64(bits % 2**64).astype(dtype)
            return lambda _: value
        register = self.scope.find(text)
        slot = register.slot
        if register.dtype == dtype:
            return itemgetter(slot)
        if register.dtype == stored:
            return lambda registers: registers[slot].view(dtype)
        return lambda registers: registers[slot].astype(stored).view(dtype)

    def sources(self, type_name: str = "") -> list[Reader]:
        return [self.read(n, type_name) for n in range(1, len(self.operands))]

    def address(self, operand: int) -> Reader:
        base, _, tail = self.operands[operand].strip("[]").partition("+")
        offset = integer(tail or "0")
        if (fixed := self.constant(base)) is not None:
            value = np.uint64(fixed + offset)
            return lambda _: value
        register = self.scope.find(base)
        slot, step = register.slot, np.int64(offset).astype(register.dtype)
        if register.dtype != np.uint64:
            return lambda registers: (registers[slot] + step).astype(np.uint64)
        return (lambda registers: registers[slot] + step) if offset else itemgetter(slot)

    def write(self, operand: int | str, type_name: str = "") -> Writer:
        """A result narrower than its register is extended according to its type."""
        if self.text_of(operand) == "_":
            return lambda registers, value: None
        register = self.scope.find(self.text_of(operand))
        slot, held, dtype = register.slot, register.dtype, TYPES[type_name or self.type]
        direct = held if held.itemsize == dtype.itemsize else None

        def write(registers: list[Value], value: Value) -> None:
            if value.dtype is not direct:
                if value.dtype.kind == "f":
                    value = value.view(f"u{value.dtype.itemsize}")
                elif direct is None:
                    value = value.astype(dtype)
                value = value.astype(held, copy=False)
            registers[slot] = value

        return write

    def compute(self, function: Callable[..., Value], *sources: Reader, result: str = "") -> Step:
        """The step `d = function(sources)`."""
        write = self.write(0, result)
        if len(sources) == 1:
            (a,) = sources
            return lambda t: write(r := t.registers, function(a(r)))
        if len(sources) == 2:
            a, b = sources
            return lambda t: write(r := t.registers, function(a(r), b(r)))
        if len(sources) == 3:
            a, b, c = sources
            return lambda t: write(r := t.registers, function(a(r), b(r), c(r)))
        return lambda t: write(r := t.registers, function(*[source(r) for source in sources]))


_CARRYING = {"addc", "subc"}
_compilers: dict[tuple[str, bool], tuple[Compiler, set[str]]] = {}


def handles(
    opcodes: str, modifiers: str = "", *, floats: bool | None = None
) -> Callable[[Compiler], Compiler]:
    """Register a compiler for float types, the others, or both, with every modifier it honours."""

    def register(compiler: Compiler) -> Compiler:
        for opcode in opcodes.split():
            for kind in (False, True) if floats is None else (floats,):
                _compilers[opcode, kind] = compiler, set(modifiers.split())
        return compiler

    return register


def compile_step(i: Instruction) -> Step:
    compiler, honoured = _compilers.get((i.opcode, i.type in FLOATS), (None, set()))
    if compiler is None:
        raise UnsupportedError(f"unknown instruction {i.opcode}")
    for modifier in i.modifiers:
        if modifier not in honoured and not modifier.startswith(("L1::", "L2::")):
            raise UnsupportedError(f"unknown modifier .{modifier} of {i.opcode}")
    step = compiler(i)
    return _guarded(i, i.guard, step) if i.guard else step


def _guarded(i: Instruction, guard: str, step: Step) -> Step:
    condition, written = i.read(guard, "pred"), i.slots()[1]

    def guarded(t: Threads) -> None:
        outer, registers = t.mask, t.registers
        mask = condition(registers)
        if not mask.ndim:
            return step(t) if mask else None
        mask = mask if outer is None else mask & outer
        if np.count_nonzero(mask):
            before = {slot: registers[slot] for slot in written}
            t.select(mask)
            step(t)
            t.select(outer)
            for slot, old in before.items():
                registers[slot] = np.where(mask, registers[slot], old)
        return None

    return guarded
