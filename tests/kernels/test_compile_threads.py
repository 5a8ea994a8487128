import ast

from everyflop.kernels.gemm.tiled_gemm import _tiled_gemm_kernel
from tests.races import racing


def test_threads_that_compile_at_once_each_read_the_whole_kernel():
    expected = ast.dump(ast.parse(_tiled_gemm_kernel.src))
    assert [ast.dump(tree) for tree in racing(_tiled_gemm_kernel.parse)] == [expected] * 4
