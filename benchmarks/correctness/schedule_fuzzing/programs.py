"""Random programs: a few stages, each of which reads what earlier ones wrote."""

import random
from dataclasses import dataclass

EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]

    def at(self, indices) -> str:
        return f"{self.name}[{', '.join(indices) or '()'}]"


def axes(count: int) -> list[str]:
    return [f"v{n}" for n in range(count)]


class Generator:
    def __init__(self, seed: int, scale: int) -> None:
        self.rng, self.scale = random.Random(seed), scale
        self.dtype = self.rng.choice(("int32", "int32", "float32"))
        self.arguments: list[Tensor] = []
        self.made: list[Tensor] = []
        self.unread: set[Tensor] = set()
        self.lines: list[str] = []
        self.blocks = 0

    def extent(self) -> int:
        return self.rng.choice(EXTENTS) * self.scale

    def number(self) -> str:
        return f"T.{self.dtype}({self.rng.choice((-3, -1, 1, 2, 5))})"

    def argument(self, shape) -> Tensor:
        self.arguments.append(Tensor(f"X{len(self.arguments)}", tuple(shape)))
        return self.arguments[-1]

    def result(self, shape) -> Tensor:
        self.made.append(Tensor(f"P{len(self.made)}", tuple(shape)))
        self.unread.add(self.made[-1])
        self.last_written = self.made[-1]
        return self.made[-1]

    def source(self) -> Tensor:
        """Mostly the latest result; an older one gets several consumers."""
        usable = [tensor for tensor in self.made if tensor.shape]
        if not usable:
            return self.argument(self.extent() for _ in range(self.rng.choice((1, 2, 2, 2, 3))))
        chosen = usable[-1] if self.rng.random() < 0.75 else self.rng.choice(usable)
        self.unread.discard(chosen)
        return chosen

    def companion(self, shape) -> str:
        """A second operand over some of the axes: an earlier result, or a new argument."""
        fitting = [t for t in (*self.made, *self.arguments) if t.shape == shape[: len(t.shape)]]
        if fitting and self.rng.random() < 0.5:
            tensor = self.rng.choice(fitting)
            self.unread.discard(tensor)
            return tensor.at(axes(len(tensor.shape)))
        kept = [n for n in range(len(shape)) if self.rng.random() < 0.7]
        return self.argument(shape[n] for n in kept).at(f"v{n}" for n in kept)

    def block(self, spatial, reduced, store: str, init: str | None = None) -> None:
        extents = [*spatial, *reduced]
        loops, margin = ", ".join(f"i{n}" for n in range(len(extents))), " " * 8
        kinds = "S" * len(spatial) + "R" * len(reduced)
        self.lines += [
            f"    for {loops} in T.grid({', '.join(map(str, extents))}):",
            f'{margin}with T.sblock("b{self.blocks}"):',
            f'{margin}    {", ".join(axes(len(extents)))} = T.axis.remap("{kinds}", [{loops}])',
            *([f"{margin}    with T.init():", f"{margin}        {init}"] if init else []),
            f"{margin}    {store}",
        ]
        self.blocks += 1

    def elementwise(self) -> None:
        x, rng = self.source(), self.rng
        order = list(range(len(x.shape)))
        if rng.random() < 0.25:
            rng.shuffle(order)
        shape = tuple(x.shape[n] for n in order)
        value = x.at(f"v{order.index(n)}" for n in range(len(order)))
        forms = ("{} + {}", "{} + {}", "{} - {}", "{1} - {0}", "{} * {}", "T.max({}, {})")
        for _ in range(rng.choice((1, 1, 2))):
            other = self.companion(shape) if rng.random() < 0.6 else self.number()
            value = f"({rng.choice(forms).format(value, other)})"
        self.block(shape, (), f"{self.result(shape).at(axes(len(shape)))} = {value}")

    def along_one_axis(self) -> None:
        """A stencil, a stride, a crop, a mirror, an upsampling or a padding."""
        x, rng = self.source(), self.rng
        dim = rng.randrange(len(x.shape))
        size, v, reach = x.shape[dim], f"v{dim}", rng.choice((1, 2))

        def at(index: str) -> str:
            return x.at(index if n == dim else f"v{n}" for n in range(len(x.shape)))

        inside = f"{reach} <= {v} and {v} < {size + reach}"
        forms = [
            (size - reach, f"{at(v)} - {at(f'{v} + {reach}')}"),
            (size - 2, f"{at(v)} + {at(f'{v} + 1')} * {self.number()} + {at(f'{v} + 2')}"),
            (size // 2, f"{at(f'{v} * 2')} - {at(f'{v} * 2 + 1')}"),
            ((size + 2) // 3, f"{at(f'{v} * 3')} + {self.number()}"),
            (size - reach, at(f"{v} + {reach}")),
            (size, f"{at(f'{size - 1} - {v}')} + {self.number()}"),
            (size * 2, at(f"{v} // 2")),
            (
                size + 2 * reach,
                f"T.if_then_else({inside}, {at(f'{v} - {reach}')}, {self.number()})",
            ),
        ]
        extent, value = rng.choice([form for form in forms if form[0] > 0])
        shape = (*x.shape[:dim], extent, *x.shape[dim + 1 :])
        self.block(shape, (), f"{self.result(shape).at(axes(len(shape)))} = {value}")

    def accumulate(self, shape, reduced, term: str, form: str = "{} + {}") -> None:
        start = self.rng.choice(("zero", "zero", "number", "operand", "in-out"))
        first = f"T.{self.dtype}(0)" if start == "zero" else self.number()
        first = self.companion(shape) if start == "operand" else first
        target = self.result(shape)
        if start == "in-out":
            self.arguments.append(target)
        cell = target.at(axes(len(shape)))
        init = None if start == "in-out" else f"{cell} = {first}"
        self.block(shape, reduced, f"{cell} = {form.format(cell, term)}", init)

    def reduction(self) -> None:
        x, rng = self.source(), self.rng
        dims = list(range(len(x.shape)))
        gone = rng.sample(dims, min(len(dims), rng.choice((1, 1, 1, 2))))
        order = [n for n in dims if n not in gone] + gone
        term = x.at(f"v{order.index(n)}" for n in dims)
        term = rng.choice((term, f"({term} + {self.number()})", f"{term} * {term}"))
        form = rng.choice(("{} + {}", "{} + {}", "T.max({}, {})", "T.min({}, {})"))
        shape = tuple(x.shape[n] for n in dims if n not in gone)
        self.accumulate(shape, [x.shape[n] for n in gone], term, form)

    def product(self) -> None:
        x, columns = self.source(), self.extent()
        *rows, j, k = axes(len(x.shape) + 1)
        if self.rng.random() < 0.5:
            weight = self.argument((x.shape[-1], columns)).at((k, j))
        else:
            weight = self.argument((columns, x.shape[-1])).at((j, k))
        self.accumulate((*x.shape[:-1], columns), x.shape[-1:], f"{x.at((*rows, k))} * {weight}")

    def convolution(self) -> None:
        x, stride = self.source(), self.rng.choice((1, 1, 2))
        window = min(x.shape[-1], self.rng.choice((2, 3)))
        *rows, j, k = axes(len(x.shape) + 1)
        term = f"{x.at((*rows, f'{j} * {stride} + {k}'))} * {self.argument((window,)).at((k,))}"
        self.accumulate((*x.shape[:-1], (x.shape[-1] - window) // stride + 1), (window,), term)

    def in_place(self) -> None:
        """An update of a buffer, perhaps from its neighbours, which fixes the loops' order."""
        x, rng = self.source(), self.rng
        self.unread.add(x)
        self.last_written = x
        shifts = [rng.choice((-1, 0, 0, 1)) if size > 1 else 0 for size in x.shape]
        shape = tuple(size - abs(shift) for size, shift in zip(x.shape, shifts, strict=True))
        cell, other = (
            x.at(f"v{n} + {int(shift * sign > 0)}" for n, shift in enumerate(shifts))
            for sign in (1, -1)
        )
        self.block(shape, (), f"{cell} = {other} + {self.companion(shape)}")

    def text(self) -> str:
        kinds = (self.elementwise, self.along_one_axis, self.reduction, self.product)
        kinds += (self.convolution, self.in_place)
        for stage in self.rng.choices(kinds, (5, 4, 3, 3, 1, 1.5), k=self.rng.randint(1, 4)):
            stage()
        self.unread.add(self.last_written)
        outputs = [t for t in self.made if t in self.unread or self.rng.random() < 0.1]
        arguments = list(dict.fromkeys((*self.arguments, *outputs)))
        signature = ", ".join(f'{t.name}: T.Buffer({t.shape}, "{self.dtype}")' for t in arguments)
        allocations = [
            f'    {t.name} = T.sblock_alloc_buffer({t.shape}, "{self.dtype}")'
            for t in self.made
            if t not in arguments
        ]
        head = ["@T.prim_func(s_tir=True)", f"def main({signature}):"]
        return "\n".join([*head, *allocations, *self.lines, ""])


def random_program(seed: int, scale: int = 1) -> str:
    """TVMScript with ragged extents, times ``scale``."""
    return Generator(seed, scale).text()
