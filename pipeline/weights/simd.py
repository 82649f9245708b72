"""Vectors of unsigned integers for numba kernels, as portable LLVM operations.

Operators work lane by lane and take a scalar on the right. A comparison gives an integer with a bit for each lane.
Loads and stores obey NUMBA_BOUNDSCHECK, as indexing does.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import unliteral
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
signed = cast(Callable[[Any], int], np.int64)
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _compiler(**options: bool) -> Callable[[Function], Function]:
    """Compiled code here cannot allocate, and so counts no references. Callers give it buffers."""
    return cast(Callable[[Function], Function], numba.njit(_nrt=False, no_cfunc_wrapper=True, **options))


kernel = _compiler(nogil=True, cache=True)  # for Python to call
brief = _compiler(cache=True)  # the same, where letting go of the GIL would cost more than the work
routine = _compiler(no_cpython_wrapper=True)  # for kernels to call
inner = _compiler(no_cpython_wrapper=True, forceinline=True)  # the same, in a hot loop


class Vector(types.Type):
    def __init__(self, bits: int, count: int) -> None:
        self.llvm = ir.VectorType(ir.IntType(bits), count)
        super().__init__(f"Vector({bits}, {count})")


register_model(Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm))


def _operation(returns: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(site, *values)` into a function for kernels. `returns` maps argument types to the result's type."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(_Site(context, builder, signature), *values)

        def typer(_: Any, *arguments: Any) -> Any:
            result = returns(*arguments)
            return result and (result(*arguments), lower)

        by_arity = [lambda c, x: typer(c, x), lambda c, x, y: typer(c, x, y), lambda c, x, y, z: typer(c, x, y, z)]
        return intrinsic(prefer_literal=True)(by_arity[emit.__code__.co_argcount - 2])

    return define


class _Site:
    """The place in a kernel where an operation is being emitted."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.builder, self.signature = context, builder, signature

    def call(self, name: str, returns: Any, *values: Any) -> Any:
        kind = ir.FunctionType(returns, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), values)

    def resize(self, value: Any, kind: Any) -> Any:
        return self.builder.trunc(value, kind) if value.type.width > kind.width else self.builder.zext(value, kind)

    def spread(self, value: Any, kind: Any) -> Any:
        if value.type == kind:
            return value
        first = self.builder.insert_element(kind(None), self.resize(value, kind.element), _I32(0))
        return self.shuffle(first, [0] * kind.count)

    def shuffle(self, vector: Any, lanes: list[int]) -> Any:
        """Lanes past the end are zero."""
        return self.builder.shuffle_vector(vector, vector.type(None), ir.VectorType(_I32, len(lanes))(lanes))

    def pointer(self, array: Any, index: Any, kind: Any, span: int) -> Any:
        """The address of `array[index : index + span]`, where the array is the first argument."""
        fields = self.context.make_array(self.signature.args[0])(self.context, self.builder, array)
        if span and self.context.enable_boundscheck:
            for end in index, self.builder.add(index, _I64(span - 1)):
                cgutils.do_boundscheck(self.context, self.builder, end, fields.nitems)
        return self.builder.bitcast(self.builder.gep(fields.data, [index]), kind.as_pointer())


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element}" if isinstance(kind, ir.VectorType) else str(kind)


def _integer(*_: Any) -> Any:
    return types.int64


def _same(first: Any, *_: Any) -> Any:
    return unliteral(first)


def _nothing(*_: Any) -> Any:
    return types.none


def _loaded(array: Any, _: Any, count: Any) -> Any:
    return Vector(array.dtype.bitwidth, count.literal_value) if isinstance(count, types.IntegerLiteral) else None


@_operation(_loaded)
def load(site: _Site, array: Any, index: Any, _count: Any) -> Any:
    kind = site.signature.return_type.llvm
    return site.builder.load(site.pointer(array, index, kind, kind.count), align=1)


@_operation(_nothing)
def store(site: _Site, array: Any, index: Any, vector: Any) -> None:
    """Lanes that are wider than the array's elements are cut down to them."""
    kind = ir.VectorType(ir.IntType(site.signature.args[0].dtype.bitwidth), vector.type.count)
    site.builder.store(site.builder.trunc(vector, kind), site.pointer(array, index, kind, kind.count), align=1)


@_operation(_integer)
def load_word(site: _Site, array: Any, index: Any) -> Any:
    """Eight bytes of a byte array as one little-endian integer."""
    return site.builder.load(site.pointer(array, index, _I64, 8), align=1)


@_operation(lambda *_: Vector(64, 8))
def load_words(site: _Site, array: Any, index: Any) -> Any:
    """Sixty-four bytes of a byte array as eight integers."""
    return site.builder.load(site.pointer(array, index, site.signature.return_type.llvm, 64), align=1)


