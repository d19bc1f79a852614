"""Sixteen float32 numbers as one numba value, with the usual operators.

numba does not vectorise a loop with `exp` in it, nor keep nine sums in registers across loops. With these, LLVM uses
whatever vector unit the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from raytrain_jobs.tasks.common.compiling import inner

COUNT = 16
_FLOATS, _INTEGERS, _BITS = (ir.VectorType(kind, COUNT) for kind in (ir.FloatType(), ir.IntType(32), ir.IntType(1)))
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32 no fraction


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


class MaskType(types.Type):
    def __init__(self) -> None:
        super().__init__("LaneMask")


_LANES, _MASK = LanesType(), MaskType()
register_model(LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
register_model(MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))


def _widened(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """A plain number stands for itself in every lane."""

    def widen(kind: Any, value: Any) -> Any:
        if kind in (_LANES, _MASK):
            return value
        number = context.cast(builder, value, kind, types.float32)
        one = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
        return builder.shuffle_vector(one, one, _INTEGERS(None))

    return list(map(widen, kinds, values))


def _define(symbol: Callable[..., Any], result: Any, emit: Callable[..., Any], operand: Any = _LANES) -> None:
    @type_callable(symbol)
    def typed(context: Any) -> Callable[..., Any]:
        return lambda left, right: result if operand in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_widened(context, builder, signature.args, values))

    for pair in ((operand, operand), (operand, types.Number), (types.Number, operand)):
        lower_builtin(symbol, *pair)(lower)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


for _symbol in (operator.add, operator.iadd):
    _define(_symbol, _LANES, _arithmetic("fadd"))
_define(operator.sub, _LANES, _arithmetic("fsub"))
_define(operator.mul, _LANES, _arithmetic("fmul"))
_define(operator.truediv, _LANES, _arithmetic("fdiv"))
_define(operator.gt, _MASK, lambda builder, left, right: builder.fcmp_ordered(">", left, right))
_define(operator.and_, _MASK, lambda builder, left, right: builder.and_(left, right), _MASK)


def _plain(result: Any, kinds: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_widened(context, builder, kinds, values))

    return result(*kinds), lower


@intrinsic
def broadcast(typing: Any, number: Any) -> Any:
    return _plain(_LANES, (number,), lambda builder, value: value)


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return _plain(_LANES, (mask, chosen, other), lambda builder, *values: builder.select(*values))


@intrinsic
def sqrt(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name, module = f"llvm.sqrt.v{COUNT}f32", builder.module
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(_FLOATS, [_FLOATS]), name)
        return builder.call(function, [value])

    return _plain(_LANES, (lanes,), emit)


@intrinsic
def any_of(typing: Any, mask: Any) -> Any:
    def emit(builder: Any, bits: Any) -> Any:
        return builder.icmp_unsigned("!=", builder.bitcast(bits, ir.IntType(COUNT)), ir.IntType(COUNT)(0))

    return _plain(types.boolean, (mask,), emit)


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, sums: Any) -> Any:
        for count in (8, 4, 2, 1):
            picks = (ir.VectorType(ir.IntType(32), count)([*range(start, start + count)]) for start in (0, count))
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, pick) for pick in picks))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return _plain(types.float32, (lanes,), emit)


@intrinsic
def _times_power_of_two(typing: Any, lanes: Any, rounded: Any) -> Any:
    def emit(builder: Any, *values: Any) -> Any:
        number, exponent = (builder.bitcast(value, _INTEGERS) for value in values)
        return builder.bitcast(builder.add(number, builder.shl(exponent, _INTEGERS([23] * COUNT))), _FLOATS)

    return _plain(_LANES, (lanes, rounded), emit)


@inner
def clamp(x: Any, least: float, most: float) -> Any:
    return where(x > most, most, where(broadcast(least) > x, least, x))


@inner
def exp(x: Any) -> Any:
    return exp2(clamp(x * math.log2(math.e), -100.0, 100.0))


@inner
def exp2(x: Any) -> Any:
    """To a few units in the last place, for x between -100 and 100."""
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    upper = 0.05550327 + rest * (0.00967604 + rest * 0.00134004)
    return _times_power_of_two(1.0 + rest * (0.69314718 + rest * (0.24022107 + rest * upper)), rounded)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    first = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(first, [values[1]]), _FLOATS.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """From a contiguous float32 array, counted as if it were flat. Nothing checks the bounds."""
    return _LANES(array, types.intp), lambda *given: given[1].load(_address(*given), align=4)


@intrinsic
def store(typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return types.void(array, types.intp, _LANES), lower
