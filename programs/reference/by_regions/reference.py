"""The reference of a program whose tensors need not fit in one process."""

import copy
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from ...algebra.allowances import with_allowances
from ...algebra.identities import Identity
from ...errors import ProgramError
from ...program import Program
from ...regions import Region, whole_region
from ...signature import Argument, ArgumentValue, Inputs
from .. import hard_inputs
from ..checking import (
    MAX_HARD_SETS,
    MAX_TERMS,
    MIN_FINITE_FRACTION,
    MIN_HARD_SETS,
    Reference,
    bytes_to_check,
    check_tolerance,
)
from ..evaluation import ALL_TERMS, BadDataError, Effort
from ..expectations import Case, GuardedArguments
from ..inputs import candidate_sizes, limits_of_attempts, named_inputs
from ..nests import Nests
from ..weights import scales_from_shapes
from .contents import Contents, VirtualArray
from .samples import RegionSample, Sampler

_MAX_BYTES_FOR_WHOLE_TENSORS = 64 << 20
_MIN_BYTES_FOR_REGIONS = 1 << 20
_TAME_PER_HARD_BUDGET = 4
_MAX_WORK = 1 << 30
_SECONDS_PER_BYTE = 2e-9
"""What it takes to make the shards and to inspect them, if the ranks share one core."""


class SampledCase(Case):
    """One set of data. A sample of its results is evaluated when a kernel's is first compared."""

    def __init__(
        self, program: Program, sampler: Sampler, contents: Mapping[str, Contents], effort: Effort
    ) -> None:
        super().__init__(program.arguments, {}, {}, {})
        self.sampler, self.contents, self.effort = sampler, contents, effort
        self._samples: dict[tuple[str, Region], RegionSample | None] = {}

    @property
    def is_informative(self) -> bool:
        return any(sample and sample.expected.is_informative for sample in self._samples.values())

    def choose(self, argument: Argument, shards: list[Region]) -> list[Region]:
        budget = MAX_TERMS / sum(other.is_written for other in self.arguments)
        budget /= _TAME_PER_HARD_BUDGET if self.effort.is_worst_case else 1
        return self.sampler.choose(argument, budget, shards)

    def sample(self, argument: Argument, region: Region) -> RegionSample | None:
        """Returns None where the program does not run cleanly on hard data."""
        if (key := (argument.name, region)) not in self._samples:
            try:
                sample = RegionSample(self.sampler, argument, region, self.contents, self.effort)
            except BadDataError:
                if not self.effort.is_worst_case:
                    raise
                self._samples[key] = None
            else:
                is_void = sample.is_in_doubt and self.effort.is_worst_case
                self._samples[key] = None if is_void else sample
        return self._samples[key]


class VirtualArguments(GuardedArguments):
    """Arguments whose shards the kernel makes, poisons and guards on its ranks in each call."""

    def __init__(self, case: SampledCase) -> None:
        self.virtual = {a.name: VirtualArray(a, None) for a in case.arguments if a.role != "scalar"}
        self.load(case)

    def load(self, case: Case) -> None:
        assert isinstance(case, SampledCase)
        self._case = case
        for name, array in self.virtual.items():
            array.contents = case.contents.get(name)
            array.choose_samples = partial(case.choose, array.argument)
        self.values = [
            self.virtual.get(a.name) or case.contents[a.name].read(()).item()
            for a in case.arguments
        ]
        self.reset()

    def reset(self, everything: bool = False) -> None:
        for array in self.virtual.values():
            array.pieces, array.fault = [], None

    def fault(self, case: Case | None = None) -> str | None:
        judge = case.tame if isinstance(case, RegionReference) else self._case
        assert isinstance(judge, SampledCase)
        for array in self.virtual.values():
            if array.fault:
                return array.fault
            for region, part, got in array.pieces:
                sample = judge.sample(array.argument, region)
                if mismatch := sample and sample.compare(part, got):
                    return mismatch
        return None