@_operation(lambda _, __, like: types.Array(like.dtype, 1, "C"))
def array_at(site: _Site, address: Any, size: Any, _like: Any) -> Any:
    """`size` bytes at `address` as an array. `_like` is its dtype, or an array of that dtype."""
    kind = site.signature.return_type
    array, width = site.context.make_array(kind)(site.context, site.builder), _I64(kind.dtype.bitwidth // 8)
    data = site.builder.inttoptr(address, array.data.type)
    shape = [site.builder.udiv(size, width)]
    site.context.populate_array(array, data=data, shape=shape, strides=[width], itemsize=width, meminfo=None)
    return array._getvalue()


@_operation(_nothing)
def store_word(site: _Site, array: Any, index: Any, word: Any) -> None:
    site.builder.store(word, site.pointer(array, index, _I64, 8), align=1)


@_operation(_nothing)
def prefetch(site: _Site, array: Any, index: Any) -> None:
    """Ask for 64 elements to be brought into the cache. It is a hint, and harmless at any index."""
    start = site.pointer(array, index, ir.IntType(8), 0)
    for line in range(0, 8 * site.signature.args[0].dtype.bitwidth, 64):
        site.call("llvm.prefetch.p0", ir.VoidType(), site.builder.gep(start, [_I64(line)]), *map(_I32, (0, 3, 1)))


@_operation(lambda vector: Vector(8, vector.llvm.count))
def low_bytes(site: _Site, vector: Any) -> Any:
    return site.builder.trunc(vector, site.signature.return_type.llvm)


@_operation(_same)
def clamp(site: _Site, vector: Any, low: Any, high: Any) -> Any:
    kind = vector.type
    raised = site.call(f"llvm.umax.{_suffix(kind)}", kind, vector, site.spread(low, kind))
    return site.call(f"llvm.umin.{_suffix(kind)}", kind, raised, site.spread(high, kind))


@_operation(_same)
def popcount(site: _Site, value: Any) -> Any:
    return site.call(f"llvm.ctpop.{_suffix(value.type)}", value.type, value)


@_operation(_same)
def running_total(site: _Site, vector: Any) -> Any:
    count = vector.type.count
    for step in (1 << power for power in range(count.bit_length() - 1)):
        vector = site.builder.add(vector, site.shuffle(vector, [count] * step + list(range(count - step))))
    return vector


@_operation(_same)
def swap_pairs(site: _Site, vector: Any) -> Any:
    return site.shuffle(vector, [lane ^ 1 for lane in range(vector.type.count)])


@_operation(_integer)
def folded_product(site: _Site, left: Any, right: Any) -> Any:
    """The two halves of the unsigned 128-bit product, combined by XOR."""
    wide = ir.IntType(128)
    product = site.builder.mul(site.resize(left, wide), site.resize(right, wide))
    return site.resize(site.builder.xor(product, site.builder.lshr(product, wide(64))), _I64)


@_operation(_integer)
def trailing_zeros(site: _Site, word: Any) -> Any:
    return site.call("llvm.cttz.i64", _I64, word, cgutils.false_bit)


@_operation(_integer)
def bit_length(site: _Site, word: Any) -> Any:
    return site.builder.sub(_I64(64), site.call("llvm.ctlz.i64", _I64, site.resize(word, _I64), cgutils.false_bit))


@_operation(_integer)
def drop_set_bits(site: _Site, word: Any, count: Any) -> Any:
    """`word` without its lowest `count` set bits, of which there must be fewer than 64."""
    builder = site.builder
    if "+bmi2" in site.context.codegen().magic_tuple()[2]:
        return site.call("llvm.x86.bmi.pdep.64", _I64, builder.shl(_I64(-1), count), word)
    rest = cgutils.alloca_once_value(builder, word)
    with cgutils.for_range(builder, count):
        word = builder.load(rest)
        builder.store(builder.and_(word, builder.sub(word, _I64(1))), rest)
    return builder.load(rest)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    compares = not instruction[0].isalpha()

    @infer_global(symbol)
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, _: Any) -> Any:
            if isinstance(arguments[0], Vector):
                return (types.int64 if compares else arguments[0])(*arguments)
            return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        site, left = _Site(context, builder, signature), values[0]
        right = site.spread(values[1], left.type)
        if not compares:
            return getattr(builder, instruction)(left, right)
        flags = builder.icmp_unsigned(instruction, left, right)
        return site.resize(builder.bitcast(flags, ir.IntType(left.type.count)), _I64)

    for other in Vector, types.Integer:
        lower_builtin(symbol, Vector, other)(lower)


for _symbol, _instruction in {
    operator.and_: "and_",
    operator.xor: "xor",
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.lshift: "shl",
    operator.rshift: "lshr",
    operator.ne: "!=",
    operator.le: "<=",
}.items():
    _define(_symbol, _instruction)
