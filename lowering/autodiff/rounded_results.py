"""Lowers the precision of a `with_gradient` formula, where its cotangent has only 16 bits anyway."""

from __future__ import annotations

from tkdsl.ir.core import Function, Op, Tensor, Value
from tkdsl.ir.dtypes import DType, bfloat16, float16
from tkdsl.lowering.rewriting import Uses, expand_ops

_LINEAR = ("add", "sub", "neg", "mul", "arrange", "cast")


def narrow_gradient_formulas(function: Function) -> None:
    """If only 16-bit matmuls use a solution, its product with its cotangent gains nothing from 3xTF32.

    The substitutions keep their precision, since a matrix's condition would magnify their errors.
    """
    narrowed: dict[Op, set[DType | None]] = {}
    for block in function.body.blocks():
        for op in (op for op in block.ops if op.name == "with_gradient"):
            uses = Uses(block.ops)
            if (dtypes := _multiplied_as(op.result, uses)) and dtypes <= {bfloat16, float16}:
                products = (x for x in uses.users[op.operands[0]] if x.attributes.get("precision") == "tf32x3")
                narrowed |= dict.fromkeys(products, dtypes)
    if narrowed:
        expand_ops(function.body, lambda op: _narrowed(op, narrowed[op]) if op in narrowed else [op])


def _multiplied_as(value: Value, uses: Uses) -> set[DType | None]:
    """The dtypes of the matmuls that use `value`, scaled or added to. `None` stands for any other use."""
    found, seen, pending = set[DType | None](), {value}, [value]
    while pending:
        for op in uses.users[value := pending.pop()]:
            if op.name not in _LINEAR:
                found.add(value.dtype if op.name == "dot" else None)
            elif op.result not in seen:
                seen.add(op.result)
                pending.append(op.result)
    return found


def _narrowed(dot: Op, dtypes: set[DType | None]) -> list[Op]:
    """The cotangent may be beyond the range of float16, so tf32 stands in for that."""
    attributes = dot.attributes | {"precision": "tf32"}
    if dtypes != {bfloat16}:
        return [Op("dot", dot.operands, attributes, dot.results, location=dot.location)]
    del attributes["precision"]
    casts = [Op("cast", [x], {}, [Value(Tensor(bfloat16, x.shape))], location=dot.location) for x in dot.operands]
    return [*casts, Op("dot", [cast.result for cast in casts], attributes, dot.results, location=dot.location)]
