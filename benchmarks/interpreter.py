"""Lets Triton's interpreter run on a machine whose numpy is newer than its Triton."""

import functools


@functools.cache
def mend_interpreter():
    """Makes loops with a run-time bound work in the interpreters of Triton 3.6 and earlier.

    They call int() on an array of one number, which numpy refuses from 2.4 on.
    """
    import triton
    from packaging.version import Version
    from triton.runtime import interpreter

    if Version(triton.__version__) >= Version("3.7"):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor_and_index
