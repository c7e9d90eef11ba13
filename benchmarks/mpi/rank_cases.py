"""A communication lower bound and test programs, shared by the MPI benchmark and the tests."""

from itertools import pairwise

import tilewright as tw


def lower_bound(sizes: tuple[int, int, int], ranks: int) -> float:
    """Returns the fewest words that a rank must move in a matmul of these sizes.

    This is Theorem 3 of Al Daas, Ballard, Grigori, Kumar and Rouse, SPAA 2022.
    """
    m, n, k = sorted(sizes, reverse=True)
    if ranks <= m / n:
        touched = (m * n + m * k) / ranks + n * k
    elif ranks <= m * n / k**2:
        touched = 2 * (m * n * k**2 / ranks) ** 0.5 + m * n / ranks
    else:
        touched = 3 * (m * n * k / ranks) ** (2 / 3)
    return touched - (m * n + m * k + n * k) / ranks


def chain_of_gathers(count: int, size: int) -> tw.Schedule:
    """Returns ``count`` nests cut by rows, each of which reads all rows of the previous result."""
    names, square = ["X", *(f"P{n}" for n in range(1, count)), "Y"], f'({size}, {size}), "float32"'
    lines = ["@T.prim_func", f"def chain(X: T.Buffer({square}), Y: T.Buffer({square})):"]
    lines += [f"    {name} = T.alloc_buffer({square})" for name in names[1:-1]]
    for old, new in pairwise(names):
        lines.append(f"    for i, j in T.grid({size}, {size}):")
        lines.append(f"        {new}[i, j] = ({old}[i, j] + {old}[j, i]) * 0.5")
    sch = tw.Schedule(tw.parse("\n".join(lines)))
    for name in names[1:]:
        sch.distribute(sch.get_loops(name)[0], [0])
    return sch


class _ProgramText:
    """Collects the buffers and the loop nests of a float32 program."""

    def __init__(self) -> None:
        self._arguments, self._temporaries, self._nests = list[str](), list[str](), list[str]()

    def argument(self, name: str, *shape: int) -> None:
        self._arguments.append(f'{name}: T.Buffer({shape}, "float32")')

    def define(self, name: str, shape: dict[str, int], value: str, **summed: int) -> None:
        """Adds a nest that fills a buffer, with a sum if it has ``summed`` loops."""
        if not any(text.startswith(f"{name}:") for text in self._arguments):
            self._temporaries.append(f'{name} = T.alloc_buffer({tuple(shape.values())}, "float32")')
        loops, element = {**shape, **summed}, f"{name}[{', '.join(shape)}]"
        counters, kinds = ", ".join(f"{axis}_" for axis in loops), "S" * len(shape)
        self._nests += [
            f"for {counters} in T.grid{tuple(loops.values())}:",
            f'    with T.block("{name}"):',
            f'        {", ".join(loops)} = T.axis.remap("{kinds:R<{len(loops)}}", [{counters}])',
            *["        with T.init():", f"            {element} = 0.0"] * bool(summed),
            f"        {element} {'+=' if summed else '='} {value}",
        ]

    def parse(self) -> tw.Program:
        header = f"@T.prim_func\ndef main({', '.join(self._arguments)}):"
        return tw.parse("\n    ".join([header, *self._temporaries, *self._nests]))


def _attention(text: _ProgramText, x: str, n: int, tokens: int, width: int, heads: int) -> None:
    size, rows = width // heads, {"h": heads, "i": tokens}
    for name in "qkv":
        text.argument(f"W{name}{n}", width, width)
        term = f"{x}[i, k] * W{name}{n}[k, j]"
        text.define(f"{name.upper()}{n}", {"i": tokens, "j": width}, term, k=width)
    term = f"Q{n}[i, h * {size} + k] * K{n}[j, h * {size} + k]"
    text.define(f"S{n}", {**rows, "j": tokens}, term, k=size)
    text.define(f"E{n}", {**rows, "j": tokens}, f"T.exp(S{n}[h, i, j] / {size}.0)")
    text.define(f"Total{n}", rows, f"E{n}[h, i, k]", k=tokens)
    term = f"E{n}[h, i, k] / Total{n}[h, i] * V{n}[k, h * {size} + j]"
    text.define(f"Heads{n}", {**rows, "j": size}, term, k=tokens)
    text.argument(f"Wo{n}", width, width)
    term = f"Heads{n}[h, i, k] * Wo{n}[h * {size} + k, j]"
    text.define(f"Out{n}", {"i": tokens, "j": width}, term, h=heads, k=size)


def _feed_forward(text: _ProgramText, x: str, n: int, tokens: int, width: int) -> None:
    hidden, biased = {"i": tokens, "j": 4 * width}, f"Biased{n}[i, j]"
    text.argument(f"Up{n}", width, 4 * width)
    text.argument(f"UpBias{n}", 4 * width)
    text.argument(f"Down{n}", 4 * width, width)
    text.define(f"Hidden{n}", hidden, f"{x}[i, k] * Up{n}[k, j]", k=width)
    text.define(f"Biased{n}", hidden, f"Hidden{n}[i, j] + UpBias{n}[j]")
    text.define(f"Gelu{n}", hidden, f"{biased} / (1.0 + T.exp(-1.702 * {biased}))")
    term = f"Gelu{n}[i, k] * Down{n}[k, j]"
    text.define(f"Out{n}", {"i": tokens, "j": width}, term, k=4 * width)


def transformer(blocks: str, tokens: int, width: int, heads: int = 8) -> tw.Program:
    """Returns residual blocks in a row: attention for each ``a``, feed-forward for each ``f``."""
    text, x = _ProgramText(), "X"
    text.argument(x, tokens, width)
    text.argument(f"Y{len(blocks) - 1}", tokens, width)
    for n, kind in enumerate(blocks):
        if kind == "a":
            _attention(text, x, n, tokens, width, heads)
        else:
            _feed_forward(text, x, n, tokens, width)
        text.argument(f"Bias{n}", width)
        text.define(f"Y{n}", {"i": tokens, "j": width}, f"{x}[i, j] + Out{n}[i, j] + Bias{n}[j]")
        x = f"Y{n}"
    return text.parse()


_AVERAGE = "({0}[i, j + 1] + {0}[i + 2, j + 1] + {0}[i + 1, j] + {0}[i + 1, j + 2]) * 0.25"


def stencil_chain(size: int, steps: int) -> tw.Program:
    """Returns a nest for each step, which averages the four neighbours of each inner element."""
    text = _ProgramText()
    text.argument("U0", size, size)
    text.argument(f"U{steps}", *[size - 2 * steps] * 2)
    for step in range(1, steps + 1):
        text.define(
            f"U{step}", dict.fromkeys("ij", size - 2 * step), _AVERAGE.format(f"U{step - 1}")
        )
    return text.parse()


def stencil_in_time(size: int, steps: int) -> tw.Program:
    """Returns the same averages in a time loop over two buffers, whose edges stay as they are."""
    square = f'T.Buffer(({size}, {size}), "float32")'
    lines = ["@T.prim_func", f"def main(A: {square}, B: {square}):"]
    lines.append(f"    for t in range({steps // 2}):")
    for old, new in ("AB", "BA"):
        lines.append(f"        for i, j in T.grid({size - 2}, {size - 2}):")
        lines.append(f"            {new}[i + 1, j + 1] = {_AVERAGE.format(old)}")
    return tw.parse("\n".join(lines))
