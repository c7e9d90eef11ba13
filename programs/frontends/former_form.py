"""The normal form that the first release gave a program, whose key its records are stored under.

That form differs in three ways. It marked no rounding with a cast, it folded ``x + 0.0``, and it
passed each sum of a tuple but the last through a temporary:

    S[i] = S[i] + x                       t[()] = S[i] + x
    Q[i] = Q[i] + x * x        ->         S[i] = t[()]
                                          Q[i] = Q[i] + x * x

It serves only to find records. Their traces are proved on today's form, like any others.
"""

from tvm import tirx

from .. import ir
from ..analysis.reductions import as_update
from ..ir import Expr, Func, Stmt


def _folded(expr: Expr) -> Expr:
    if not ir.is_float(ir.dtype_of(expr)):
        return expr
    if isinstance(expr, tirx.Cast):
        return expr.value if ir.dtype_of(expr.value) == ir.dtype_of(expr) else expr
    is_zero = [isinstance(x, tirx.FloatImm) and x.value == 0 for x in (expr.a, expr.b)]
    return expr.b if is_zero[0] else expr.a if is_zero[1] else expr


def _through_temporaries(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, ir.BlockRealize):
        return stmt
    stores = ir.statements_of(stmt.block.body)
    if len(stores) < 2 or not all(isinstance(store, tirx.BufferStore) for store in stores):
        return stmt
    copied = {store.value.source for store in stores if isinstance(store.value, ir.Load)}
    lets = {s.buffer: s for s in stores[:-1] if not s.indices and s.buffer in copied}
    *earlier, last = (store for store in stores if store.buffer not in lets)
    values, results = [], []
    for store in earlier:
        if isinstance(store.value, ir.Load) and store.value.source in lets:
            values.append(lets.pop(store.value.source))
        elif as_update(store):
            let = ir.new_buffer(f"v_{store.buffer.name}", [], ir.dtype_of(store.buffer))
            values.append(tirx.BufferStore(let, store.value, []))
            store = ir.replace(store, value=tirx.BufferLoad(let, []))
        results.append(store)
    return ir.replace_block(stmt, body=ir.sequence([*values, *lets.values(), *results, last]))


def former_form(func: Func) -> Func:
    """Returns a function that is good only for its key and its names."""
    body = ir.rewrite(func.body.block.body, (tirx.Cast, tirx.Add), _folded)
    return ir.with_root(func, ir.transform(body, _through_temporaries), ir.temporaries(func))
