"""Chooses a tiling.

Every tiling is a compile, so one weight gets a small portfolio that together serves all M well, and each call takes
the portfolio's best.
"""

import functools
from typing import NamedTuple

import numpy as np

from codegen.config import Config
from codegen.cost import microseconds
from codegen.grid import Shape
from codegen.plan import Plan, Tiling, round_up
from codegen.tilings import legal_tilings, pick, promising
from mma_support import BackendUnsupported

PORTFOLIO = 12
# The M that a portfolio is chosen for, and how much each counts: all are as likely in their logarithm, in a tile's
# steps of 8, and powers of two are commoner still.
_LIKELY = np.concatenate([round_up(np.geomspace(1, 7000, 78).astype(int), 8), np.repeat(1 << np.arange(3, 15), 4)])
_LADDER, _LADDER_WEIGHTS = np.unique(_LIKELY, return_counts=True)
_AVERSION = 15  # to large losses: one of 1/15 counts double
_WORST_LOSS = 0.5  # no tiling gets credit for being less bad than this


class Request(NamedTuple):
    """All that the choice depends on, other than M."""

    plan: Plan  # its tiling is ignored
    shape: Shape
    config: Config
    upcast_axis: str | None
    can_split: bool


@functools.lru_cache(maxsize=128)
def _candidates(plan: Plan, config: Config, upcast_axis: str | None, can_split: bool) -> list[Tiling]:
    swaps = (upcast_axis == "n", upcast_axis != "n") if config.swap is None else (config.swap,)
    found = [legal_tilings(plan, config, swap, upcast_axis, can_split) for swap in swaps]
    if legal := [tilings for tilings in found if isinstance(tilings, Tiling)]:
        likely = [pick(tilings, promising(plan._replace(tiling=tilings))) for tilings in legal]
        return [tilings for tilings in likely if len(tilings.rows)] or legal
    given = {field: value for field, value in config._asdict().items() if value is not None}
    raise BackendUnsupported(f"{plan.name} cannot run on {plan.arch}{f' with {given}' if given else ''}: {found[0]}")


def _times(request: Request, candidates: list[Tiling], m: np.ndarray) -> np.ndarray:
    """For each M, the time of each candidate."""
    times = [microseconds(request.plan._replace(tiling=tilings), request.shape, m[:, None]) for tilings in candidates]
    return np.concatenate(times, axis=1)


def _keep(candidates: list[Tiling], positions: list[int]) -> list[Tiling]:
    starts = np.cumsum([0, *(len(tilings.rows) for tilings in candidates)])
    return [
        pick(tilings, np.array([position - start for position in positions if start <= position < end], dtype=int))
        for tilings, start, end in zip(candidates, starts, starts[1:], strict=False)
    ]


@functools.lru_cache(maxsize=1024)
def _portfolio(request: Request) -> list[Tiling]:
    """The tilings that lose least against the best at each M of the ladder: chosen greedily, then each chosen anew."""
    candidates = _candidates(request.plan, request.config, request.upcast_axis, request.can_split)
    times = _times(request, candidates, _LADDER * (min(request.shape.b, 8) if request.plan.offsets else 1))
    losses = np.minimum(np.log(times / times.min(axis=1, keepdims=True)), _WORST_LOSS)
    losses += _AVERSION * losses**2
    chosen: list[int] = []
    for _ in range(2 * PORTFOLIO):
        chosen = chosen[1 - PORTFOLIO :]
        least = losses[:, chosen].min(axis=1, keepdims=True, initial=np.inf)
        chosen.append(int((_LADDER_WEIGHTS @ np.minimum(least, losses)).argmin()))
    return _keep(candidates, sorted(set(chosen)))


def _fastest(request: Request, candidates: list[Tiling], m: int, count: int) -> list[Tiling]:
    order = np.argsort(_times(request, candidates, np.array([m]))[0], kind="stable")[:count]
    kept = (tilings for position in order for tilings in _keep(candidates, [position]))
    return [pick(tilings, 0) for tilings in kept if len(tilings.rows)]


def choose(request: Request, m: int) -> Tiling:
    return _fastest(request, _portfolio(request), m, 1)[0]


def ranked(request: Request, m: int, count: int) -> list[Tiling]:
    """The best tilings for this one M, whether or not they are in the portfolio."""
    candidates = _candidates(request.plan, request.config, request.upcast_axis, request.can_split)
    return _fastest(request, candidates, m, count)
