from itertools import pairwise

from kernfit.harness.sampling import offsets


def reference(x, w, cu_seqlens):
    g = w.new_zeros(w.shape)
    for number, (start, stop) in enumerate(pairwise(cu_seqlens.tolist()), 1):
        g = g + number * x[start:stop].T @ x[start:stop]
    return g @ w + w @ g


def fill(case):
    return {"cu_seqlens": offsets(case.edges, case.T)}
