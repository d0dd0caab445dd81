"""Turns a kernel into basic blocks, with the device functions that it calls inlined."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpusim.errors import CudaError, Status
from gpusim.machine import Context
from gpusim.memory import POISON, Allocation, round_up
from gpusim.ptx import collectives, comparisons, floats, integers, movement  # noqa: F401
from gpusim.ptx.instruction import (
    CARRY,
    Instruction,
    Reader,
    Register,
    Scope,
    Step,
    UnsupportedError,
    compile_step,
)
from gpusim.ptx.syntax import Routine, Source, Variable, integer, variables
from gpusim.ptx.threads import LOCAL, PARAM, SHARED, WARP, Value

SPECIAL = re.compile(
    r"%(?:n?(?:tid|ctaid)\.[xyz]|laneid|warpid|n?smid|lanemask_\w\w|dynamic_smem_size)$"
)
WARP_WIDE = {"shfl", "vote", "redux", "match"}


@dataclass(eq=False)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    # A selector picks one of the successors for each thread. With none, the threads exit.
    successors: list[Block] = field(default_factory=list)
    selector: Callable[[], Reader] | None = None
    barrier: bool = False  # Whether a whole thread block has to arrive before it starts.
    members: Reader | None = None  # The lanes of a warp that have to, if any.
    order: int = 0
    live: int = 0  # Bit sets over register slots: what is needed from its start, and what it sets.
    written: int = 0
    read: set[int] = field(default_factory=set)

    @functools.cached_property
    def steps(self) -> list[Step]:
        """Compiled on first use, since much of a kernel never runs."""
        steps = []
        for instruction in self.instructions:
            try:
                steps.append(compile_step(instruction))
            except UnsupportedError as error:
                reason = f"not simulated: {error}, in `{instruction}`"
                raise CudaError(Status.ILLEGAL_INSTRUCTION, reason) from None
        return steps

    @functools.cached_property
    def select(self) -> Reader | None:
        return self.selector() if self.selector else None


class ModuleScope(Scope):
    """Brings special registers and the module's shared variables in as a kernel names them."""

    def __init__(self, program: Program, source: Source) -> None:
        super().__init__(None, [])
        self.program = program
        self.source = source

    def find(self, name: str) -> object:
        if name not in self.names:
            variable = self.source.variables.get(name)
            if SPECIAL.match(name):
                self.program.special[name] = self.declare(name, "u32").slot
            elif variable and variable.space == "shared" and not variable.extern:
                self.names[name] = self.program.place_shared(variable)
        return self.names.get(name)


