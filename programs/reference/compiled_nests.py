"""The machine code of the reference's nests, which all programs in a process share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache

import tvm
from tvm import tirx

from .. import ir
from ..lowering import llvm
from .nests import Nests
from .storage import Variant
from .translation import Translation, translate

_MAX_CACHED = 1024
_MAX_PER_MODULE = 8
"""Nests share a module, which saves LLVM's fixed costs, but its time grows faster than its size."""


@dataclass(frozen=True)
class CompiledNest:
    """A function that takes ``case``, and then ``pointers`` addresses, of which some are unused.

    ``Memory.parameters`` lists the others.
    """

    function: Callable[..., object]
    case: int
    pointers: int
    holding_sums: frozenset[int]
    """The operands that hold the result of a sum after the nest."""


_cache: OrderedDict[Variant, CompiledNest] = OrderedDict()
"""The least recently used come first."""
_lock = threading.Lock()


def _cached(variant: Variant) -> CompiledNest | None:
    with _lock:
        if variant in _cache:
            _cache.move_to_end(variant)
        return _cache.get(variant)


def _remember(compiled: dict[Variant, CompiledNest]) -> None:
    with _lock:
        _cache.update(compiled)
        while len(_cache) > _MAX_CACHED:
            _cache.popitem(last=False)


def compile_nests(program: Nests, inexact: Collection[int], perturbs: bool) -> list[CompiledNest]:
    """Returns the code of each nest. ``inexact`` has the variables that come with errors."""
    found: dict[Variant, CompiledNest] = {}
    missing: dict[Variant, Translation] = {}
    variants, holding_sums = [], set(program.summed)
    for nest in program.nests:
        subsets = [
            frozenset([n for n, variable in enumerate(nest.operands) if variable in subset])
            for subset in (inexact, program.summed, holding_sums)
        ]
        variant = Variant(nest.template, subsets[0], subsets[1], subsets[2], perturbs)
        if variant not in found and variant not in missing:
            if compiled := _cached(variant):
                found[variant] = compiled
            else:
                missing[variant] = translate(variant)
        after = (found.get(variant) or missing[variant]).holding_sums
        holding_sums.update(nest.operands[n] for n in after)
        variants.append(variant)
    pending = list(missing.items())
    for start in range(0, len(pending), _MAX_PER_MODULE):
        built = _build(dict(pending[start : start + _MAX_PER_MODULE]))
        _remember(built)
        found |= built
    return [found[variant] for variant in variants]


@cache
def _options() -> dict[str, object]:
    return {"mcpu": tvm.target.codegen.llvm_get_system_cpu(), "opt-level": 1}


def _build(translations: dict[Variant, Translation]) -> dict[Variant, CompiledNest]:
    count = max(len(translation.parameters) for translation in translations.values())
    address = tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global")
    chosen, pointers = tirx.Var("case", "int32"), [tirx.Var(f"p{n}", address) for n in range(count)]
    cases = []
    for case, translation in enumerate(translations.values()):
        pairs = zip(translation.parameters, pointers, strict=False)
        declared = [tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in pairs]
        cases.append(
            ir.guarded(
                [tirx.EQ(chosen, tirx.const(case))], ir.sequence([*declared, translation.body])
            )
        )
    function = llvm.build([chosen, *pointers], ir.sequence(cases), _options())["main"]
    return {
        variant: CompiledNest(function, case, count, translation.holding_sums)
        for case, (variant, translation) in enumerate(translations.items())
    }