class RegionReference(Reference):
    """Compares sampled regions of the results. Its ``inputs`` are virtual arrays, and scalars."""

    def __init__(
        self, program: Program, inputs: Inputs | None = None, tolerance: float | None = None
    ) -> None:
        check_tolerance(tolerance)
        given = named_inputs(program, inputs)
        candidate_sizes(program, given)  # Raises if an input has the wrong shape.
        Case.__init__(self, program.arguments, {}, {}, {})
        self._program, self._nests, self.is_long_chain = program, Nests(program.func), False
        start, sampler = time.monotonic(), Sampler(program.func, program.name, tolerance)
        self.tame = self._most_finite_case(sampler, given)
        self._seconds_per_sample = time.monotonic() - start
        # All users share one set of arguments, since the ranks may have no room for a second.
        self._guarded = VirtualArguments(self.tame)
        pairs = zip(self.arguments, self._guarded.values, strict=True)
        self.inputs = {a.name: value for a, value in pairs if a.role != "output"}
        self._wider: dict[frozenset[Identity], RegionReference] = {frozenset(): self}

    def _most_finite_case(
        self, sampler: Sampler, given: Mapping[str, ArgumentValue]
    ) -> SampledCase:
        """Tries the ways to draw the inputs on the first sample of each result."""
        inputs = [argument for argument in self.arguments if argument.role != "output"]
        drawn = {argument.name for argument in inputs} - given.keys()
        scales, cases, failures = scales_from_shapes(self._nests), [], list[BadDataError]()
        for attempt, limits in enumerate(limits_of_attempts(self._steering, {}, drawn)):
            contents = {
                a.name: Contents(
                    a, given.get(a.name), attempt, limits.get(a.name), scales.get(a.name, 1)
                )
                for a in inputs
            }
            case = SampledCase(self._program, sampler, contents, Effort(ALL_TERMS, _MAX_WORK))
            try:
                samples = [
                    case.sample(a, region)
                    for a in self.arguments
                    if a.is_written
                    for region in case.choose(a, [whole_region(a.shape)])[:2]  # type: ignore[arg-type]
                ]
            except BadDataError as error:
                failures.append(error)
                continue
            finite = (float(np.isfinite(s.expected.values).mean()) for s in samples if s)
            cases.append((min(finite, default=1), case))
            if cases[1:] or cases[0][0] >= MIN_FINITE_FRACTION:
                break
        if not cases:
            raise ProgramError(f"{failures[0]} Pass inputs= with data that meets its constraints.")
        return max(cases, key=lambda pair: pair[0])[1]

    def guarded_arguments(self) -> VirtualArguments:
        self._guarded.load(self.tame)
        return self._guarded

    def allowing(self, program: Program, identities: Collection[Identity]) -> "RegionReference":
        if (key := frozenset(identities)) not in self._wider:
            func, tame = with_allowances(program.func, identities), self.tame
            sampler = Sampler(func, program.name, tame.sampler.tolerance)
            self._wider[key] = wider = copy.copy(self)
            wider.tame = SampledCase(program, sampler, tame.contents, tame.effort)
        return self._wider[key]

    def seconds_to_check(self, latency: float, max_hard_sets: int = MAX_HARD_SETS) -> float:
        handling = _SECONDS_PER_BYTE * sum(argument.size for argument in self.arguments)
        sets = 1 + len(self._recipes(True, (), max_hard_sets))
        return sets * (latency + handling + self._seconds_per_sample)

    def _recipes(
        self, keeps_nan: bool, bound: Collection[str], max_sets: int
    ) -> list[hard_inputs.Recipe]:
        # The kernel would meet the bad indices that no sample has, so what steers stays tame.
        fixed = {*bound, *self._steering.of_loops, *self._steering.of_indices}
        changing = [a for a in self.arguments if a.role != "output" and a.name not in fixed]
        shapes = {a.name: a.shape for a in changing}
        return list(islice(hard_inputs.recipes(changing, shapes), min(MIN_HARD_SETS, max_sets)))  # type: ignore[arg-type]

    def _cases(
        self, recipes: list[hard_inputs.Recipe], bound: Collection[str], may_flush: bool
    ) -> Iterator[tuple[str, Case, GuardedArguments]]:
        tame, guarded = self.tame, self.guarded_arguments()
        yield "", tame, guarded
        axes, effort = (
            hard_inputs.row_axes(self._nests),
            Effort(ALL_TERMS, _MAX_WORK, True, may_flush),
        )
        try:
            for recipe in recipes:
                hard = {
                    name: replace(
                        tame.contents[name],
                        hardening=(style, recipe.first_kind, axes.get(name, -1)),
                    )
                    for name, style in recipe.styles.items()
                }
                case = SampledCase(self._program, tame.sampler, {**tame.contents, **hard}, effort)
                guarded.load(case)
                yield f"with {recipe.label}, ", case, guarded
        finally:
            guarded.load(tame)


def is_too_large_to_hold(program: Program, rank_memory: int) -> bool:
    """Whether a rank with this many bytes should do without the whole of a program's tensors."""
    need = bytes_to_check(program, Nests(program.func), {})
    return need > np.clip(rank_memory / 4, _MIN_BYTES_FOR_REGIONS, _MAX_BYTES_FOR_WHOLE_TENSORS)
