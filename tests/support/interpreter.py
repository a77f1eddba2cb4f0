"""Makes Triton's interpreter faster, and makes it round as a card may.

On a card, the order of a float sum or product depends on the tile's shape, but not on a row's place in the
tile. So here each shape has an order of its own, and two variants of a kernel agree only if they must.
"""

import dataclasses
import functools
import os

import numpy as np


@functools.cache
def hasten():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    _round_as_a_card(interpreter)

    # It does every integer sum again in 64 bits, for an assertion that it then leaves out.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of triton.language at every call of a function. Once for a module lasts the launch.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _round_as_a_card(interpreter):
    builder, reductions = interpreter.interpreter_builder, interpreter.ReduceOps
    plain_fma, plain_dot, plain_unary, plain_sum = (
        builder.create_fma,
        builder.create_dot,
        builder.unary_op,
        reductions.sum,
    )

    def like(handle, values):
        return interpreter.TensorHandle(values, handle.dtype.scalar)

    def fma(x, y, z):
        return (
            like(z, fused_multiply_add(x.data, y.data, z.data))
            if z.data.dtype == np.float32
            else plain_fma(x, y, z)
        )

    def dot(a, b, total, *options):
        if a.data.dtype == np.int8:  # This is exact, and much faster than numpy's integer product.
            return like(total, total.data + np.matmul(a.data, b.data, dtype=np.float64).astype(np.int32))
        if a.data.dtype.kind != "f" or total.data.dtype != np.float32:
            return plain_dot(a, b, total, *options)
        # In float64 the order that BLAS chooses for a row is as good as invisible.
        x, y, result = a.data.astype(np.float64), b.data.astype(np.float64), total.data
        for some in _order(x.shape + y.shape, x.shape[-1]).reshape(2, -1):
            result = (result + x[..., some] @ y[..., some, :]).astype(np.float32)
        return like(total, result)

    def unary(x, function):
        # numpy's vector and scalar loops round these differently, and an array's strides choose between them.
        if x.data.dtype == np.float32 and function in (np.exp, np.exp2, np.log, np.log2, np.sin, np.cos):
            return like(x, function(x.data, dtype=np.float64).astype(np.float32))
        return plain_unary(x, function)

    def total(self, x):
        values = x.handle.data
        if values.dtype.kind != "f":
            return plain_sum(self, x)
        count = values.size if self.axis is None else values.shape[self.axis]
        shuffled = values.take(_order(values.shape, count), self.axis)
        shuffled = shuffled.reshape(values.shape)
        return self.to_tensor(shuffled.sum(self.axis, keepdims=self.keep_dims), x.dtype)

    builder.create_fma, builder.create_dot, builder.unary_op, reductions.sum = fma, dot, unary, total


@functools.cache
def _order(shape, count):
    return np.random.default_rng(shape).permutation(count)


def fused_multiply_add(x, y, z):
    """Returns x * y + z for float32, rounded once.

    The product is exact in float64. The sum is rounded to odd there, so that rounding it again is harmless.
    """
    product, addend = x.astype(np.float64) * y, z.astype(np.float64)
    total = product + addend
    rest = total - product
    error = (product - (total - rest)) + (addend - rest)
    odd = (total.view(np.int64) - (np.signbit(error) != np.signbit(total))) | 1
    return np.where(np.abs(error) > 0, odd.view(np.float64), total).astype(np.float32)
