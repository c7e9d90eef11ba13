"""Random steps, as source text that runs on our ``Schedule`` and on TVM's alike."""

import random

from tilewright.primitives.core.cursor import Cursor, blocks_of, root_of
from tilewright.programs import ir

WEIGHTS = {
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
    "fuse_reduction_epilogue": 2,
    **dict.fromkeys(
        """
        add_unit_loop annotate bind cache_index cache_inplace compute_root decompose_padding
        pad_einsum read_at reindex reindex_cache_read reindex_cache_write reorder_block_iter_var
        rolling_buffer set_scope storage_align transform_block_layout write_at
        """.split(),
        1,
    ),
}


def _index_map(rng: random.Random, rank: int) -> str:
    names = [f"x{n}" for n in range(rank)]
    parts = rng.sample(names, rank)
    if parts:
        first, factor = parts.pop(), rng.choice((2, 3, 4))
        forms = [[first], [f"{first} // {factor}", f"{first} % {factor}"], [f"{first} + 1"]]
        forms += [[f"{first} // {factor}"], [f"{first} + {parts[0]}"] if parts else [first]]
        parts += rng.choices(forms, (3, 3, 1, 1, 1))[0]
    return f"lambda {', '.join(names)}: ({''.join(f'{part}, ' for part in parts)})"


class _Arguments:
    """Arguments that mostly make sense for a primitive, with no regard for its legality."""

    def __init__(self, rng: random.Random, func: ir.Func) -> None:
        self.rng, self.blocks = rng, blocks_of(root_of(func))

    def block(self, wanted=lambda site: True) -> Cursor:
        fitting = [site for site in self.blocks if wanted(site)]
        return self.rng.choice(fitting if fitting and self.rng.random() < 0.95 else self.blocks)

    def loop(self, site: Cursor, position: int | None = None) -> str:
        position = self.rng.randrange(len(site.loops)) if position is None else position
        return f'loop("{site.name}", {position})'

    def pair(self) -> tuple[Cursor, Cursor]:
        pairs = [
            (first, second)
            for n, first in enumerate(self.blocks)
            for second in self.blocks[n + 1 :]
            if not set(first.written).isdisjoint(second.read)
        ]
        is_related = pairs and self.rng.random() < 0.95
        return self.rng.choice(pairs) if is_related else (self.block(), self.block())

    def of(self, primitive: str) -> list:
        rng, site = self.rng, self.block(lambda site: site.loops)
        (producer, consumer), reducer = self.pair(), self.block(lambda s: s.axes(ir.REDUCE))
        count, rank = len(site.loops), len(site.block.iter_vars)
        scope = repr(rng.choice(("global", "local")))
        role = rng.choice(("read", "write"))
        regions = site.block.reads if role == "read" else site.block.writes
        read = rng.randrange(max(len(site.block.reads), 1))
        match primitive:
            case "split":
                factor, other = rng.choice((1, 2, 3, 4, 5, 8)), rng.choice((2, 3))
                forms = ([None, factor], [None, factor], [factor, None], [None, other, factor])
                return [self.loop(site), rng.choice(forms)]
            case "reorder":
                return [self.loop(site, n) for n in rng.sample(range(count), rng.randint(2, count))]
            case "fuse":
                first = rng.randrange(count - 1)
                return [self.loop(site, first), self.loop(site, first + 1)]
            case "merge":
                depth = rng.randrange(min(len(producer.loops), len(consumer.loops)))
                return [self.loop(producer, depth), self.loop(consumer, depth)]
            case "loop_partition":
                return [self.loop(site), [rng.choice((1, 2, 4)), None]]
            case "parallel" | "unroll" | "add_unit_loop":
                return [self.loop(site)]
            case "vectorize":
                return [self.loop(site, range(count)[-1] if rng.random() < 0.7 else None)]
            case "bind":
                return [self.loop(site), repr(rng.choice(("blockIdx.x", "threadIdx.x")))]
            case "annotate":
                return [rng.choice((site, self.loop(site))), '"note"', 1]
            case "compute_at":
                return [producer, self.loop(consumer), rng.random() < 0.2]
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
            case "rfactor":
                feeding = reducer.loops_feeding(ir.REDUCE)
                steps = [n for n, o in enumerate(reducer.loops) if o.loop_var in feeding]
                return [self.loop(reducer, rng.choice(steps)), rng.choice((0, -1))]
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
                return [site, read, scope, *[f'[block("{site.name}")]'] * (rng.random() < 0.2)]
            case "cache_write":
                if rng.random() < 0.2:
                    return [producer, 0, scope, f'[block("{consumer.name}")]']
                return [site, 0, scope]
            case "set_scope":
                return [producer, 0, scope]
            case "cache_index":
                return [site, '"global"']
            case "read_at" | "write_at":
                return [self.loop(site), site, read * (primitive == "read_at"), scope]
            case "pack":
                return [site, read, self.loop(site)]
            case "reindex":
                return [site, (role, rng.randrange(len(regions)))]
            case "reindex_cache_read" | "reindex_cache_write":
                return [site, read * primitive.endswith("read"), scope, _index_map(rng, rank)]
            case "transform_layout":
                index = rng.randrange(len(regions))
                layout = _index_map(rng, len(regions[index].source.shape))
                return [site, (role, index), layout, rng.choice((None, None, 0))]
            case "transform_block_layout":
                return [site, _index_map(rng, rank)]
            case "reorder_block_iter_var":
                return [site, rng.sample(range(rank), rank)]
            case "rolling_buffer":
                return [producer, 0]
            case "storage_align":
                return [producer, 0, 0, 8, rng.choice((0, 3))]
            case "blockize":
                both = f'[block("{producer.name}"), block("{consumer.name}")]'
                return [both if rng.random() < 0.4 else self.loop(site)]
        raise LookupError(primitive)


def random_step(rng: random.Random, func: ir.Func) -> tuple[str, str]:
    """A primitive's name, and a call of it."""
    while True:
        primitive = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        try:
            arguments = _Arguments(rng, func).of(primitive)
        except (ValueError, IndexError):
            continue  # There was nothing to choose from, such as no loop.
        texts = (f'block("{a.name}")' if isinstance(a, Cursor) else str(a) for a in arguments)
        return primitive, f"sch.{primitive}({', '.join(texts)})"


def apply(sch, call: str) -> None:
    def loop(name: str, position: int):
        return sch.get_loops(sch.get_sblock(name))[position]

    eval(call, {"sch": sch, "block": sch.get_sblock, "loop": loop})
