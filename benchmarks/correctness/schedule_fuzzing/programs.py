"""Random programs for the fuzzer: one to four blocks, each reading what earlier ones wrote."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17)


@dataclass(frozen=True)
class NamedBuffer:
    name: str
    shape: tuple[int, ...]

    def at(self, indices: Iterable[str]) -> str:
        """Returns the source text of an access to one element."""
        return f"{self.name}[{', '.join(indices) or '()'}]"


def axes(count: int) -> list[str]:
    return [f"v{n}" for n in range(count)]


class ProgramGenerator:
    """Writes one random program in TVMScript, block by block."""

    def __init__(self, seed: int, scale: int) -> None:
        self.rng, self.scale = random.Random(seed), scale
        self.dtype = self.rng.choice(("int32", "int32", "float32"))
        self.arguments: list[NamedBuffer] = []
        self.results: list[NamedBuffer] = []
        self.unread: set[NamedBuffer] = set()
        self.lines: list[str] = []
        self.block_count = 0

    def extent(self) -> int:
        return self.rng.choice(EXTENTS) * self.scale

    def constant(self) -> str:
        return f"T.{self.dtype}({self.rng.choice((-3, -1, 1, 2, 5))})"

    def new_argument(self, shape: Iterable[int]) -> NamedBuffer:
        self.arguments.append(NamedBuffer(f"X{len(self.arguments)}", tuple(shape)))
        return self.arguments[-1]

    def new_result(self, shape: Iterable[int]) -> NamedBuffer:
        self.results.append(NamedBuffer(f"P{len(self.results)}", tuple(shape)))
        self.unread.add(self.results[-1])
        self.last_written = self.results[-1]
        return self.results[-1]

    def source(self) -> NamedBuffer:
        """Returns the buffer that the next block reads.

        That is usually the latest result. Picking an older one gives a buffer several consumers.
        """
        usable = [buffer for buffer in self.results if buffer.shape]
        if not usable:
            return self.new_argument(self.extent() for _ in range(self.rng.choice((1, 2, 2, 2, 3))))
        chosen = usable[-1] if self.rng.random() < 0.75 else self.rng.choice(usable)
        self.unread.discard(chosen)
        return chosen

    def second_operand(self, shape: tuple[int, ...]) -> str:
        """Returns a load from an existing buffer or a new argument, over some of the axes."""
        fitting = [t for t in (*self.results, *self.arguments) if t.shape == shape[: len(t.shape)]]
        if fitting and self.rng.random() < 0.5:
            buffer = self.rng.choice(fitting)
            self.unread.discard(buffer)
            return buffer.at(axes(len(buffer.shape)))
        kept = [n for n in range(len(shape)) if self.rng.random() < 0.7]
        return self.new_argument(shape[n] for n in kept).at(f"v{n}" for n in kept)

    def block(self, spatial, reduced, store: str, init: str | None = None) -> None:
        """Adds a loop nest around one block, given its spatial and reduction extents."""
        extents = [*spatial, *reduced]
        loops, indent = ", ".join(f"i{n}" for n in range(len(extents))), " " * 8
        kinds = "S" * len(spatial) + "R" * len(reduced)
        self.lines += [
            f"    for {loops} in T.grid({', '.join(map(str, extents))}):",
            f'{indent}with T.sblock("b{self.block_count}"):',
            f'{indent}    {", ".join(axes(len(extents)))} = T.axis.remap("{kinds}", [{loops}])',
            *([f"{indent}    with T.init():", f"{indent}        {init}"] if init else []),
            f"{indent}    {store}",
        ]
        self.block_count += 1

    def elementwise(self) -> None:
        x, rng = self.source(), self.rng
        order = list(range(len(x.shape)))
        if rng.random() < 0.25:
            rng.shuffle(order)
        shape = tuple(x.shape[n] for n in order)
        value = x.at(f"v{order.index(n)}" for n in range(len(order)))
        forms = ("{} + {}", "{} + {}", "{} - {}", "{1} - {0}", "{} * {}", "T.max({}, {})")
        for _ in range(rng.choice((1, 1, 2))):
            other = self.second_operand(shape) if rng.random() < 0.6 else self.constant()
            value = f"({rng.choice(forms).format(value, other)})"
        self.block(shape, (), f"{self.new_result(shape).at(axes(len(shape)))} = {value}")

    def along_one_axis(self) -> None:
        """Adds a stencil, strided read, crop, mirror, upsampling or padding along one axis."""
        x, rng = self.source(), self.rng
        dim = rng.randrange(len(x.shape))
        size, v, offset = x.shape[dim], f"v{dim}", rng.choice((1, 2))

        def at(index: str) -> str:
            return x.at(index if n == dim else f"v{n}" for n in range(len(x.shape)))

        inside = f"{offset} <= {v} and {v} < {size + offset}"
        forms = [
            (size - offset, f"{at(v)} - {at(f'{v} + {offset}')}"),
            (size - 2, f"{at(v)} + {at(f'{v} + 1')} * {self.constant()} + {at(f'{v} + 2')}"),
            (size // 2, f"{at(f'{v} * 2')} - {at(f'{v} * 2 + 1')}"),
            ((size + 2) // 3, f"{at(f'{v} * 3')} + {self.constant()}"),
            (size - offset, at(f"{v} + {offset}")),
            (size, f"{at(f'{size - 1} - {v}')} + {self.constant()}"),
            (size * 2, at(f"{v} // 2")),
            (
                size + 2 * offset,
                f"T.if_then_else({inside}, {at(f'{v} - {offset}')}, {self.constant()})",
            ),
        ]
        extent, value = rng.choice([form for form in forms if form[0] > 0])
        shape = (*x.shape[:dim], extent, *x.shape[dim + 1 :])
        self.block(shape, (), f"{self.new_result(shape).at(axes(len(shape)))} = {value}")

    def accumulate(self, shape, reduced, term: str, form: str = "{} + {}") -> None:
        """Adds a reduction of ``term``, with a random kind of initial value or with none."""
        start = self.rng.choice(("zero", "zero", "number", "operand", "in-out"))
        first = f"T.{self.dtype}(0)" if start == "zero" else self.constant()
        first = self.second_operand(shape) if start == "operand" else first
        target = self.new_result(shape)
        if start == "in-out":
            self.arguments.append(target)
        element = target.at(axes(len(shape)))
        init = None if start == "in-out" else f"{element} = {first}"
        self.block(shape, reduced, f"{element} = {form.format(element, term)}", init)

    def reduction(self) -> None:
        x, rng = self.source(), self.rng
        dims = list(range(len(x.shape)))
        reduced = rng.sample(dims, min(len(dims), rng.choice((1, 1, 1, 2))))
        order = [n for n in dims if n not in reduced] + reduced
        term = x.at(f"v{order.index(n)}" for n in dims)
        term = rng.choice((term, f"({term} + {self.constant()})", f"{term} * {term}"))
        form = rng.choice(("{} + {}", "{} + {}", "T.max({}, {})", "T.min({}, {})"))
        shape = tuple(x.shape[n] for n in dims if n not in reduced)
        self.accumulate(shape, [x.shape[n] for n in reduced], term, form)

    def product(self) -> None:
        x, columns = self.source(), self.extent()
        *rows, j, k = axes(len(x.shape) + 1)
        if self.rng.random() < 0.5:
            weight = self.new_argument((x.shape[-1], columns)).at((k, j))
        else:
            weight = self.new_argument((columns, x.shape[-1])).at((j, k))
        self.accumulate((*x.shape[:-1], columns), x.shape[-1:], f"{x.at((*rows, k))} * {weight}")

    def convolution(self) -> None:
        x, stride = self.source(), self.rng.choice((1, 1, 2))
        window = min(x.shape[-1], self.rng.choice((2, 3)))
        *rows, j, k = axes(len(x.shape) + 1)
        term = f"{x.at((*rows, f'{j} * {stride} + {k}'))} * {self.new_argument((window,)).at((k,))}"
        self.accumulate((*x.shape[:-1], (x.shape[-1] - window) // stride + 1), (window,), term)

    def in_place(self) -> None:
        """Adds an in-place update. If it reads neighbouring elements, the loop order matters."""
        x, rng = self.source(), self.rng
        self.unread.add(x)
        self.last_written = x
        shifts = [rng.choice((-1, 0, 0, 1)) if size > 1 else 0 for size in x.shape]
        shape = tuple(size - abs(shift) for size, shift in zip(x.shape, shifts, strict=True))
        element, other = (
            x.at(f"v{n} + {int(shift * sign > 0)}" for n, shift in enumerate(shifts))
            for sign in (1, -1)
        )
        self.block(shape, (), f"{element} = {other} + {self.second_operand(shape)}")

    def text(self) -> str:
        kinds = (self.elementwise, self.along_one_axis, self.reduction, self.product)
        kinds += (self.convolution, self.in_place)
        for stage in self.rng.choices(kinds, (5, 4, 3, 3, 1, 1.5), k=self.rng.randint(1, 4)):
            stage()
        self.unread.add(self.last_written)
        outputs = [t for t in self.results if t in self.unread or self.rng.random() < 0.1]
        arguments = list(dict.fromkeys((*self.arguments, *outputs)))
        signature = ", ".join(f'{t.name}: T.Buffer({t.shape}, "{self.dtype}")' for t in arguments)
        allocations = [
            f'    {t.name} = T.sblock_alloc_buffer({t.shape}, "{self.dtype}")'
            for t in self.results
            if t not in arguments
        ]
        head = ["@T.prim_func(s_tir=True)", f"def main({signature}):"]
        return "\n".join([*head, *allocations, *self.lines, ""])


def random_program(seed: int, scale: int = 1) -> str:
    """Returns the TVMScript of a random program, with extents multiplied by ``scale``."""
    return ProgramGenerator(seed, scale).text()
