"""Two warpgroups that take whole tiles in turns, so that each one's epilogue hides behind the other's loops."""

from collections.abc import Iterator

from cutlass import Int32, cute

from codegen.device.context import Context
from codegen.device.control import Variable, either, when
from codegen.device.ring import Rings, spare_barrier
from codegen.device.schedule import Work, tiles
from codegen.device.tile import Tile


def initialize_turns(context: Context) -> None:
    for team in range(2):
        cute.arch.mbarrier_init(spare_barrier(context, team), 4)


class TeamTile(Tile):
    def multiplied(self, position: int) -> None:
        with when((self.context.lane == 0) & (position == len(self.context.plan.loops) - 1)):
            cute.arch.mbarrier_arrive(spare_barrier(self.context, 1 - self.context.team))


def team_tiles(context: Context, rings: Rings) -> Iterator[Work]:
    """This team's tiles, each once the other team has started its last product."""
    number = Variable(Int32(0))
    for work in tiles(context):
        ours, theirs = either((number.get() & 1) == context.team)
        with ours:
            cute.arch.mbarrier_wait(spare_barrier(context, context.team), ((number.get() - 1) >> 1) & 1)
            yield work
        with theirs:
            for position in range(len(context.plan.loops)):
                first, last = work.steps(context, position)
                rings.stages.skip(last - first)
            rings.tile_vectors.advance()
        number.set(number.get() + 1)
