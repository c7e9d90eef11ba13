"""Draws programs that update a few arrays again and again, often inside a time loop.

They have what ranks find hard: halos, writes to parts of a buffer or with gaps, edges that are set
apart, sums, and uses of the time step. All are in integers, so every result is exact.
"""

import random

_NAMES = ("A", "B", "C")


def _nest(rng: random.Random, rows: int, columns: int, step: str) -> list[str]:
    new, old, other = *rng.sample(_NAMES, 2), rng.choice(("K", *_NAMES))
    other = "K" if other == new else other
    top, left, bottom, right = (rng.randint(0, 2) for _ in range(4))
    height, width = rows - top - bottom, columns - left - right

    def near(name: str) -> str:
        return f"{name}[i + {rng.randint(0, top + bottom)}, j + {rng.randint(0, left + right)}]"

    def summed(update: str, init: str) -> list[str]:
        return [
            f"for i_, j_, k_ in T.grid({rows}, {columns}, {columns}):",
            f'    with T.block("sum{rng.getrandbits(30)}"):',
            '        i, j, k = T.axis.remap("SSR", [i_, j_, k_])',
            *["        with T.init():", f"            {new}[i, j] = {init}"] * bool(init),
            f"        {new}[i, j] += {update}",
        ]

    inner, own = f"for i, j in T.grid({height}, {width}):", f"{new}[i + {top}, j + {left}]"
    stencil = [inner, f"    {own} = {near(old)} - 3 * {near(old)} + {near(other)}"]
    edge, parity = rng.choice((0, rows - 1, f"{step} % {rows}")), f"{step} % 2"
    return rng.choice(
        [
            *[stencil] * 5,
            [inner, f"    {own} += {near(old)} + {step}"],
            [inner, f"    P[i, j] = {near(old)} * 5", f"    {own} = P[i, j] + {near(other)}"],
            [f"for i, j in T.grid({rows}, {columns}):", f"    {new}[i, j] = {old}[i, j] + 1"],
            [f"for j in range({columns}):", f"    {new}[{edge}, j] = {old}[1, j]"],
            [f"for i in range({rows}):", f"    {new}[i, 0] = {new}[i, {columns - 1}]"],
            [f"for i, j in T.grid({rows // 2}, {width}):", f"    {new}[2 * i, j] = {old}[i, j]"],
            [
                f"for i in range({rows - 2}):",
                f"    {new}[i + 1, 1 - {parity}] = {new}[i, {parity}] - {new}[i + 2, {parity}]",
            ],
            summed(f"{old}[i, k] * {other}[k % {rows}, j]", rng.choice(("", "1", "K[i, j]"))),
        ]
    )


def random_stepping_program(number: int) -> str:
    """Returns the TVMScript of the program with this number."""
    rng = random.Random(number)
    rows, columns = rng.choice((7, 25, 40)), rng.choice((6, 19, 31))
    shape = f'({rows}, {columns}), "int32"'
    is_temporary = rng.random() < 0.5
    arguments = ("K", *_NAMES[: 3 - is_temporary])
    body = [f"P = T.alloc_buffer({shape})"]
    if is_temporary:
        body += [f"C = T.alloc_buffer({shape})", f"for i, j in T.grid({rows}, {columns}):"]
        body.append("    C[i, j] = K[i, j] + j")
    for _ in range(rng.randint(1, 2)):
        is_loop = rng.random() < 0.7
        nests = [
            _nest(rng, rows, columns, "t" if is_loop else "1") for _ in range(rng.randint(1, 4))
        ]
        body += [f"for t in range({rng.randint(2, 4)}):"] * is_loop
        body += ["    " * is_loop + line for nest in nests for line in nest]
    body += [f"for i, j in T.grid({rows}, {columns}):", "    A[i, j] += C[i, j]"]
    signature = ", ".join(f"{name}: T.Buffer({shape})" for name in arguments)
    return "\n    ".join([f"@T.prim_func\ndef main({signature}):", *body])
