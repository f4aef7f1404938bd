"""A trace of one call, and the launchers that repeat it for calls of the same kind."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from codegen.config import Config
from codegen.problem import Problem, Target
from cute_fp8.language import tracer
from cute_fp8.language.host import Host
from cute_fp8.language.lowering import Launch
from cute_fp8.launch import layouts
from cute_fp8.launch.guards import Guards
from cute_fp8.launch.launcher import Writer, check_overlap
from cute_fp8.launch.script import indented

MISS = object()  # what a guarded launcher returns for a call that it does not fit


class Options(NamedTuple):
    backend: str = "cute"
    config: Config = Config()
    fast_accum: bool = False
    batch_invariant: bool = False


class Binding:
    """One trace of a function, for calls that are like this one. It lives only until its launcher is written."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, options: Options) -> None:
        self.options, self.arity, self.has_keywords = options, len(args), bool(kwargs)
        self.guards = Guards(function, args, kwargs)
        self.host = Host(self.guards.tensors)
        args, kwargs = self.guards.with_symbolic_floats(args, kwargs, self.host.conditions)
        self.result = self.host.views(tracer.run(function, args, kwargs, self.host, options.fast_accum))
        self.launches = [step for step in self.host.steps if isinstance(step, Launch)]
        self.given = {root.variable: root for root in self.host.roots.values() if root.given}
        self.tensors = dict(self.guards.tensors.values())
        # Only the low bits of an address matter to a kernel. The allocator's are zero.
        self.misalignment = {variable: self.tensors[variable].data_ptr() % 16 for variable in self.given}
        for launch in self.launches:
            for hazard in launch.hazards:
                written, other = launch.views[hazard.written], launch.views[hazard.other]
                if written.root is other.root:
                    check_overlap(launch, hazard, 0)

    def problem(self, launch: Launch, target: Target) -> Problem:
        return layouts.problem(launch, self.misalignment, target, self.options.batch_invariant)

    def written(self) -> list[torch.Tensor]:
        """The given tensors that a call changes."""
        stored = {launch.views[store.buffer].root for launch in self.launches for store in launch.program.stores}
        return [self.tensors[name] for name, root in self.given.items() if root in stored or root.twin._version]

    def guarded(self, tuned: Mapping[Problem, Config]) -> Callable[..., Any]:
        """A function of `(args, kwargs)`, which returns `MISS` unless the trace holds for them."""
        writer = Writer(self, tuned)
        miss = f"return {self.guards.constant(MISS)}"
        aligned = " | ".join(
            f"p_{variable} ^ {bits}".removesuffix(" ^ 0") for variable, bits in self.misalignment.items()
        )
        conditions = [self.guards.tensor_condition(), *self.guards.conditions, *self.guards.identities]
        conditions += dict.fromkeys(self.host.conditions)
        checks = [
            f"({self._parameters()}) = args",
            *(f"{variable} = {path}" for variable, path in self.guards.paths.items()),
            f"if not ({' and '.join(conditions)}): {miss}",
        ]
        lines = ["try:", *indented(checks), "except Exception:", *indented([miss]), *writer.addresses()]
        if aligned:
            lines.append(f"if ({aligned}) & 15: {miss}")
        return writer.define("args, kwargs", lines)

    def unguarded(self, tuned: Mapping[Problem, Config], otherwise: Any) -> Callable[..., Any]:
        """A function of the call's own arguments. It calls `otherwise` if a float takes the trace another way, or if
        arguments that were one object no longer are.
        """
        writer = Writer(self, tuned)
        parameters = self._parameters() + "**kwargs" * self.has_keywords
        lines = [f"{variable} = {self.guards.paths[variable]}" for variable in self.given]
        if conditions := " and ".join(dict.fromkeys([*self.guards.identities, *self.host.conditions])):
            lines.append(f"if not ({conditions}): return {self.guards.constant(otherwise)}({parameters})")
        return writer.define(parameters, lines + writer.addresses())

    def _parameters(self) -> str:
        return "".join(f"a{at}, " for at in range(self.arity))
