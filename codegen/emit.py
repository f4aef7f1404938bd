"""Writes a program as CuTe DSL source: its plan, its arithmetic and its signature.

Loading, synchronization and staging are in the kernel family's library, behind the iterators that the source calls.
"""

import collections
from collections.abc import Iterator

from codegen.analysis import Facts, LoopFacts, increments, split_powers
from codegen.ir import Cast, Loop, Node, Program, Store
from codegen.plan import Plan
from mma_support import DType

_HEADER = '''\
"""{name}, for {arch}."""

from cutlass import Float32, Int32, Int64, cute

from codegen.device import pointwise as op
from codegen.{family}.kernel import launch
from codegen.ir import Buffer, Cast, Dim, Scalar
from codegen.plan import LoopPlan, Plan, Tiling
from mma_support import DType
'''


class _Region:
    """Straight-line code for the values of one part of a tile."""

    def __init__(self, program: Program, plan: Plan, roots: list[int], loop: Loop | None = None) -> None:
        self.program, self.plan, self.loop = program, plan, loop
        self.nodes = list(program.nodes)
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.uses = collections.Counter(
            [*roots, *(argument for node in program.needed(roots) for argument in self.nodes[node].args)]
        )
        self.summed: set[int] = set()  # nodes that depend on a dot or a carry
        self.wide: set[int] = set()  # nodes that differ in each of a thread's columns
        for position in program.needed(roots):
            self._classify(position)
            self._simplify(position)

    def _private(self, position: int, op: str) -> bool:
        node = self.nodes[position]
        return node.op == op and node.dtype is DType.F32 and self.uses[position] == 1

    def _simplify(self, position: int) -> None:
        """Makes a scaled update one FMA an element. Done here, it gives every tiling the same bits."""
        node = self.nodes[position]
        for first, second in (node.args, node.args[::-1]) if node.op in ("mul", "add") else ():
            if not self._private(first, "mul"):
                continue
            if node.op == "add":
                self.nodes[position] = node._replace(op="fma", args=(*self.nodes[first].args, second))
                return
            factor, product = sorted(self.nodes[first].args, key=self.summed.__contains__)
            if self.loop and product in self.summed and self.summed.isdisjoint((factor, second)):
                self.nodes[first] = node._replace(args=(factor, second))
                self.nodes[position] = node._replace(args=(product, first))
                self.summed.remove(first)
                self.wide.discard(first)
                self._classify(first)
                return

    def _classify(self, position: int) -> None:
        op, _, args, attr = self.nodes[position]
        columns = self.plan.tiling.col_axis
        if op in ("dot", "carry") or self.summed.intersection(args):
            self.summed.add(position)
        if (
            position in self.summed
            or self.wide.intersection(args)
            or (op == "load" and self.program.buffers[attr].divisor(columns) == 1)
            or (op == "index" and attr == columns)
        ):
            self.wide.add(position)

    def _expression(self, node: Node) -> str:
        op, dtype, args, attr = node
        arguments = ", ".join(self.names[argument] for argument in args)
        match op:
            case "const":
                number = repr(attr) if str(attr).lstrip("-") not in ("inf", "nan") else f'float("{attr}")'
                return f"op.constant({number}, {dtype!r})"
            case "scalar":
                return f'tile.scalar("{self.program.scalars[attr].name}")'
            case "index" if attr == "k":
                return f"block.start({self.loop.block if self.loop else None})"
            case "index":
                return f'part.index("{attr}")'
            case "load":
                return f'part.load("{self.program.buffers[attr].name}")'
            case "dot":
                return f"part.dot({self.operands(node)})"
            case "carry":
                return f"acc{attr}[part]"
            case "cast":
                return f"op.cast({attr!r}, {self.plan.software_fp8}, {arguments})"
            case "reduce":
                return f'part.reduce({arguments}, "{attr.kind}", "{attr.axis}", {attr.block})'
        return f"op.{op}({arguments})"

    def operands(self, dot: Node) -> str:
        return ", ".join(f'"{self.program.buffers[buffer].name}"' for buffer in dot.attr)

    def _define(self, position: int) -> None:
        node = self.nodes[position]
        text = self._expression(node)
        if node.op not in ("const", "scalar"):
            self.lines.append(f"v{position} = {text}")
            text = f"v{position}.result()" if node.op == "dot" else f"v{position}"
        self.names[position] = text

    def value(self, root: int) -> str:
        """Emits what `root` needs and returns its name."""
        order: dict[int, None] = {}
        pending = [(root, False)]
        while pending:
            position, ready = pending.pop()
            if ready:
                order[position] = None
            elif position not in order and position not in self.names:
                pending += [(position, True), *((argument, False) for argument in self.nodes[position].args[::-1])]
        # Narrow values come first, so that their loads are done before the dots are.
        for position in sorted(order, key=lambda p: (p in self.wide, self.nodes[p].op != "dot")):
            self._define(position)
        return self.names[root]

    def store(self, store: Store) -> None:
        buffer, value = self.program.buffers[store.buffer], store.value
        node, cast = self.nodes[value], Cast(buffer.dtype)
        if node.op == "cast" and node.attr.dtype is buffer.dtype:
            # The store rounds, so it does the cast's work; after a random rounding it has only to keep infinities.
            random = len(node.args) > 1
            value, cast = (value, cast._replace(saturate=False)) if random else (node.args[0], node.attr)
        option = "" if cast == Cast(buffer.dtype) else f", {cast!r}"
        name = self.value(value)
        self.lines.append(f'part.store("{buffer.name}", {name}{option})')


