"""The reference results of a program, and the check of a kernel against them."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from .. import ir
from ..algebra.allowances import with_allowances
from ..algebra.identities import Identity
from ..dtypes import Array, numpy_type
from ..errors import LostDeviceError, ProgramError, TargetError, unknown_name
from ..limits import usable_memory
from ..program import Program
from ..signature import Inputs, solve_sizes
from . import hard_inputs
from .evaluation import (
    ALL_TERMS,
    BadDataError,
    Effort,
    EndlessLoopError,
    Evaluation,
    Evaluator,
    ReferenceRun,
    checked_shape,
    with_subnormals,
)
from .expectations import Case, GuardedArguments
from .inputs import candidate_inputs, candidate_sizes, edge_sizes, named_inputs
from .margins import calibrate, expected_from, is_loose
from .nests import Nests
from .steering import Steering
from .weights import WeightScaler, is_deep

MIN_FINITE_FRACTION = 0.9
MAX_TERMS = 60_000_000
"""How many terms of each reduction are computed on tame data, by default."""
_TAME_TERMS_PER_HARD_TERM = 15
_MAX_OPERATIONS_OF_A_CHAIN = 1 << 28
"""A deep chain of sums with more than these is not evaluated from end to end."""
_MAX_WORK, _MAX_WORK_ON_GIVEN_DATA = 1 << 26, 1 << 34
"""How many stores a loop whose length depends on data may run."""
_HARD_ELEMENTS, MIN_HARD_SETS, MAX_HARD_SETS = 1_000_000, 2, 20
"""A program gets as many sets of hard data as hold this many elements, within these limits."""
_ELEMENTS_PER_BUFFER = 1000
"""A buffer counts for this many more, since the smallest takes as long to set up."""
_SECONDS_PER_ELEMENT, _SECONDS_PER_ARGUMENT, _PASSES_OVER_RESULTS = 6e-9, 1.5e-4, 4
"""What it takes to prepare one set of arguments, and to compare the results."""


@dataclass(frozen=True)
class Verdict:
    """The outcome of checking a kernel."""

    mismatch: str | None
    """What the kernel did wrong, if anything."""
    is_informative: bool
    """Whether any result was compared that a wrong kernel could have missed."""


def _element_counts(nests: Nests, sizes: dict[str, int]) -> dict[str, int]:
    """Returns the length of each argument and temporary. Raises if one has no valid shape."""
    return {v.name: math.prod(checked_shape(v, sizes)) for v in nests.variables}


def bytes_to_check(program: Program, nests: Nests, sizes: dict[str, int]) -> int:
    """Estimates the memory that the reference and one set of arguments take."""
    counts = _element_counts(nests, sizes)
    need = 16 * nests.most_live(counts)
    for argument in program.arguments:
        # Besides two copies of each argument, there are values, bounds and limits.
        extra = 32 if argument.is_written else 8 * ir.is_float(argument.dtype)
        need += (2 * numpy_type(argument.dtype).itemsize + extra) * counts[argument.name]
    return need


def check_memory(name: str, need: int) -> None:
    """Refuse a check that would not fit in memory, which would kill the process with no message."""
    if need > (usable := usable_memory()):
        raise ProgramError(
            f"checking {name} takes about {need / 1e9:,.1f} GB, and this process may use "
            f"{usable / 1e9:,.1f} GB. Take a smaller shape, or compile with check=False."
        )


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf
    ):
        raise ProgramError(f"tolerance= must be a number from 0 up, not {tolerance!r}.")


def _has_unknown_corner(result: Evaluation) -> bool:
    """Sampling always computes the corners, unless they depend on something that it skipped."""
    return result.is_sampled and any(
        np.isinf(errors[tuple(slice(None, None, max(1, n - 1)) for n in errors.shape)]).any()
        for errors in result.errors.values()
    )


def _finite_fraction(result: Evaluation) -> float:
    return min((float(np.isfinite(x).mean()) for x in result.values.values() if x.size), default=1)


class Reference(Case):
    """Tame inputs for a program, and its results on them as it is written, before any schedule.

    A result must match exactly, unless it depends on a float reduction or a math function. Then it
    may be off by a bound that follows from those, or by ``tolerance * (1 + abs(value))`` if that is
    given. :meth:`check` tries a kernel on hard inputs and other sizes too.

    Of a reduction with more than ``max_terms`` terms in all, only a sample of results is compared.
    Where later sums need the rest, it is computed too. With ``in_parts``, that is left out for a
    long chain such as a model, whose results are then unknown: the caller checks its parts.
    """

    def __init__(
        self,
        program: Program,
        inputs: Inputs | None = None,
        tolerance: float | None = None,
        max_terms: int = MAX_TERMS,
        in_parts: bool = False,
    ) -> None:
        check_tolerance(tolerance)
        # A row that is left out must not look like one that keeps its old value.
        may_sample = all(argument.role != "inout" for argument in program.arguments)
        self._name, self._tolerance = program.name, tolerance
        self._nests = Nests(program.func, may_sample)
        given = named_inputs(program, inputs)
        self.is_long_chain = (
            in_parts
            and is_deep(self._nests)
            and (
                program.operations_at(candidate_sizes(program, given)[0])
                > _MAX_OPERATIONS_OF_A_CHAIN
            )
        )
        if self.is_long_chain:
            max_terms = max(max_terms // len(self._nests.summed), 1)
        self._max_terms, self._effort = max_terms, Effort(max_terms, _MAX_WORK)
        self._given_names, self._inexact_inputs = set(given), with_subnormals(given)
        self.arguments = program.arguments
        self.sizes, self.inputs, result = self._first_valid_run(program, given)
        perturbed = None
        if _has_unknown_corner(result) and not self.is_long_chain:
            # The bounds of a deep chain overflow even where nothing was skipped.
            if tolerance is None and is_deep(self._nests):
                perturbed = self._perturbed()
            if perturbed is None or _has_unknown_corner(perturbed):
                perturbed, self._effort = None, replace(self._effort, max_terms=ALL_TERMS)
                result = self._evaluator.run(self.inputs, self.sizes, self._effort)
        self._hard_seconds = self._seconds_on_hard_data(result)
        self._row_axes, self._lacks_allowances = hard_inputs.row_axes(self._nests), False
        self._expect(result, perturbed)

    def _expect(self, result: Evaluation, perturbed: Evaluation | None = None) -> None:
        self.expected = expected_from(self.arguments, result, self._tolerance, is_hard=False)
        self._is_calibrated = self._tolerance is not None
        self._has_loose_bounds = self._tolerance is None and any(
            is_loose(name, x, perturbed or result) for name, x in self.expected.items()
        )
        if self._has_loose_bounds:
            self._calibrate(perturbed)

    def allowing(self, program: Program, identities: Collection[Identity]) -> "Reference":
        """Returns the reference on the same data, for a kernel that has applied some identities.

        Most such kernels are within the plain margins, so the wider ones wait until one is not.
        """
        if not identities:
            return self
        wider = copy.copy(self)
        wider._steering, wider._lacks_allowances = self._steering, True
        wider._nests = Nests(
            with_allowances(program.func, identities), self._nests.has_sampled_rows
        )
        return wider

    def __getstate__(self) -> dict[str, object]:
        """Workers check on the tame inputs alone, and machine code cannot be pickled."""
        return {k: v for k, v in vars(self).items() if k not in ("_evaluator", "_steering")}

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._nests, self._inexact_inputs)

    @cached_property
    def _steering(self) -> Steering:
        return Steering(self._nests)

    def _first_valid_run(
        self, program: Program, given: dict[str, Array]
    ) -> tuple[dict[str, int], dict[str, Array], Evaluation]:
        failures = list[BadDataError]()
        is_all_given = all(a.name in given for a in program.arguments if a.role != "output")
        for sizes in candidate_sizes(program, given):
            try:
                counts = _element_counts(self._nests, sizes)
                if failures and sum(counts.values()) > 16 * _HARD_ELEMENTS:
                    continue
                check_memory(program.name, bytes_to_check(program, self._nests, sizes))
                max_work = _MAX_WORK_ON_GIVEN_DATA if given and is_all_given else _MAX_WORK
                self._effort = Effort(self._max_terms, max_work + 8 * sum(counts.values()))
                return sizes, *self._most_finite_run(sizes, given, self._effort)
            except BadDataError as error:
                failures.append(error)
                if isinstance(error, EndlessLoopError):
                    break
        raise ProgramError(f"{failures[0]} Pass inputs= with data that meets its constraints.")

    def _most_finite_run(
        self, sizes: dict[str, int], given: Mapping[str, Array], effort: Effort
    ) -> tuple[dict[str, Array], Evaluation]:
        """Returns tame inputs and their evaluation, preferring finite results.

        Where the reference is NaN, a wrong kernel would go unnoticed.
        """
        runs, failures = [], list[BadDataError]()
        for inputs in candidate_inputs(self.arguments, self._steering, sizes, given):
            try:
                drawn = {name: x for name, x in inputs.items() if name not in given}
                scaler = WeightScaler(self._nests, drawn)
                runs.append((inputs, self._evaluator.run(inputs, sizes, effort, scaler)))
            except BadDataError as error:
                failures.append(error)
            is_endless = sum(isinstance(error, EndlessLoopError) for error in failures) > 1
            if (
                is_endless
                or runs[1:]
                or (runs and _finite_fraction(runs[0][1]) >= MIN_FINITE_FRACTION)
            ):
                break
        if not runs:
            raise failures[0]
        return max(runs, key=lambda run: _finite_fraction(run[1]))

    def _perturbed(self) -> Evaluation:
        evaluator = Evaluator(self._nests, self._inexact_inputs, perturbs=True)
        try:
            return evaluator.run(self.inputs, self.sizes, self._effort)
        except BadDataError as error:
            raise ProgramError(f"{error} Pass inputs= on which it is well conditioned.") from None

    def _calibrate(self, perturbed: Evaluation | None = None) -> None:
        """This takes a second evaluation, so it waits until it is needed."""
        self._is_calibrated = True
        calibrate(self.expected, perturbed or self._perturbed())

    def limits(self, name: str) -> tuple[Array, Array, NDArray[np.bool_]]:
        """Returns each element's least and greatest accepted value, and whether it goes unchecked.

        A batch stores these, so that another machine can check results without TVM.
        """
        if not self._is_calibrated:
            self._calibrate()
        expected = self.expected[name]
        is_unchecked = expected.margin != 0
        if ir.is_float(expected.dtype):
            is_unchecked = ~np.isfinite(expected.margin) | np.isnan(expected.values)
        return expected.low, expected.high, np.asarray(is_unchecked)

    def compare(self, results: Mapping[str, Array]) -> str | None:
        mismatch = super().compare(results)
        if mismatch is not None and self._lacks_allowances:
            self._lacks_allowances = False
            result = self._evaluator.run(self.inputs, self.sizes, self._effort)
            self._expect(result, self._perturbed() if _has_unknown_corner(result) else None)
            mismatch = super().compare(results)
        if mismatch is None or self._is_calibrated:
            return mismatch
        self._calibrate()
        return super().compare(results)

    def intermediates(self, wanted: Mapping[int, Collection[str]]) -> dict[int, dict[str, Array]]:
        """Returns what buffers hold on the tame inputs, just before some top-level nests.

        ``wanted`` has the buffers' names by the number of the nest. An element that is not yet
        written is 0. So is one that the sample of a large reduction skips, but integers and data
        that steers an index or a loop are always computed in full.
        """
        variables, count = self._nests.variables, len(self._nests.nests)
        numbers = {variable.name: n for n, variable in enumerate(variables)}
        for nest, names in wanted.items():
            if not 0 <= nest <= count:
                raise ProgramError(f"{self._name} has {count} nests, and no nest {nest}.")
            for name in (name for name in names if name not in numbers):
                raise ProgramError(unknown_name("buffer", name, numbers))
        steering = self._steering.of_indices | self._steering.of_loops
        unsampled = {
            n for n, v in enumerate(variables) if v.name in steering or not ir.is_float(v.dtype)
        }
        chosen = {nest: [numbers[name] for name in names] for nest, names in wanted.items()}
        return self._evaluator.values_before(
            self.inputs, self.sizes, self._effort, chosen, unsampled
        )

    def new_run(self) -> ReferenceRun:
        """Returns an evaluation on the tame inputs, whose nests the caller runs one by one."""
        effort = replace(self._effort, is_worst_case=True)
        return ReferenceRun(self._evaluator, self.inputs, self.sizes, effort)

    def seconds_to_check(self, latency: float, max_hard_sets: int = MAX_HARD_SETS) -> float:
        """Estimates how long :meth:`check` takes, for a kernel that runs in ``latency`` seconds."""
        elements = sum(math.prod(x.shape) for x in self.inputs.values())
        elements += _PASSES_OVER_RESULTS * sum(x.values.size for x in self.expected.values())
        handling = _SECONDS_PER_ELEMENT * elements + _SECONDS_PER_ARGUMENT * len(self.arguments)
        sets = len(self._recipes(True, (), max_hard_sets))
        sets += len(edge_sizes(self.sizes)) if self.sizes else 0
        return (1 + sets) * (latency + handling) + sets * self._hard_seconds

    @property
    def _max_hard_terms(self) -> int:
        """Where a sample of the tame results was not enough, neither is one of the hard ones."""
        return self._effort.max_terms // _TAME_TERMS_PER_HARD_TERM

    def _seconds_on_hard_data(self, tame: Evaluation) -> float:
        """Estimates the time of one evaluation, in which the samples are smaller."""
        return sum(
            seconds * min(1, self._max_hard_terms / max(1, min(terms, self._effort.max_terms)))
            for seconds, terms in tame.times
        )

    def check(
        self,
        kernel: Callable[..., object],
        keeps_nan: bool = True,
        bound: Collection[str] = (),
        keeps_subnormals: bool = False,
        max_hard_sets: int = MAX_HARD_SETS,
    ) -> Verdict:
        """Runs a kernel on the tame inputs, on hard ones, and at other sizes if it has any.

        Without ``keeps_nan``, the kernel may assume that floats are finite, so they stay tame.
        The ``bound`` inputs are built into the kernel, so they never change. With
        ``keeps_subnormals``, a result on hard data may not be flushed to zero. The most telling
        sets of hard data come first, and there are at most ``max_hard_sets``.
        """
        is_informative, recipes = False, self._recipes(keeps_nan, bound, max_hard_sets)
        for label, case, guarded in self._cases(recipes, bound, not keeps_subnormals):
            try:
                kernel(*guarded.values)
                mismatch = guarded.fault()
            except LostDeviceError:
                raise
            except TargetError as error:
                mismatch = f"the call failed: {str(error).rstrip('.')}"
            if mismatch is not None:
                return Verdict(label + mismatch, True)
            is_informative = is_informative or case.is_informative
        return Verdict(None, is_informative)

    def _recipes(
        self, keeps_nan: bool, bound: Collection[str], max_sets: int
    ) -> list[hard_inputs.Recipe]:
        fixed = {*bound, *self.sizes, *self._steering.of_loops}
        changing = [
            argument
            for argument in self.arguments
            if argument.role != "output" and (keeps_nan or not ir.is_float(argument.dtype))
            if argument.name not in fixed
        ]
        counts = _element_counts(self._nests, self.sizes)
        elements = sum(counts.values()) + _ELEMENTS_PER_BUFFER * len(counts)
        count = min(max(_HARD_ELEMENTS // elements, MIN_HARD_SETS), MAX_HARD_SETS, max_sets)
        count *= not self.is_long_chain  # No result would be known. Its groups get hard data.
        shapes = {name: array.shape for name, array in self.inputs.items()}
        return list(islice(hard_inputs.recipes(changing, shapes), count))

    def _cases(
        self, recipes: list[hard_inputs.Recipe], bound: Collection[str], may_flush: bool
    ) -> Iterator[tuple[str, Case, GuardedArguments]]:
        """Yields each case with the words that introduce it, and with arguments that hold it."""
        guarded = self.guarded_arguments()
        yield "", self, guarded
        for recipe in recipes:
            if case := self._hard_case(recipe, guarded, may_flush):
                guarded.load(case)
                yield f"with {recipe.label}, ", case, guarded
                case.expected.clear()  # Frees the results before the next ones are computed.
        for sizes in edge_sizes(self.sizes) if self.sizes else ():
            if case := self._case_at(sizes, bound):
                listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
                yield f"at {listed}, ", case, case.guarded_arguments()

    def _hard_case(
        self,
        recipe: hard_inputs.Recipe,
        guarded: GuardedArguments,
        may_flush: bool,
    ) -> Case | None:
        """Returns a recipe's case, or None if the program does not run cleanly on its data.

        The inputs are written straight into the guarded arrays, which saves a copy of each.
        """
        # Data that reaches an index may be hashed or clamped first, so it gets a try.
        safe = {n: s for n, s in recipe.styles.items() if n not in self._steering.of_indices}
        for styles in (recipe.styles, safe) if safe and safe != recipe.styles else (recipe.styles,):
            inputs, rng = {}, np.random.default_rng(recipe.first_kind)
            for argument in (argument for argument in self.arguments if argument.role != "output"):
                name, tame = argument.name, self.inputs[argument.name]
                inputs[name] = guarded.arrays[name] if argument.role == "input" else np.array(tame)
                inputs[name][...] = tame
                if name in styles:
                    axis = self._row_axes.get(name, -1)
                    hard_inputs.harden(inputs[name], styles[name], recipe.first_kind, axis, rng)
            effort = Effort(self._max_hard_terms, self._effort.max_work, True, may_flush)
            try:
                result = self._evaluator.run(inputs, self.sizes, effort)
                # A larger sample is of no use if the bounds overflow anyway.
                may_help = result.is_sampled and not self._has_loose_bounds
                if may_help and all(np.isinf(x).all() for x in result.errors.values()):
                    effort = replace(effort, max_terms=self._max_terms)
                    result = self._evaluator.run(inputs, self.sizes, effort)
            except BadDataError:
                continue
            if not result.is_in_doubt:
                return self._case_of(self.sizes, inputs, result)
        return None

    def _case_at(self, sizes: dict[str, int], bound: Collection[str]) -> Case | None:
        """Returns tame data of other sizes, or None if the program is not valid for them."""
        shapes = {
            a.name: [n for n in a.shape_given(sizes) if isinstance(n, int)] for a in self.arguments
        }
        scalars = {a.name: sizes[a.name] for a in self.arguments if a.name in sizes}
        # No call can ask for sizes that its shapes do not show, such as m in n * m when n is 0.
        with suppress(TargetError):
            if solve_sizes(self.arguments, shapes, scalars) != sizes:
                return None
        given = {
            argument.name: self.inputs[argument.name]
            for argument in self.arguments
            if (argument.name in self._given_names or argument.name in bound)
            and argument.name not in sizes
            and argument.shape_given(sizes) == self.inputs[argument.name].shape
        }
        if not given.keys() >= set(bound):
            return None
        effort = Effort(self._max_terms // _TAME_TERMS_PER_HARD_TERM, _MAX_WORK // 16, True)
        try:
            _element_counts(self._nests, sizes)
            inputs, result = self._most_finite_run(sizes, given, effort)
        except BadDataError:
            return None
        return None if result.is_in_doubt else self._case_of(sizes, inputs, result)

    def _case_of(self, sizes: dict[str, int], inputs: dict[str, Array], result: Evaluation) -> Case:
        expected = expected_from(self.arguments, result, self._tolerance, is_hard=True)
        return Case(self.arguments, sizes, inputs, expected)
