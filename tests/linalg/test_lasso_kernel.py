"""The conditions under which the inner kernels may run without Numba's reference counting."""

import ast
import inspect

from torchreg.linalg import lasso_kernel


def test_kernels_without_reference_counting_return_no_array():
    module = ast.parse(inspect.getsource(lasso_kernel))
    return_types = {
        ast.unparse(function.returns)
        for function in module.body
        if isinstance(function, ast.FunctionDef) and "_compile_inner" in map(ast.unparse, function.decorator_list)
    }
    assert return_types == {"None", "int", "float"}
