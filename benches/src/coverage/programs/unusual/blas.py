"""Two seconds in OpenBLAS's kernels, LAPACK and numpy's own loops."""

import time

import numpy

matrix = numpy.random.default_rng(1).random((300, 300))
while time.process_time() < 2:
    for kind in (numpy.float32, numpy.float64, numpy.complex128):
        typed = matrix.astype(kind)
        numpy.linalg.solve(typed @ typed, typed @ typed[0])
        numpy.linalg.svd(typed[:80, :80])
    numpy.fft.fft2(numpy.exp(matrix))
