"""Each family's reference against a plain loop over its defining formula."""

import itertools

import pytest
import torch
from operation_calls import reference

pytestmark = pytest.mark.host


def randn(*shape, dtype=torch.float64):
    seeded = torch.Generator().manual_seed(next(SEEDS))
    return torch.randn(shape, dtype=dtype, generator=seeded)


SEEDS = itertools.count()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_mul_sum():
    x0, x1 = randn(2, 3, 4), randn(3, 1)
    y = torch.zeros(2, 4, dtype=torch.float64)
    for b, term, column in itertools.product(range(2), range(3), range(4)):
        y[b, column] += x0[b, term, column] * x1[term, 0]
    assert_close(reference("mul_sum")(x0, x1), y)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("leading", [(2, 3), (3,), ()])
@pytest.mark.parametrize("L", [0, 1, 16, 41])
def test_diag_ssm(dtype, leading, L):
    u, D = randn(*leading, L), randn(3)
    A, B, C = randn(3, 3, 5, dtype=dtype)
    A = A / (1 + A.abs())
    A[0, :3] = torch.tensor([0, 1, -1])
    x = start = randn(*(leading or (3,)), 5, dtype=dtype)
    y = torch.zeros(*start.shape[:-1], L, dtype=torch.float64)
    for t in range(L):
        x = A * x + B * u[..., t, None]
        y[..., t] = (C * x).sum(-1).real + D * u[..., t]
    found = reference("diag_ssm")(
        u, A, B, C, D, initial_state=start, output_final_state=True
    )
    assert_close(found, (y, x))


@pytest.mark.parametrize(
    "mask, chunk", [("causal", None), ("causal", 16), ("block", 16)]
)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("edges", [None, [2, 21, 21, 40]])
def test_linear_attention(mask, chunk, normalize, edges):
    B, T, K, V = 1 if edges else 2, 43 if chunk or edges else 260, 3, 4
    q, k, v = randn(B, T, 2, K).abs(), randn(B, T, 2, K).abs(), randn(B, T, 2, V)
    spans = [(b, 0, T) for b in range(B)]
    if edges:
        spans = [(0, *it) for it in itertools.pairwise(edges)]
    s0, z0 = randn(len(spans), 2, K, V), randn(len(spans), 1, 2, K).abs()

    def state(i, h, stop):
        b, start, _ = spans[i]
        keys = k[b, start:stop, h]
        return s0[i, h] + keys.T @ v[b, start:stop, h], z0[i, 0, h] + keys.sum(0)

    o, s, z = torch.zeros_like(v), torch.zeros_like(s0), torch.zeros_like(z0)
    for (i, (b, start, stop)), h in itertools.product(enumerate(spans), range(2)):
        for t in range(start, stop):
            end = t + 1 if mask == "causal" else t + chunk - (t - start) % chunk
            S, Z = state(i, h, min(end, stop))
            o[b, t, h] = K**-0.5 * q[b, t, h] @ S
            if normalize:
                o[b, t, h] /= K**-0.5 * q[b, t, h] @ Z + 1e-10
        s[i, h], z[i, 0, h] = state(i, h, stop)
    expected = [o, (s, z) if normalize else s]
    if chunked := bool(chunk and not edges):
        places = itertools.product(range(B), range(2), range(0, T, chunk))
        before = torch.stack([state(*it)[0] for it in places])
        expected.append(before.view(B, 2, -1, K, V))

    found = reference("linear_attention")(
        *(q, k, v),
        initial_state=(s0, z0) if normalize else s0,
        output_final_state=True,
        normalize=normalize,
        cu_seqlens=edges and torch.tensor(edges),
        mask=mask,
        chunk_size=chunk,
        output_chunk_states=chunked,
    )
    assert_close(found, tuple(expected))


@pytest.mark.parametrize("edges", [None, [2, 41, 41, 60]])
@pytest.mark.parametrize("blocks", [False, True])
def test_solve_tril(edges, blocks):
    A = randn(1, 70, 2, 32) / 8
    X, diagonal = torch.zeros_like(A), torch.zeros_like(A[..., :16])
    for start, stop in itertools.pairwise(edges or [0, 70]):
        for t in range(start, stop):
            i = (t - start) % 32
            X[0, t, :, i] = 1
            for j in range(i):
                X[0, t] -= A[0, t, :, j, None] * X[0, t - i + j]
            diagonal[0, t] = X[0, t, :, i // 16 * 16 :][:, :16]
    found = reference("solve_tril")(
        A, edges and torch.tensor(edges), diagonal_blocks=blocks
    )
    assert_close(found, diagonal if blocks else X)


def test_sketched_linear():
    x, bias = randn(2, 3, 5), randn(1, 4)
    (S1s, U2s), (S2s, U1s) = randn(2, 3, 5, 2), randn(2, 3, 2, 4)
    y = bias.expand(2, 3, 4).clone()
    for term, i, r in itertools.product(range(3), range(5), range(2)):
        y += x[..., i, None] * S1s[term, i, r] * U1s[term, r] / 6
        y += x[..., i, None] * U2s[term, i, r] * S2s[term, r] / 6
    assert_close(reference("sketched_linear")(x, S1s, S2s, U1s, U2s, bias), y)
