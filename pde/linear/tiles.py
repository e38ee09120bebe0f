"""The innermost loops of the multifrontal method, on tiles of a block that fill the registers.

Each is a strip: it takes a few rows, whose length is a multiple of `LANES`, and goes along them
tile by tile. They are written in LLVM's own language, so that every loop over a tile is unrolled.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dinokit.pde.linear import simd
from dinokit.pde.linear.simd import LANES

type Tile = list[list[Any]]

# For each height of a tile, how many vectors wide it can be.
_WIDEST = {8: 3, 4: 4, 3: 4, 2: 4, 1: 4} if simd.HAS_AVX512 else {8: 1, 4: 3, 3: 3, 2: 4, 1: 4}


class _Writer:
    """Emits the operations on a tile that is `count` vectors wide and starts at a `column`."""

    def __init__(self, builder: Any, column: Any, count: int) -> None:
        self.builder, self._column, self._lanes = builder, column, range(0, count * LANES, LANES)

    def at(self, base: Any, *offsets: Any) -> Any:
        """Add offsets to a pointer. A pair stands for its product."""
        for offset in offsets:
            pair = offset if isinstance(offset, tuple) else (offset, 1)
            factors = (self._column.type(one) if type(one) is int else one for one in pair)
            base = self.builder.gep(base, [self.builder.mul(*factors)])
        return base

    def load(self, row: Any) -> list[Any]:
        return [simd.emit_load(self.builder, self.at(row, self._column, j)) for j in self._lanes]

    def store(self, row: Any, vectors: list[Any]) -> None:
        for j, vector in zip(self._lanes, vectors, strict=True):
            simd.emit_store(self.builder, self.at(row, self._column, j), vector)

    def minus(self, vectors: list[Any], multiplier: Any, others: list[Any]) -> list[Any]:
        """Return `vectors` less the number at the address `multiplier` times `others`."""
        return self.plus(vectors, multiplier, others, sign=-1.0)

    def plus(
        self, vectors: list[Any], multiplier: Any, others: list[Any], sign: float = 1.0
    ) -> list[Any]:
        number = self.builder.load(multiplier)
        times = simd.emit_splat(self.builder, self.builder.fmul(number, number.type(-sign)))
        pairs = zip(vectors, others, strict=True)
        return [simd.emit_minus_product(self.builder, c, times, b) for c, b in pairs]

    def slot(self, work: Any, slots: Any, index: Any, width: Any) -> Any:
        """Return the row `slots[index]` of `work`."""
        number = self.builder.load(self.at(slots, index))
        return self.at(work, (self.builder.sext(number, width.type), width))

    def folded(self, tile: Tile, start: Any, stop: Any, step: Callable[[Tile, Any], Tile]) -> Tile:
        """Return the tile after `step` has changed it for each index of a range."""
        builder = self.builder
        places = [[cgutils.alloca_once_value(builder, one) for one in row] for row in tile]

        def current() -> Tile:
            return [[builder.load(one) for one in row] for row in places]

        with cgutils.for_range(builder, stop, stop.type(start)) as loop:
            for row, vectors in zip(places, step(current(), loop.index), strict=True):
                for place, vector in zip(row, vectors, strict=True):
                    builder.store(vector, place)
        return current()


def _strip(emit: Callable[..., None], height: int, widest: int | None = None) -> Any:
    """Return the compiled function of a row length, a tuple of pointers and one of integers."""
    widest = widest or _WIDEST[height]

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        columns, *tuples = arguments
        given = [one for own in tuples for one in cgutils.unpack_tuple(builder, own)]
        number = columns.type
        start = cgutils.alloca_once_value(builder, number(0))
        head, end = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(head)
        builder.position_at_end(head)
        rest = builder.sub(columns, column := builder.load(start))
        size = builder.select(
            builder.icmp_signed("<", rest, number(widest * LANES)), rest, number(widest * LANES)
        )
        if widest > 2:  # A last tile of one vector would leave the processor waiting.
            is_awkward = builder.icmp_signed("==", rest, number((widest + 1) * LANES))
            size = builder.select(is_awkward, number((widest - 1) * LANES), size)
        builder.store(builder.add(column, size), start)
        switch = builder.switch(size, end)
        for count in range(1, widest + 1):
            switch.add_case(number(count * LANES), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit(_Writer(builder, column, count), range(height), *given)
            builder.branch(head)
        builder.position_at_end(end)
        return context.get_dummy_value()

    @intrinsic
    def strip(_, columns, pointers, sizes):  # type: ignore[no-untyped-def]
        return types.void(types.intp, pointers, sizes), generate

    return strip


def _product(write: _Writer, rows: range, c: Any, a: Any, b: Any, stride: Any, depth: Any) -> None:
    """C -= A^T B, for A and B of `depth` rows. The rows of all three are `stride` apart."""

    def step(tile: Tile, k: Any) -> Tile:
        right = write.load(write.at(b, (k, stride)))
        return [write.minus(tile[i], write.at(a, (k, stride), i), right) for i in rows]

    tile = write.folded([write.load(write.at(c, (i, stride))) for i in rows], 0, depth, step)
    for i in rows:
        write.store(write.at(c, (i, stride)), tile[i])


def _forward(write: _Writer, rows: range, *arguments: Any) -> None:
    """Solve for some rows of `work`, put them in `y`, and take them out of the front's later rows.

    `panel` and `slots` start at the first of them, from where the front has `size` rows left.
    """
    y, work, panel, slots, stride, size, width = arguments
    tile = [write.load(write.slot(work, slots, i, width)) for i in rows]
    for i in rows:
        for k in range(i):
            tile[i] = write.minus(tile[i], write.at(panel, (k, stride), i), tile[k])
        write.store(write.at(y, (i, width)), tile[i])
    with cgutils.for_range(write.builder, size, size.type(len(rows))) as loop:
        vectors = write.load(row := write.slot(work, slots, loop.index, width))
        for i in rows:
            vectors = write.minus(vectors, write.at(panel, (i, stride), loop.index), tile[i])
        write.store(row, vectors)


def _backward(write: _Writer, rows: range, *arguments: Any) -> None:
    """Solve for some rows of `work`, given `y`, the `inverses` of their pivots and the later rows.

    The rows of `y` are `y_stride` apart, and the rest is as in `_forward`.
    """
    y, inverses, work, panel, slots, stride, size, width, y_stride = arguments

    def scaled(i: int) -> list[Any]:
        times = simd.emit_splat(write.builder, write.builder.load(write.at(inverses, i)))
        return [write.builder.fmul(one, times) for one in write.load(write.at(y, (i, y_stride)))]

    def step(tile: Tile, j: Any) -> Tile:
        known = write.load(write.slot(work, slots, j, width))
        return [write.minus(tile[i], write.at(panel, (i, stride), j), known) for i in rows]

    tile = write.folded([scaled(i) for i in rows], len(rows), size, step)
    for i in reversed(rows):
        for k in reversed(rows[i + 1 :]):
            tile[i] = write.minus(tile[i], write.at(panel, (i, stride), k), tile[k])
        write.store(write.slot(work, slots, i, width), tile[i])


def _scatter(write: _Writer, _: range, row: Any, block: Any, *arguments: Any) -> None:
    """Add a row to `count` rows of a block, which `indices` name, each time with its weight."""
    indices, weights, count, stride = arguments
    vectors = write.load(row)
    with cgutils.for_range(write.builder, count) as loop:
        target = write.slot(block, indices, loop.index, stride)
        write.store(target, write.plus(write.load(target), write.at(weights, loop.index), vectors))


def _gather(write: _Writer, _: range, row: Any, block: Any, *arguments: Any) -> None:
    """The transpose of that."""
    indices, weights, count, stride = arguments

    def step(tile: Tile, e: Any) -> Tile:
        source = write.load(write.slot(block, indices, e, stride))
        return [write.plus(tile[0], write.at(weights, e), source)]

    write.store(row, *write.folded([write.load(row)], 0, count, step))


scatter, gather = _strip(_scatter, 1, 8), _strip(_gather, 1, 8)
product_4, product_8 = (_strip(_product, height) for height in (4, 8))
forward_1, forward_2, forward_3, forward_4 = (_strip(_forward, h) for h in (1, 2, 3, 4))
backward_1, backward_2, backward_3, backward_4 = (_strip(_backward, h) for h in (1, 2, 3, 4))