def _indented(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"    {line}" for line in lines)]


def _loop(program: Program, plan: Plan, position: int, facts: LoopFacts) -> Iterator[str]:
    loop = program.loops[position]
    names = {carry: f"acc{program.nodes[carry.node].attr}" for carry in loop.carries}
    start = _Region(program, plan, [carry.initial for carry in loop.carries])
    for carry, name in names.items():
        yield f"{name} = tile.accumulator()"
        initial = start.value(carry.initial)
        start.lines.append(f"{name}.start(part, {initial})")
    yield from _indented("for part in tile.parts():", start.lines)

    promoted = [carry for carry in loop.carries if carry.node not in facts.in_place]
    body = _Region(program, plan, [carry.update for carry in promoted], loop)
    updates = [f"{names[carry]}[part] = {body.value(carry.update)}" for carry in promoted]
    for carry in (carry for carry in loop.carries if carry not in promoted):
        for dot, powers in (split_powers(program, term) for term in increments(program, carry) or ()):
            option = "" if powers is None else f', powers="{program.buffers[powers].name}"'
            updates.append(f"part.accumulate({names[carry]}, {body.operands(program.nodes[dot])}{option})")
    parts = _indented("for part in block.parts():", body.lines + updates)
    yield from _indented(f"for block in tile.blocks({position}):", parts)


def _plan(plan: Plan) -> Iterator[str]:
    yield "PLAN = Plan("
    for field, value in plan._asdict().items():
        if field in ("buffers", "loops") and value:
            yield from (f"    {field}=(", *(f"        {item!r}," for item in value), "    ),")
        else:
            yield f"    {field}={value!r},"
    yield ")"


def emit(program: Program, facts: Facts, plan: Plan) -> str:
    compute = [line for position, loop in enumerate(facts.loops) for line in _loop(program, plan, position, loop)]
    epilogue = _Region(program, plan, [store.value for store in program.stores])
    for store in program.stores:
        epilogue.store(store)
    compute += _indented("for part in tile.epilogue():", epilogue.lines)

    addresses = [f"{buffer.name}_address" for buffer in program.buffers]
    numbers = {f"{scalar.name}_value": scalar.dtype.cutlass_name for scalar in program.scalars}
    last = {"workspace": "Int64", "early": "Int32"}
    parameters = {"sizes": "Int64", **dict.fromkeys(addresses, "Int64"), **numbers, **last}
    signature = ", ".join(f"{name}: {kind}" for name, kind in parameters.items())
    given = f"sizes, [{', '.join(addresses)}], [{', '.join(numbers)}], {', '.join(last)}"
    call = f"launch(PLAN, compute, {given}, stream=stream)"
    sections = [
        [_HEADER.format(name=plan.name, arch=plan.arch, family=plan.family), *_plan(plan)],
        _indented("def compute(tile):", compute),
        ["@cute.jit(preprocess=False)", *_indented(f"def entry({signature}, stream):", [call])],
    ]
    return "\n\n\n".join("\n".join(section) for section in sections) + "\n"
