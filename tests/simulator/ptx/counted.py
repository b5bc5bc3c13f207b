"""The C that a counted kernel has before its statements, to note accesses for traffic.c.

Lanes make one request if they are at the same instruction in the same trip of every loop around it. That is how a warp
runs if it reconverges as early as it can. Counting each lane's visits would not do: a lane that skips a trip would be
put with the others' next one. So each loop has a key, which changes with every trip and starts from its parent's.
"""

import numpy as np
from scipy.sparse import csgraph, csr_array

from tests.simulator.ptx.matrices import bytes_read
from tests.simulator.ptx.operands import Scope
from tests.simulator.ptx.parser import Instruction, Label, Statement, bits_of, elements

KINDS = ("ld", "st", "atom", "ldmatrix", "cp.async", "mma", "dp4a", "shfl", "wgmma")
"""In the order of traffic.c's tallies."""
_OTHER_NAMES = {"ldu": "ld", "red": "atom", "cp": "cp.async"}
_SPACES = {"global": "GLOBAL", "shared": "SHARED", "shared::cta": "SHARED", None: "GENERIC"}


class Notes:
    """For one function. Its body as a whole is loop 0."""

    def __init__(self, body: list[Statement]) -> None:
        self._body, self._graph = body, _successors(body)
        self._loop_of = np.zeros(len(body), int)
        self._children: list[list[int]] = [[]]
        self._headers: set[int] = set()
        self._find_loops(0, np.arange(len(body)))

    def _find_loops(self, parent: int, members: np.ndarray) -> None:
        """Each cycle among these statements is in a loop, whose own loops are the cycles that avoid its headers."""
        _, parts = csgraph.connected_components(self._graph[members][:, members], connection="strong")
        for part in np.flatnonzero(np.bincount(parts) > 1):
            inside, loop = members[parts == part], len(self._children)
            self._children[parent].append(loop)
            self._children.append([])
            self._loop_of[inside] = loop
            entered = self._graph[np.flatnonzero(self._loop_of != loop)].indices
            headers = np.intersect1d(inside, entered).tolist() or [inside[0]]
            self._headers.update(headers)
            self._find_loops(loop, np.setdiff1d(inside, headers))

    def start(self) -> str:
        return f"u64 trip[{len(self._children)}] = {{thread->caller}}; {self._next_trip(0)}"

    def _next_trip(self, loop: int) -> str:
        return " ".join(
            f"trip[{each}] = mixed(trip[{loop}], {each});" for each in (*self._children[loop], loop)
        )

    def around(self, at: int, code: str, scope: Scope) -> str:
        """The statement's own C, with its notes."""
        statement, loop = self._body[at], self._loop_of[at]
        if at in self._headers:
            return f"{code} {self._next_trip(loop)}"
        if not isinstance(statement, Instruction):
            return code
        note = _note(statement, scope, f"mixed(trip[{loop}], -__LINE__)")
        if note and statement.guard:
            note = f"if ({scope.read(statement.guard, 'pred')}) {{ {note} }}"
        return note + code


def _successors(body: list[Statement]) -> csr_array:
    labels = {statement.name: at for at, statement in enumerate(body) if isinstance(statement, Label)}
    edges = []
    for at, statement in enumerate(body):
        opcode = statement.opcode if isinstance(statement, Instruction) else None
        if opcode == "bra":
            edges.append((at, labels[statement.operands[0]]))
        if at + 1 < len(body) and (opcode not in ("bra", "ret", "exit", "trap") or statement.guard):
            edges.append((at, at + 1))
    return csr_array((np.ones(len(edges)), np.array(edges, "int32").reshape(-1, 2).T), (len(body), len(body)))


def _note(instruction: Instruction, scope: Scope, key: str) -> str:
    name, operands = _OTHER_NAMES.get(instruction.opcode, instruction.opcode), instruction.operands
    if name == "call":
        return f"thread->caller = {key};"
    if name not in KINDS or instruction.choice(("param", "local", "const")):
        return ""
    if name in ("mma", "wgmma", "dp4a", "shfl"):
        return f"note_use({KINDS.index(name)});"

    def access(space, operand, width, size=None):
        where = f"SPACE_{_SPACES[space]}, {scope.address(operand)}"
        return f"note_access({KINDS.index(name)}, {where}, {width}, {size or width}, {key});"

    places, space = [operand for operand in operands if operand[0] == "["], instruction.choice(_SPACES)
    if not places:  # A wait for copies.
        return ""
    if name == "cp.async":
        to, source, width = operands[:3]
        return access("shared", to, width) + access("global", source, width, bytes_read(instruction, scope))
    if name == "ldmatrix":  # Each quarter of the warp has the rows of one matrix.
        return access(
            space, places[0], 16, f"thread->number % 32 < {8 * len(elements(operands[0]))} ? 16 : 0"
        )
    count = int((instruction.choice(("v2", "v4", "v8")) or "v1")[1:])
    return access(space, places[0], count * bits_of(instruction.types[0]) // 8)
