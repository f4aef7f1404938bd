"""How a program is laid onto the GPU. None of it changes what the program computes."""

from numbers import Integral
from typing import NamedTuple

_LARGEST = 1024  # of any field; what is below it and still too large is refused with the reason


class Config(NamedTuple):
    """Overrides for the cost model, which chooses every field that is left as None.

    | Field                    | Meaning                                                                           |
    |--------------------------|-----------------------------------------------------------------------------------|
    | `tile_m`, `tile_n`       | the part of the output that one thread block computes at a time                   |
    | `swap`                   | puts N on the tensor cores' rows and M on their columns, which may be as few as 8 |
    | `cluster_m`, `cluster_n` | neighbouring tiles along that axis that share one load of the other operand       |
    | `split_k`                | thread blocks that each sum a part of K, and add their sums in a fixed order      |
    | `warpgroups`             | groups of 128 threads that share the tile's rows                                  |
    | `teams`                  | 2 gives two warpgroups a tile each, so that one multiplies while the other stores |
    | `blocks_per_sm`          | 2 leaves half of each multiprocessor free for the next kernel to start loading    |
    | `stages`, `depth`        | loads that shared memory holds, and the 128 bytes of each line of K in one        |
    | `stream_k`               | shares the last waves' work evenly, by handing tiles on part of the way through K |
    """

    tile_m: int | None = None
    tile_n: int | None = None
    swap: bool | None = None
    cluster_m: int | None = None
    cluster_n: int | None = None
    split_k: int | None = None
    warpgroups: int | None = None
    teams: int | None = None
    blocks_per_sm: int | None = None
    stages: int | None = None
    depth: int | None = None
    stream_k: bool | None = None


def check_config(config: object) -> None:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a cute_fp8.Config, not {type(config).__name__}")
    for field, value in config._asdict().items():
        if field in ("swap", "stream_k"):
            if value not in (None, False, True):
                raise ValueError(f"config.{field} is {value!r}, but must be True, False or None")
        elif not (value is None or (isinstance(value, Integral) and 1 <= int(value) <= _LARGEST)):
            raise ValueError(f"config.{field} is {value!r}, but must be None or a whole number from 1 to {_LARGEST}")
