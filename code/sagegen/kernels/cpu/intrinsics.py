"""What the kernels need and numba's Python lacks: a quick way to compile, addresses, atomics and yielding."""

from collections.abc import Callable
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
Value = Any  # an LLVM value
Emit = Callable[..., Value]  # takes an IR builder and then values, and writes LLVM code
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
_ANY_ORDER = {"reassoc", "contract", "nsz"}  # LLVM's fast-math flags. NaN and infinity keep their meaning


def _prefer_wide_vectors(function: Any) -> None:
    """Lets LLVM vectorize a function's loops to whole 512-bit registers. On Intel it would use half."""
    set.add(function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` does not know it


class _LinkedOnly(JITCodeLibrary):  # type: ignore[misc]
    """Holds a kernel's LLVM code, and neither optimizes it nor makes machine code of it.

    Both happen once the kernel is linked into the function that Python calls. numba would also do them for
    the kernel alone and in each of its callers, which takes longer than all the rest.
    """

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            _prefer_wide_vectors(function)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        """Skips numba's optimization."""

    def _finalize_specific(self) -> None:
        """Skips making machine code."""


class _KernelCodegen(JITCPUCodegen):  # type: ignore[misc]
    """Keeps the kernels' libraries apart from numba's own.

    There, the unoptimized code would stand in for the optimized code of the same name.
    """

    _library_class = _LinkedOnly

    def set_env(self, *arguments: Any) -> None:
        """Skips storing numba's environment, which needs machine code."""


class _KernelCompiler(Compiler):  # type: ignore[misc]
    """numba's compiler, but writing into a library that is only linked."""

    _codegen = _KernelCodegen("kernels")

    def __init__(self, typing_context: Any, target_context: Any, _library: None, *rest: Any) -> None:
        super().__init__(typing_context, target_context, self._codegen.create_library("kernel"), *rest)


def _as_kernel(function: Function, fastmath: set[str], always_inline: bool = False) -> Function:
    """Has numba compile the function when another kernel first calls it. Python cannot call the result."""
    decorator = numba.njit(
        fastmath=fastmath,
        forceinline=always_inline,
        pipeline_class=_KernelCompiler,
        error_model="numpy",
        no_rewrites=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=False,
    )
    return cast(Function, decorator(function))


def kernel(function: Function) -> Function:
    """Marks a compiled function that only other kernels call. LLVM may reorder its arithmetic."""
    return _as_kernel(function, _ANY_ORDER)


def inlined_kernel(function: Function) -> Function:
    """Marks a kernel that is a named step of its caller. LLVM always inlines it, so the call is free."""
    return _as_kernel(function, _ANY_ORDER, always_inline=True)


def ordered_kernel(function: Function) -> Function:
    """Marks a kernel whose arithmetic must stay in the order written."""
    return _as_kernel(function, {"contract"})


def define(signature: Any, emit: Emit) -> Any:
    """Returns a function for kernels to call, whose body is the LLVM code that `emit` writes.

    Its arguments, of which there may be any number, are first converted to the signature's types.
    """

    def resolve(typing_context: Any, *given_types: Any) -> Any:
        """Returns the signature of one call, and the function that writes its code."""

        def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Value:
            """Writes the conversion of the arguments, and then the body."""
            values = cgutils.unpack_tuple(builder, packed[0])
            arguments = [
                context.cast(builder, value, given, wanted)
                for value, given, wanted in zip(values, given_types, signature.args, strict=True)
            ]
            result = emit(builder, *arguments)
            if signature.return_type is types.void:
                return context.get_dummy_value()
            return result

        return signature.return_type(types.StarArgTuple.from_types(given_types)), generate

    return intrinsic(resolve)


def call(builder: Any, name: str, result_type: Any, *arguments: Value) -> Value:
    """Calls an LLVM intrinsic or a C function."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def splat(vector_type: Any, number: float) -> Value:
    """Returns a constant vector with that number in every lane."""
    return vector_type([number] * vector_type.count)


def _emit_fetch_add(builder: Any, address: Value, amount: Value) -> Value:
    """Adds to an int64 atomically, and returns what it held before."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


def _emit_atomic_load(builder: Any, address: Value) -> Value:
    """Reads an int64 that other threads add to. What they wrote before adding is then visible."""
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


def _emit_store_half(builder: Any, address: Value, value: Value) -> None:
    """Stores a float32 as a float16."""
    if HAS_FLOAT16:  # else never reached: the cache is float32
        builder.store(builder.fptrunc(value, F16), builder.inttoptr(address, F16.as_pointer()))


def _emit_larger(builder: Any, left: Value, right: Value) -> Value:
    """Returns the larger of two floats. If one is a NaN, it may return either."""
    result = call(builder, "llvm.maxnum.f32", left.type, left, right)
    result.fastmath.add("nnan")  # or a maximum over a loop is not vectorized
    result.fastmath.add("nsz")
    return result


def _emit_as_exponent(builder: Any, x: Value) -> Value:
    """Moves a float's low bits to its exponent. numba would shift in 64 bits, and so fill half a vector."""
    return builder.bitcast(builder.shl(builder.bitcast(x, I32), I32(23)), x.type)


def _emit_copy_panel(builder: Any, source: Value, target: Value) -> None:
    """Copies PANEL floats, as one vector."""
    pointer_type = ir.VectorType(F32, PANEL).as_pointer()
    vector = builder.load(builder.inttoptr(source, pointer_type), align=1)
    builder.store(vector, builder.inttoptr(target, pointer_type), align=1)


def emit_prefetch(builder: Any, address: Value, locality: int = 3) -> None:
    """Prefetches a cache line: into the first cache with locality 3, and into the second with 2."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


def _emit_pause(builder: Any) -> None:
    """Tells an x86 core that this thread is spinning."""
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


def _define_pointer_cast(numba_type: Any, llvm_type: Any) -> Any:
    """Returns a function for kernels that turns an address into a pointer, which can be indexed."""
    signature = types.CPointer(numba_type)(types.int64)
    return define(signature, lambda builder, address: builder.inttoptr(address, llvm_type.as_pointer()))


floats = _define_pointer_cast(types.float32, F32)
shorts = _define_pointer_cast(types.int16, I16)
addresses = _define_pointer_cast(types.int64, I64)
as_exponent = define(types.float32(types.float32), _emit_as_exponent)
larger = define(types.float32(types.float32, types.float32), _emit_larger)
store_half = define(types.void(types.int64, types.float32), _emit_store_half)
copy_panel = define(types.void(types.int64, types.int64), _emit_copy_panel)
prefetch = define(types.void(types.int64), emit_prefetch)
fetch_add = define(types.int64(types.int64, types.int64), _emit_fetch_add)
atomic_load = define(types.int64(types.int64), _emit_atomic_load)
pause = define(types.void(), _emit_pause)
yield_core = define(types.int32(), lambda builder: call(builder, "sched_yield", I32))
# The function that Python calls is no kernel, so it asks for wide vectors with this.
fill_registers = define(types.void(), lambda builder: _prefer_wide_vectors(builder.function))
