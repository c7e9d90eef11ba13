"""Records of the first release serve the programs whose normal form has changed since."""

import json
import sqlite3
from contextlib import closing

import pytest
from tvm import te, topi

import tilewright as tw
from tilewright.programs.frontends.former_form import former_form
from tilewright.programs.keys import structural_key
from tilewright.scheduler.measuring.outcome import Outcome
from tilewright.scheduler.records.trials import Records

# Revision 742f0a4 computed all the keys and names in this file.
KEY = "9c19cf0b38176174f2d2aaafa095c2ef992f72410ed0034c0b7c7469537bc5d8"
NAMES = ["root", "X_red_temp", "T_instance_norm", "X_red_temp.v0", "X_red_temp.v1", "X"]
NAMES += ["v_X_red_temp.v0", "g", "b", "T_instance_norm"]
SCRIPT = """
@T.prim_func
def main(X: T.Buffer((8, 8), "{0}"), Y: T.Buffer((8, 8), "{0}"), m: T.int32):
    for i, j in T.grid(8, 8):
        {1}
"""


def instance_norm(name):
    x = te.placeholder((2, 8, 64), name=name)
    g, b = (te.placeholder((8,), name=name) for name in "gb")
    return tw.load(te.create_prim_func([x, g, b, topi.nn.instance_norm(x, g, b, 1, [2], 1e-5)]))


@pytest.mark.parametrize(
    ("dtype", "body", "key"),
    [
        ("float32", "t = X[i, j] * 2; Y[i, j] = t * t + t", "000b2a491dcb8aec"),
        ("float16", "t = X[i, j] * 2; Y[i, j] = t + 1", "57481bfc6bef5ea6"),
        ("float32", "Y[i, j] = -X[i, j] + 0 + X[i, j] * 1 - 0", "00f004ac251f0843"),
    ],
)
def test_the_former_form_has_the_released_key(dtype, body, key):
    program = tw.parse(SCRIPT.format(dtype, body))
    assert structural_key(former_form(program.func)).startswith(key)


def test_a_tuple_of_sums_finds_its_old_records_under_other_names(db):
    program, machine = instance_norm("X"), tw.target("cpu").machine
    sch = tw.Schedule(program)
    sch.parallel(sch.get_loops("X_red_temp")[1])
    with Records(db, program, machine, writes=True) as records:
        records.add(sch.trace, "cpu", {}, Outcome("ok", 1e-5))
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE programs SET key = ?, names = ?", (KEY, json.dumps(NAMES)))
        connection.execute("UPDATE trials SET program = ?", (KEY,))
    assert program.key != KEY
    assert tw.compile(instance_norm("Image"), "cpu", db=db).origin == "tuned"
