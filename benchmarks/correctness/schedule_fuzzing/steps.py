"""Draws random steps, as source text that runs on both our ``Schedule`` and TVM's."""

import random
from collections.abc import Callable

from tilewright.primitives.core.cursor import Cursor, blocks_inside, root_block
from tilewright.programs import ir

PRIMITIVE_WEIGHTS = {
    "split": 10,
    "reorder": 8,
    "compute_at": 8,
    "reverse_compute_at": 8,
    "fuse": 4,
    "fuse_blocks": 4,
    "decompose_reduction": 4,
    "cache_read": 3,
    "cache_write": 3,
    "parallel": 3,
    "vectorize": 4,
    "compute_inline": 3,
    "reverse_compute_inline": 3,
    "rfactor": 3,
    "unroll": 2,
    "merge": 2,
    "loop_partition": 2,
    "blockize": 2,
    "transform_layout": 2,
    "pack": 2,
    "compose_reduction": 2,
    "expand_buffer": 2,
    "compute_nest_at": 3,
    "fuse_reduction_epilogue": 2,
    **dict.fromkeys(
        """
        add_unit_loop annotate bind cache_index cache_inplace compute_root decompose_padding
        pad_einsum read_at reindex reindex_cache_read reindex_cache_write reorder_block_iter_var
        restore_unit_loops rolling_buffer set_scope storage_align transform_block_layout write_at
        """.split(),
        1,
    ),
}


def _index_map(rng: random.Random, rank: int) -> str:
    """Returns the source of a random index map, which is not always injective."""
    names = [f"x{n}" for n in range(rank)]
    parts = rng.sample(names, rank)
    if parts:
        first, factor = parts.pop(), rng.choice((2, 3, 4))
        forms = [[first], [f"{first} // {factor}", f"{first} % {factor}"], [f"{first} + 1"]]
        forms += [[f"{first} // {factor}"], [f"{first} + {parts[0]}"] if parts else [first]]
        parts += rng.choices(forms, (3, 3, 1, 1, 1))[0]
    return f"lambda {', '.join(names)}: ({''.join(f'{part}, ' for part in parts)})"


