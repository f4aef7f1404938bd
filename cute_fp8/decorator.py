"""`cute_fp8.kernel`: turns a function in the tile language into a kernel."""

import functools
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from codegen.backend import Launchable
from codegen.config import Config, check_config
from codegen.problem import Problem, Target
from cute_fp8 import devices
from cute_fp8.launch.binding import MISS, Binding, Options
from cute_fp8.launch.launcher import specialize
from mma_support import BackendUnsupported

_BACKENDS = ("cute", "reference")
_MAX_KEYS = 1024
_MAX_LAUNCHERS_FOR_A_KEY = 32

# By token, because torch.compile can carry a string out of the code that it traces, and not an object.
KERNELS: "weakref.WeakValueDictionary[str, Kernel]" = weakref.WeakValueDictionary()


class Kernel:
    """A decorated function. It is traced once for each kind of call, and runs on the device of its tensors."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if options.backend not in _BACKENDS:
            raise BackendUnsupported(f"there is no back end {options.backend!r}; the back ends are {_BACKENDS}")
        check_config(options.config)
        functools.update_wrapper(self, function)
        self.function, self.options = function, options
        self._launchers: dict[Any, tuple[Callable[..., Any], ...]] = {}
        self._tuned: dict[Problem, Config] = {}
        self._lock = threading.Lock()
        self.token = uuid.uuid4().hex
        KERNELS[self.token] = self

    def __reduce__(self) -> str:
        """Like a function, a kernel is pickled by its name and is its own copy."""
        return self.function.__qualname__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from cute_fp8.launch.compiled import call

            return call(self, args, kwargs)
        # The key only narrows the search: each launcher checks for itself that it fits.
        try:
            key = args[0].shape, args[1].shape
        except (AttributeError, IndexError):
            key = tuple([getattr(each, "shape", None) for each in (*args, *kwargs.values())])  # type: ignore[assignment]
        for launcher in self._launchers.get(key, ()):
            result = launcher(args, kwargs)
            if result is not MISS:
                return result
        return self._first_call(key, args, kwargs)

    def _first_call(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        binding = self.trace(args, kwargs)
        launcher = binding.guarded(self._tuned)
        result = launcher(args, kwargs)
        if result is MISS:  # the function changes what it reads, so no trace of it can be used twice
            return binding.unguarded(self._tuned, self)(*args, **kwargs)
        with self._lock:
            older = self._launchers.pop(key, ())
            self._launchers[key] = (launcher, *older[: _MAX_LAUNCHERS_FOR_A_KEY - 1])
            if len(self._launchers) > _MAX_KEYS:
                del self._launchers[next(iter(self._launchers))]
        return result

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Binding:
        """Traces a call without running it. The result's `launches` hold the programs."""
        return Binding(self.function, args, kwargs, self.options)

    def bind(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """This kernel for calls like this one, with no look-up and no guards, for callers that have their own.

        Floats and the tensors' data may change. Sizes, strides, types, devices, addresses modulo 16 and all else may
        not.
        """
        return self.trace(args, kwargs).unguarded(self._tuned, self)

    def with_options(self, **options: Any) -> "Kernel":
        """The same function with some of `kernel`'s options changed."""
        return Kernel(self.function, self.options._replace(**options))

    def launchables(self, *args: Any, target: Target, **kwargs: Any) -> list[Launchable]:
        """What this call would launch on `target`, one for each outermost loop. The tensors may be on any device."""
        binding = self.trace(args, kwargs)
        problems = [(launch, binding.problem(launch, target)) for launch in binding.launches]
        return [
            specialize(problem, self._tuned.get(problem, self.options.config), launch)
            for launch, problem in problems
            if 0 not in launch.extents[:3]
        ]

    def source(self, *args: Any, arch: str | None = None, **kwargs: Any) -> str:
        """The CuTe DSL that this call runs on `arch`: by default the current GPU, or sm_90a if there is none."""
        return "\n\n".join(
            each.source for each in self.launchables(*args, target=devices.chosen_target(arch), **kwargs)
        )

    def autotune(self, *args: Any, candidates: int = 8, **kwargs: Any) -> Config:
        """Races the cost model's best configs on this call, and uses the winner from now on for calls like it.

        The arguments are left as they were. Returns the winner, of the last loop if there are several.
        """
        from cute_fp8.launch.tuning import race

        winners = race(self.trace(args, kwargs), args, kwargs, candidates)
        with self._lock:
            self._tuned.update(winners)
            self._launchers.clear()
        return list(winners.values())[-1]


def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    backend: str = "cute",
    config: Config | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    static_shapes: bool | None = None,
) -> Any:
    """Decorates a function that is written with `cute_fp8.language`.

    `backend="cute"` compiles it for CUDA tensors and interprets it for CPU tensors; `"reference"` always interprets.
    `config` overrides the cost model. `fast_accum` lets every FP8 dot stay in the tensor cores' accumulator.
    `batch_invariant` keeps a row's bits the same at any M. Helion's `static_shapes` is accepted, and either value
    holds: the function sees real sizes, and no size is compiled in.
    """
    options = Options(backend, Config() if config is None else config, bool(fast_accum), bool(batch_invariant))
    return functools.partial(Kernel, options=options) if function is None else Kernel(function, options)
