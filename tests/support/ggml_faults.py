"""Faulty kernels of a Llama's first layer, as changes to a dump of llama.cpp's own graph."""

import json

import numpy as np


def _rope(head_dim, base, halves=False, shift=0, angle_type=np.float64):
    def kernel(load, positions):
        x = load("Qcur.mul_mat").reshape(len(positions), -1, head_dim).astype(np.float64)
        angles = np.outer(positions + shift, base ** -np.linspace(0, 1, head_dim // 2, False))
        pairs = np.split(x, 2, -1) if halves else (x[..., ::2], x[..., 1::2])
        turned = (pairs[0] + 1j * pairs[1]) * np.exp(1j * angles.astype(angle_type).astype(float))[
            :, None
        ]
        pairs[0][...], pairs[1][...] = turned.real, turned.imag
        return x

    return "Qcur.rope", kernel


def _swapped(load, _positions):
    up = load("ffn_up.mul_mat")
    return load("ffn_gate.mul_mat") * up / (1 + np.exp(-up))


def _gain_plus_one(load, _positions):
    return load("attn_norm.mul") + load("norm.rms_norm")


def kernels(head_dim, base):
    """By cause: the tensor, and what gives its values."""
    return {
        "rope-pairing": _rope(head_dim, base, halves=True),
        "rope-theta": _rope(head_dim, 2 * base),
        "rope-position-offset": _rope(head_dim, base, shift=5),
        "rope-low-precision": _rope(head_dim, base, angle_type=np.float16),
        "gate-up-swapped": ("ffn_swiglu.swiglu", _swapped),
        "norm-gain-offset": ("attn_norm.mul", _gain_plus_one),
    }


def plant(dump, name, kernel):
    meta = json.loads((dump / "meta.json").read_text())
    del meta["sealed"]
    (dump / "meta.json").write_text(json.dumps(meta))
    (dump / "seal.json").unlink()
    done = 0
    for step in sorted(dump.glob("step*"), key=lambda step: int(step.name.removeprefix("step"))):

        def load(tensor, step=step):
            return np.load(step / f"layers.0.{tensor}.npy")

        right = load(name)
        wrong = kernel(load, done + np.arange(len(right)))
        np.save(step / f"layers.0.{name}.npy", wrong.reshape(right.shape).astype(right.dtype))
        done += len(right)