class _RandomArguments:
    """Draws arguments of the right kinds for a primitive, whether or not the step is legal."""

    def __init__(self, rng: random.Random, func: ir.Func) -> None:
        self.rng, self.blocks = rng, blocks_inside(root_block(func))

    def block(self, wanted: Callable[[Cursor], object] = lambda _: True) -> Cursor:
        """Returns a random block, which is nearly always one that ``wanted`` accepts."""
        fitting = [cursor for cursor in self.blocks if wanted(cursor)]
        return self.rng.choice(fitting if fitting and self.rng.random() < 0.95 else self.blocks)

    def loop(self, cursor: Cursor, position: int | None = None) -> str:
        """Returns source text that names a loop around a block, by default a random one."""
        position = self.rng.randrange(len(cursor.loops)) if position is None else position
        return f'loop("{cursor.name}", {position})'

    def block_pair(self) -> tuple[Cursor, Cursor]:
        """Returns two blocks, nearly always a producer and one of its consumers."""
        pairs = [
            (first, second)
            for n, first in enumerate(self.blocks)
            for second in self.blocks[n + 1 :]
            if not set(first.written).isdisjoint(second.read)
        ]
        is_related = pairs and self.rng.random() < 0.95
        return self.rng.choice(pairs) if is_related else (self.block(), self.block())

    def draw(self, primitive: str) -> list[object]:
        rng, cursor = self.rng, self.block(lambda cursor: cursor.loops)
        (producer, consumer), reducer = self.block_pair(), self.block(lambda s: s.axes(ir.REDUCE))
        count, rank = len(cursor.loops), len(cursor.block.iter_vars)
        scope = repr(rng.choice(("global", "local")))
        role = rng.choice(("read", "write"))
        regions = cursor.block.reads if role == "read" else cursor.block.writes
        read = rng.randrange(max(len(cursor.block.reads), 1))
        match primitive:
            case "split":
                factor, other = rng.choice((1, 2, 3, 4, 5, 8)), rng.choice((2, 3))
                forms = ([None, factor], [None, factor], [factor, None], [None, other, factor])
                return [self.loop(cursor), rng.choice(forms)]
            case "reorder":
                return [
                    self.loop(cursor, n) for n in rng.sample(range(count), rng.randint(2, count))
                ]
            case "fuse":
                first = rng.randrange(count - 1)
                return [self.loop(cursor, first), self.loop(cursor, first + 1)]
            case "merge":
                depth = rng.randrange(min(len(producer.loops), len(consumer.loops)))
                return [self.loop(producer, depth), self.loop(consumer, depth)]
            case "loop_partition":
                return [self.loop(cursor), [rng.choice((1, 2, 4)), None]]
            case "parallel" | "unroll" | "add_unit_loop":
                return [self.loop(cursor)]
            case "restore_unit_loops":
                return [cursor, count + 1]
            case "vectorize":
                return [self.loop(cursor, range(count)[-1] if rng.random() < 0.7 else None)]
            case "bind":
                return [self.loop(cursor), repr(rng.choice(("blockIdx.x", "threadIdx.x")))]
            case "annotate":
                return [rng.choice((cursor, self.loop(cursor))), '"note"', 1]
            case "compute_at":
                return [producer, self.loop(consumer), rng.random() < 0.2]
            case "compute_nest_at":
                return [producer, self.loop(consumer)]
            case "reverse_compute_at":
                return [consumer, self.loop(producer), rng.random() < 0.2]
            case "compute_inline" | "compute_root":
                return [producer]
            case "reverse_compute_inline":
                return [consumer]
            case "fuse_blocks" | "fuse_reduction_epilogue":
                return [producer, consumer]
            case "decompose_reduction":
                return [reducer, self.loop(reducer)]
            case "compose_reduction":
                return [
                    self.block(lambda s: s.written == reducer.written and s.name != reducer.name),
                    reducer,
                ]
            case "expand_buffer":
                return [producer, 0]
            case "rfactor":
                feeding = reducer.loop_vars_of(ir.REDUCE)
                positions = [n for n, o in enumerate(reducer.loops) if o.loop_var in feeding]
                return [self.loop(reducer, rng.choice(positions)), rng.choice((0, -1))]
            case "pad_einsum":
                return [reducer, [rng.choice((1, 2, 4)) for _ in reducer.block.iter_vars]]
            case "decompose_padding":
                padder = self.block(
                    lambda s: any(map(ir.select_operands, ir.collect(s.node, ir.Call)))
                )
                return [padder, self.loop(padder)]
            case "cache_inplace":
                return [self.block(lambda s: set(s.read) & set(s.written)), 0, scope]
            case "cache_read":
                return [cursor, read, scope, *[f'[block("{cursor.name}")]'] * (rng.random() < 0.2)]
            case "cache_write":
                if rng.random() < 0.2:
                    return [producer, 0, scope, f'[block("{consumer.name}")]']
                return [cursor, 0, scope]
            case "set_scope":
                return [producer, 0, scope]
            case "cache_index":
                return [cursor, '"global"']
            case "read_at" | "write_at":
                return [self.loop(cursor), cursor, read * (primitive == "read_at"), scope]
            case "pack":
                return [cursor, read, self.loop(cursor), None, rng.random() < 0.5]
            case "reindex":
                return [cursor, (role, rng.randrange(len(regions)))]
            case "reindex_cache_read" | "reindex_cache_write":
                return [cursor, read * primitive.endswith("read"), scope, _index_map(rng, rank)]
            case "transform_layout":
                index = rng.randrange(len(regions))
                layout = _index_map(rng, len(regions[index].source.shape))
                return [cursor, (role, index), layout, rng.choice((None, None, 0))]
            case "transform_block_layout":
                return [cursor, _index_map(rng, rank)]
            case "reorder_block_iter_var":
                return [cursor, rng.sample(range(rank), rank)]
            case "rolling_buffer":
                return [producer, 0]
            case "storage_align":
                return [producer, 0, 0, 8, rng.choice((0, 3))]
            case "blockize":
                both = f'[block("{producer.name}"), block("{consumer.name}")]'
                return [both if rng.random() < 0.4 else self.loop(cursor)]
        raise LookupError(primitive)


def random_step(rng: random.Random, func: ir.Func) -> tuple[str, str]:
    """Returns the name of a random primitive, and the source text of a call to it."""
    while True:
        primitive = rng.choices(list(PRIMITIVE_WEIGHTS), list(PRIMITIVE_WEIGHTS.values()))[0]
        try:
            arguments = _RandomArguments(rng, func).draw(primitive)
        except (ValueError, IndexError):
            continue  # The function lacks what the primitive takes, such as a loop.
        texts = (f'block("{a.name}")' if isinstance(a, Cursor) else str(a) for a in arguments)
        return primitive, f"sch.{primitive}({', '.join(texts)})"


def apply(sch, call: str) -> None:
    """Runs a step's source text on a schedule, which may be ours or TVM's."""

    def loop(name: str, position: int):
        return sch.get_loops(sch.get_sblock(name))[position]

    eval(call, {"sch": sch, "block": sch.get_sblock, "loop": loop})
