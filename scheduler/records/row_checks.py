"""What each column of the database may hold.

SQLite checks neither types nor contents, so a damaged byte inside a row is read without complaint.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, get_args

from tilewright.programs.files import JsonObject

from ..measuring.outcome import Status
from .trace_columns import digest_of

_Check: TypeAlias = Callable[[object], bool]
_LAST_TIMESTAMP = 1e11


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_object(value: object) -> bool:
    return isinstance(value, dict)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _is_positive(value: object) -> bool:
    return _is_amount(value) and value != 0


def _is_timestamp(value: object) -> bool:
    return isinstance(value, float) and 0 <= value < _LAST_TIMESTAMP


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _list_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _dict_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _has(value: object, **checks: _Check) -> bool:
    """Whether a value is a JSON object with these fields, and perhaps others."""
    return isinstance(value, dict) and all(k in value and c(value[k]) for k, c in checks.items())


def _is_roofline(value: object) -> bool:
    checks = dict.fromkeys(("sizes", "bandwidths"), _list_of(_is_positive))
    return (
        isinstance(value, dict)
        and _has(value, flops=_is_positive, byte_dot_factor=_is_positive, **checks)
        and len(value) == 4
        and len(value["sizes"]) == len(value["bandwidths"]) > 0
    )


def _is_turns(value: object) -> bool:
    return _has(value, latency=_is_positive, low=_is_positive, high=_is_positive)


def _is_point_result(value: object) -> bool:
    texts = dict.fromkeys("program target schedule status message machine key".split(), _is_text)
    baselines = {"baselines": _dict_of(_is_turns), "untimed_baselines": _dict_of(_is_text)}
    if not isinstance(value, dict) or not _has(value, options=_is_object, **texts, **baselines):
        return False
    if value["status"] != "ok":
        return _has(value, ratio=lambda x: x is None, gflops=lambda x: x is None)
    versus = (_is_positive, _is_text) if value.get("ratio") else (lambda x: x is None,) * 2
    return _is_turns(value) and _has(value, gflops=_is_amount, ratio=versus[0], baseline=versus[1])


def _is_group_explanation(value: object) -> bool:
    lists = "blocks vectorized parallel packed fused algebra obstacles".split()
    checks = dict.fromkeys(lists, _list_of(_is_text)) | dict.fromkeys(("dtype", "origin"), _is_text)
    checks |= dict.fromkeys(("calls", "seconds"), _is_positive)
    checks |= dict.fromkeys(("operations", "bytes"), _is_amount)
    return isinstance(value, dict) and len(value) == len(checks) and _has(value, **checks)


def _is_explanation(value: object) -> bool:
    checks: dict[str, _Check] = {"program": _is_text, "target": _is_text, "working_set": _is_amount}
    checks |= {"groups": _list_of(_is_group_explanation), "notes": _list_of(_is_text)}
    return (
        isinstance(value, dict) and value.keys() <= {*checks, "roofline"} and _has(value, **checks)
    )


COLUMNS: dict[str, dict[str, _Check]] = {
    "programs": {
        **dict.fromkeys("key name signature script dtype family ir".split(), _is_text),
        "names": _list_of(_is_text),
        "operations": _is_amount,
        "bytes": _is_count,
        "extents": _list_of(_is_count),
    },
    "trials": {
        **dict.fromkeys("program machine compiler message digest trace".split(), _is_text),
        "id": _is_count,
        "status": get_args(Status).__contains__,
        "latency": _optional(_is_positive),
        "estimate": _optional(lambda value: isinstance(value, float)),
        "spent": _is_amount,
        "created": _is_timestamp,
        "space": _optional(_is_text),
        "decisions": _is_object,
    },
    "winners": {
        **dict.fromkeys(("program", "machine"), _is_text),
        **dict.fromkeys(("trial", "newest_trial"), _is_count),
        "latency": _is_positive,
    },
    "explanations": {"program": _is_text, "machine": _is_text, "explanation": _is_explanation},
    "rooflines": {"machine": _is_text, "roofline": _is_roofline},
    "points": {
        **dict.fromkeys(("sweep", "key"), _is_text),
        "started": _is_timestamp,
        "result": _optional(_is_point_result),
    },
}
"""By table and column, a test of the value. That of a JSON column gets the parsed value."""
_JSON_COLUMNS = frozenset({"names", "extents", "decisions", "explanation", "roofline", "result"})


def parse_row(table: str, row: JsonObject) -> str | None:
    """Parses a row's JSON columns in place. Returns the name of a damaged column, or None."""
    for column in row:
        if column in _JSON_COLUMNS and row[column] is not None:
            try:
                row[column] = json.loads(row[column])
            except (ValueError, TypeError, RecursionError):
                return column
        if not COLUMNS[table][column](row[column]):
            return column
    if table == "trials" and digest_of(row["trace"]) != row["digest"]:
        return "trace"
    if table == "trials" and (row["status"] == "ok") != (row["latency"] is not None):
        return "latency"
    return None


def as_stored(row: Mapping[str, object]) -> dict[str, object]:
    """Returns a parsed row as it is stored."""
    return {k: json.dumps(v) if k in _JSON_COLUMNS and v is not None else v for k, v in row.items()}
