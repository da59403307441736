"""What each recurrent layer should give, in float64, a token at a time, from the models' papers.

It knows nothing of slots. A state is kept under the tokens that led to it, so a prefix
hit, a retraction and a rejected draft all find the state that they should start from.
"""

import torch
from torch.nn.functional import silu, softplus


def rms_norm(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def unit(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class Oracle:
    def __init__(self, layer):
        self.layer, self.states = layer, {(): (None, 0)}

    def __call__(self, hidden_states, histories):
        """The input of the last projection, for the tokens that end these histories."""
        inputs, results = [it.double() for it in self.project(hidden_states)], []
        weight = self.convolution.weight.double()[:, 0].T
        bias = 0 if self.convolution.bias is None else self.convolution.bias.double()
        for history, x, *others in zip(histories, *inputs, strict=False):
            window, state = self.states[history[:-1]]
            window = torch.zeros_like(weight) if window is None else window
            window = torch.cat([window[1:], x[None]])
            y, state = self.step(state, silu((window * weight).sum(0) + bias), *others)
            self.states[history] = window, state
            results.append(y.flatten())
        return torch.stack(results)


class Delta(Oracle):
    def __init__(self, layer):
        super().__init__(layer)
        sizes = layer.attn
        self.H, self.HV = sizes.num_k_heads, sizes.num_v_heads
        self.K, self.V = sizes.head_k_dim, sizes.head_v_dim

    def step(self, state, x, z, a, b):
        layer, H, HV, K = self.layer, self.H, self.HV, self.K
        q, k = unit(x[: 2 * H * K].view(2, H, K)).repeat_interleave(HV // H, 1)
        v = x[2 * H * K :].view(HV, -1)
        rate = layer.A_log.double().exp().view(HV, 1)
        decay = (-rate * softplus(a + layer.dt_bias).view(HV, -1)).exp()
        state = decay[:, :, None] * (state + torch.zeros(HV, K, self.V))
        written = b.sigmoid()[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
        state = state + k[:, :, None] * written[:, None]
        y = torch.einsum("hk,hkv->hv", q, state) / K**0.5
        y = rms_norm(y, self.norm.eps) * self.norm.weight
        return y * self.gate(z.view(HV, -1)), state


class Qwen3_5(Delta):
    def __init__(self, layer):
        super().__init__(layer)
        self.convolution, self.norm, self.last = (
            layer.conv1d,
            layer.norm,
            layer.out_proj,
        )
        is_sigmoid = layer.config.output_gate_type == "sigmoid"
        self.gate = torch.sigmoid if is_sigmoid else silu

    def project(self, x):
        qkvz, ba = self.layer.in_proj_qkvz(x)[0], self.layer.in_proj_ba(x)[0]
        gates = self.HV * self.V
        return qkvz[:, :-gates], qkvz[:, -gates:], ba[:, self.HV :], ba[:, : self.HV]


class Qwen3Next(Qwen3_5):
    def project(self, x):
        qkvz, ba = self.layer.in_proj_qkvz(x)[0], self.layer.in_proj_ba(x)[0]
        K, values = self.K, self.HV // self.H * self.V
        parts = qkvz.unflatten(1, (self.H, -1)).split([K, K, values, values], 2)
        *qkv, z = (it.flatten(1) for it in parts)
        b, a = (it.flatten(1) for it in ba.unflatten(1, (self.H, -1)).chunk(2, 2))
        return torch.cat(qkv, 1), z, a, b


class Kimi(Delta):
    def __init__(self, layer):
        super().__init__(layer)
        self.convolution, self.norm = layer.qkv_conv1d, layer.o_norm
        self.last, self.gate = layer.o_proj, torch.sigmoid

    def project(self, x):
        layer = self.layer
        fused = hasattr(layer, "fused_qkvbfg_a_proj")
        qkv, b, a, z = (layer.forward_qkvbfg_fused if fused else layer.forward_qkvbfg)(
            x
        )
        return qkv, z, a, b


class Mamba2(Oracle):
    scales = 1  # Falcon-H1 has some

    def __init__(self, layer):
        super().__init__(layer)
        self.convolution, self.last = layer.conv1d, layer.out_proj
        self.heads, self.channels = len(layer.A), len(layer.norm.weight)

    def project(self, x):
        projected = self.layer.in_proj(x)[0] * self.scales
        z, xBC, dt = projected.tensor_split([self.channels, -self.heads], 1)
        return xBC, z, dt

    def step(self, state, xBC, z, dt):
        layer, heads = self.layer, self.heads
        x = xBC[: self.channels].view(heads, -1)
        BC = xBC[self.channels :].view(2, -1, layer.ssm_state_size)
        B, C = BC.repeat_interleave(heads // BC.shape[1], 1)
        dt = softplus(dt + layer.dt_bias)[:, None, None]
        decay = (dt * layer.A[:, None, None]).exp()
        state = decay * state + dt * B[:, :, None] * x[:, None]
        y = torch.einsum("hn,hnp->hp", C, state) + layer.D[:, None] * x
        y = (y.flatten() * silu(z)).view(-1, layer.norm.group_size)
        y = rms_norm(y, layer.norm.variance_epsilon)
        return y.flatten() * layer.norm.weight, state


ORACLES = {
    "Qwen3_5GatedDeltaNet": Qwen3_5,
    "Qwen3GatedDeltaNet": Qwen3Next,
    "KimiDeltaAttention": Kimi,
    "MambaMixer2": Mamba2,
}
