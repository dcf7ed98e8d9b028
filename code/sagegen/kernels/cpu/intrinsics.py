"""The few things that the kernels need and numba's Python lacks: addresses, atomics and yielding."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler
from numba.extending import intrinsic

from sagegen.kernels.cpu.machine import HAS_FLOAT16, IS_X86, PANEL

Function = TypeVar("Function", bound=Callable[..., Any])
Emit = Callable[..., Any]  # (builder, *arguments) -> LLVM value
I32, I64 = ir.IntType(32), ir.IntType(64)


def _fill_registers(function: Any) -> None:
    """On Intel, LLVM would vectorize loops to half of a 512-bit register. llvmlite lacks this attribute."""
    set.add(function.attributes, '"prefer-vector-width"="512"')


# A kernel is linked into the function that Python calls, and becomes machine code there. numba would also
# optimize and emit it alone and in each of its callers, which takes longer than all the rest.
class _LinkedOnly(JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            _fill_registers(function)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        pass


class _UnusedCode(JITCPUCodegen):  # type: ignore[misc]
    """In numba's own, the unoptimized code would stand in for the optimized code of the same name."""

    _library_class = _LinkedOnly

    def set_env(self, *arguments: Any) -> None:
        pass


class _KernelCompiler(Compiler):  # type: ignore[misc]
    _code = _UnusedCode("kernels")

    def __init__(self, typing: Any, target: Any, _: None, *rest: Any) -> None:
        super().__init__(typing, target, self._code.create_library("kernel"), *rest)


def kernel(function: Function, fastmath: Iterable[str] = ("reassoc", "contract", "nsz")) -> Function:
    """Compiles a function that only other kernels call. NaN and infinity keep their meaning."""
    options = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiler = numba.njit(fastmath=set(fastmath), pipeline_class=_KernelCompiler, no_rewrites=True, **options)
    return cast(Function, compiler(function))


def ordered_kernel(function: Function) -> Function:
    """A kernel whose arithmetic must stay in the order written."""
    return kernel(function, {"contract"})


def define(signature: Any, emit: Emit) -> Any:
    """An intrinsic whose body is the LLVM code that `emit` writes. It takes any number of arguments."""

    def typed(context: Any, *given: Any) -> Any:
        def generate(target: Any, builder: Any, _: Any, packed: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, packed[0])
            converted = map(target.cast, [builder] * len(arguments), arguments, given, signature.args)
            result = emit(builder, *converted)
            return target.get_dummy_value() if signature.return_type is types.void else result

        return signature.return_type(types.StarArgTuple.from_types(given)), generate

    return intrinsic(typed)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


def _load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


def _store_half(builder: Any, address: Any, value: Any) -> None:
    if HAS_FLOAT16:  # else never reached: the cache is float32
        half = ir.HalfType()
        builder.store(builder.fptrunc(value, half), builder.inttoptr(address, half.as_pointer()))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    result = call(builder, "llvm.maxnum.f32", left.type, left, right)
    result.fastmath.add("nnan")  # or a maximum over a loop is not vectorized
    result.fastmath.add("nsz")
    return result


def _as_exponent(builder: Any, x: Any) -> Any:
    """Moves a float's low bits to its exponent. numba would shift in 64 bits, and so fill half a vector."""
    return builder.bitcast(builder.shl(builder.bitcast(x, I32), I32(23)), x.type)


def _copy_panel(builder: Any, source: Any, target: Any) -> None:
    row = ir.VectorType(ir.FloatType(), PANEL).as_pointer()
    builder.store(
        builder.load(builder.inttoptr(source, row), align=1), builder.inttoptr(target, row), align=1
    )


def emit_prefetch(builder: Any, address: Any, locality: int = 3) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


def _pause(builder: Any) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def _pointer_to(number: Any, kind: Any) -> Any:
    return define(
        types.CPointer(number)(types.int64), lambda builder, at: builder.inttoptr(at, kind.as_pointer())
    )


floats = _pointer_to(types.float32, ir.FloatType())
shorts = _pointer_to(types.int16, ir.IntType(16))
addresses = _pointer_to(types.int64, I64)
as_exponent = define(types.float32(types.float32), _as_exponent)
larger = define(types.float32(types.float32, types.float32), _larger)
store_half = define(types.void(types.int64, types.float32), _store_half)
copy_panel = define(types.void(types.int64, types.int64), _copy_panel)
prefetch = define(types.void(types.int64), emit_prefetch)
fetch_add = define(types.int64(types.int64, types.int64), _fetch_add)
atomic_load = define(types.int64(types.int64), _load)
fill_registers = define(types.void(), lambda builder: _fill_registers(builder.function))
pause = define(types.void(), _pause)
yield_core = define(types.int32(), lambda builder: call(builder, "sched_yield", I32))