class Program:
    def __init__(self, source: Source, kernel: Routine, addresses: dict[str, int]) -> None:
        self.name = kernel.name
        self.shared_size = self.local_size = 0
        self.special: dict[str, int] = {}
        self._source = source
        self._stack = 0
        self._blocks = [Block()]

        module = ModuleScope(self, source)
        module.names |= addresses | {"WARP_SZ": WARP}
        module.declare(CARRY, "pred")
        scope = Scope(module, module.registers)
        for parameter, (offset, _) in zip(kernel.parameters, kernel.layout, strict=True):
            scope.names[parameter.name] = PARAM + offset
        try:
            self._inline([kernel], scope, None)
        except UnsupportedError as error:
            raise CudaError(Status.NOT_SUPPORTED, f"{self.name}: not simulated: {error}") from None
        self.entry = self._blocks[0]
        self._find_live_registers(self._put_in_order())

        dynamic = [v for v in source.variables.values() if v.space == "shared" and v.extern]
        self.dynamic_start = round_up(self.shared_size, max([1, *(v.alignment for v in dynamic)]))
        module.names |= {variable.name: SHARED + self.dynamic_start for variable in dynamic}
        self.registers = [_poison(register) for register in module.registers]

    def place_shared(self, variable: Variable) -> int:
        offset = round_up(self.shared_size, variable.alignment)
        self.shared_size = offset + variable.size
        return SHARED + offset

    def _place_local(self, variable: Variable) -> int:
        offset = round_up(self._stack, variable.alignment)
        self._stack = offset + variable.size
        self.local_size = max(self.local_size, self._stack)
        return LOCAL + offset

    def _declare(self, statement: str, scope: Scope) -> None:
        if declared := re.match(r"\.reg\s*\.(\w+)\s+([^.]+)$", statement):
            for name in "".join(declared[2].split()).split(","):
                if "<" in name:
                    scope.families[name.partition("<")[0]] = declared[1]
                else:
                    scope.declare(name, declared[1])
        elif found := variables(statement):
            (variable,) = found
            if variable.space != "shared":
                scope.names[variable.name] = self._place_local(variable)
                return
            module = scope
            while module.parent:  # One copy, however often its function is inlined.
                module = module.parent
            if variable.name not in module.names:
                module.names[variable.name] = self.place_shared(variable)
        elif not statement.startswith((".pragma", ".callprototype")):
            raise UnsupportedError(f"the directive `{statement}`")

    def _follow(self, block: Block) -> Block:
        """Fall through into a new block."""
        self._blocks[-1].successors.insert(0, block)
        self._blocks.append(block)
        return block

    def _jump(self, i: Instruction, targets: list[Block], index: int | None = None) -> None:
        current, following = self._blocks[-1], Block()
        if i.guard and index is not None:
            raise UnsupportedError(f"a predicated `{i}`")
        if i.guard:
            current.successors = [following, *targets]
            current.selector = functools.partial(i.read, i.guard, "pred")
        else:
            current.successors = targets
            current.selector = None if index is None else functools.partial(i.read, index, "u32")
        current.read = i.slots()[0]
        self._blocks.append(following)

    def _inline(self, callers: list[Routine], scope: Scope, end: Block | None) -> None:
        """Append the innermost routine. It returns to `end`."""
        statements = callers[-1].statements
        frames = [self._stack]
        _declare_labels(statements, 0, scope)
        label = ""
        for position, statement in enumerate(statements):
            if statement == "{":
                scope = Scope(scope, scope.registers)
                frames.append(self._stack)
                _declare_labels(statements, position + 1, scope)
            elif statement == "}":
                scope, self._stack = scope.parent or scope, frames.pop()
            elif statement[-1] == ":":
                label = statement[:-1].strip()
                self._follow(scope.names[label])
            elif statement.startswith(".branchtargets"):
                scope.names[label] = [scope.find(n) for n in re.findall(r"[\w$]+", statement)[1:]]
            elif statement[0] == ".":
                self._declare(statement, scope)
            else:
                self._append(Instruction(statement, scope), callers, end)
        self._stack = frames[0]

    def _append(self, i: Instruction, callers: list[Routine], end: Block | None) -> None:
        if i.opcode == "bra":
            self._jump(i, [i.scope.find(i.operands[0])])
        elif i.opcode == "brx":
            self._jump(i, i.scope.find(i.operands[1]), index=0)
        elif i.opcode in ("ret", "exit"):
            self._jump(i, [end if end and i.opcode == "ret" else Block()])
        elif i.opcode == "call" and not i.guard and (callee := self._callee(i, callers)):
            module = i.scope
            while module.parent:
                module = module.parent
            scope, after = Scope(module, module.registers), Block()
            lists = [n for n, operand in enumerate(i.operands) if operand[0] == "("]
            given = [name for n in lists for name in i.elements(n)]
            for formal, actual in zip(callee.results + callee.parameters, given, strict=True):
                scope.names[formal.name] = i.scope.find(actual)
            self._inline([*callers, callee], scope, after)
            self._follow(after)
        else:
            if i.opcode in WARP_WIDE or "warp" in i:
                self._follow(Block(members=i.read(-1, "b32")))
            elif i.opcode in ("bar", "barrier"):
                self._follow(Block(barrier=True))
            self._blocks[-1].instructions.append(i)

    def _callee(self, i: Instruction, callers: list[Routine]) -> Routine | None:
        callee = self._source.routines.get(next(name for name in i.operands if name[0] != "("))
        return None if callee in callers else callee

    def _put_in_order(self) -> list[Block]:
        """Number the blocks in reverse postorder: running the lowest first makes threads rejoin."""
        position = {block: n for n, block in enumerate(self._blocks)}
        finished: list[Block] = []
        seen: set[Block] = set()
        stack = [(self.entry, False)]
        while stack:
            block, expanded = stack.pop()
            if expanded:
                block.order = -len(finished)
                finished.append(block)
            elif block not in seen:
                seen.add(block)
                block.successors = [_skip_empty(successor) for successor in block.successors]
                ahead = sorted(block.successors, key=lambda b: position.get(b, len(position)))
                stack += [(block, True), *((successor, False) for successor in ahead)]
        return finished

    @staticmethod
    def _find_live_registers(postorder: list[Block]) -> None:
        for block in postorder:
            needed, written = block.read, set[int]()
            for instruction in reversed(block.instructions):
                reads, writes = instruction.slots()
                needed -= writes
                needed |= reads
                written |= writes
            block.live, block.written = (sum(1 << n for n in slots) for slots in (needed, written))
        changed = True
        while changed:
            changed = False
            for block in postorder:
                for successor in block.successors:
                    if missing := successor.live & ~block.written & ~block.live:
                        block.live |= missing
                        changed = True


def _skip_empty(block: Block) -> Block:
    for _ in range(4):  # Bounded, because an endless loop can be empty too.
        if block.instructions or block.selector or not block.successors:
            break
        block = block.successors[0]
    return block


def _declare_labels(statements: list[str], start: int, scope: Scope) -> None:
    """Give each label of the scope that opens here its block, so that branches can go forwards."""
    depth = 0
    for position in range(start, len(statements)):
        statement = statements[position]
        depth += (statement == "{") - (statement == "}")
        if depth < 0:
            return
        if depth == 0 and statement[-1] == ":":
            scope.names[statement[:-1].strip()] = Block()


def _poison(register: Register) -> Value:
    return np.uint64(POISON * 0x0101_0101_0101_0101).astype(register.dtype)


def place_globals(source: Source, context: Context) -> dict[str, Allocation]:
    """Allocate and initialise a module's global and constant variables."""
    wanted = [v for v in source.variables.values() if v.space in ("global", "const") and v.size]
    placed = {v.name: Allocation("module", v.size, context, context.device) for v in wanted}

    def evaluate(text: str) -> int:
        if part := re.fullmatch(r"(0x[0-9A-Fa-f]+)\((.*)\)", text):  # One byte of an address.
            mask = integer(part[1])
            return (evaluate(part[2]) & mask) // (mask & -mask)
        if symbol := re.fullmatch(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?", text):
            # Functions have no address. A call through one is refused when it is reached.
            return placed[symbol[1]].address + int(symbol[2] or 0) if symbol[1] in placed else 0
        return integer(text)

    for variable in wanted:
        words = placed[variable.name].words(variable.width)
        words.fill(0)
        modulus = 1 << 8 * variable.width
        words[: len(variable.values)] = [evaluate(text) % modulus for text in variable.values]
    return placed
