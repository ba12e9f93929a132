"""Mamba-2's recurrence over heads and groups, and its gradients, token by token in f64."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

_CHECKPOINT = 64  # the gradients keep one state in so many, and make the others again


def sigmoid(z: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(-z.astype(np.float64), 0))


def silu(z: np.ndarray | None) -> np.ndarray | float:
    return 1.0 if z is None else z.astype(np.float64) * sigmoid(z)


class Recurrence:
    """The arguments of `ssd_scan`, with B and C repeated for each head.

    With `magnitudes`, every term of every sum counts as its absolute value, which is what error bounds need.
    """

    def __init__(self, magnitudes: bool = False, **arguments: Any) -> None:
        self.magnitudes, self.arguments = magnitudes, arguments
        x, bias, marks = arguments["x"], arguments["dt_bias"], arguments["seq_idx"]
        batch, length, heads, _ = x.shape
        biased = arguments["dt"].astype(np.float64) + (0 if bias is None else bias.astype(np.float64))
        step, slope = (np.logaddexp(biased, 0), sigmoid(biased)) if arguments["dt_softplus"] else (biased, 1)
        low, high = arguments["dt_limit"]
        self.clamped, self.slope = (step < low) | (step > high) | (low == high), slope
        step = np.minimum(np.maximum(step, low), high)
        self.decay = np.exp(step * arguments["A"].astype(np.float64))
        self.step, self.x = self.wide(step), self.wide(x)
        self.B, self.C = (self.wide(arguments[n]).repeat(heads // arguments[n].shape[2], axis=2) for n in "BC")
        self.skip = 0 if arguments["D"] is None else self.wide(arguments["D"]).reshape(heads, -1)
        self.restarts = np.zeros((batch, length), bool)
        if marks is not None:
            self.restarts[:, 1:] = marks[:, 1:] != marks[:, :-1]
        if arguments["cu_seqlens"] is None:
            self.spans = [(row, range(length)) for row in range(batch)]
        else:
            self.spans = [(0, range(*ends)) for ends in itertools.pairwise(arguments["cu_seqlens"].clip(0, length))]

    def wide(self, array: np.ndarray) -> np.ndarray:
        return np.abs(array.astype(np.float64)) if self.magnitudes else array.astype(np.float64)

    def states_from(self, given: np.ndarray | None) -> np.ndarray:
        return np.zeros((len(self.spans), *self.x.shape[2:], self.B.shape[3])) if given is None else self.wide(given)

    def decayed(self, state: np.ndarray, row: int, t: int) -> np.ndarray:
        return np.zeros_like(state) if self.restarts[row, t] else self.decay[row, t, :, None, None] * state

    def states(self, h: np.ndarray, row: int, tokens: range) -> Iterator[np.ndarray]:
        """The state before these tokens, and after each."""
        yield h
        for t in tokens:
            driven = self.step[row, t, :, None] * self.x[row, t]
            h = self.decayed(h, row, t) + driven[:, :, None] * self.B[row, t, :, None, :]
            yield h

    def output(self, h: np.ndarray, row: int, t: int) -> np.ndarray:
        return (h @ self.C[row, t, :, :, None])[..., 0] + self.skip * self.x[row, t]

    def scan(self) -> tuple[np.ndarray, np.ndarray]:
        """The ungated outputs and the final states."""
        y, finals = np.zeros(self.x.shape), self.states_from(self.arguments["initial_state"])
        for h, (row, tokens) in zip(finals, self.spans, strict=True):
            for t, state in zip(tokens, itertools.islice(self.states(h, row, tokens), 1, None), strict=True):
                y[row, t], h[...] = self.output(state, row, t), state
        return y, finals

    def states_in_reverse(self, h: np.ndarray, row: int, tokens: range) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each token, last first, with the states before and after it."""
        kept = list(itertools.islice(self.states(h, row, tokens[:-1]), 0, None, _CHECKPOINT))
        for first in reversed(range(0, len(tokens), _CHECKPOINT)):
            run = tokens[first : first + _CHECKPOINT]
            states = list(self.states(kept[first // _CHECKPOINT], row, run))
            yield from zip(reversed(run), states[-2::-1], states[:0:-1], strict=True)

    def gradients(self) -> dict[str, np.ndarray]:
        """The gradient of each input by its name, and that of each token's `log_decay`, which is `step * A`."""
        a, z = self.arguments, self.arguments["z"]
        dy = self.wide(a["grad_y"].astype(np.float64) * silu(z))
        dx, dz, dB, dC = (np.zeros(array.shape) for array in (self.x, self.x, self.B, self.C))
        direct, log_decay, dD = np.zeros(self.step.shape), np.zeros(self.step.shape), np.zeros(self.x.shape[2:])
        # silu's slope is a sum too, whose terms cancel at z = -1.278.
        gate = 0 if z is None else self.wide(a["grad_y"]) * sigmoid(z) * (1 + self.wide(np.asarray(-silu(-z))))
        gate = np.broadcast_to(gate, dz.shape)
        initial, grad_states = self.states_from(a["initial_state"]), self.states_from(a["grad_final_state"])
        for h, g, (row, tokens) in zip(initial, grad_states, self.spans, strict=True):
            for t, before, after in self.states_in_reverse(h, row, tokens):
                x, step = self.x[row, t], self.step[row, t, :, None]
                g += dy[row, t, :, :, None] * self.C[row, t, :, None, :]
                u = (g @ self.B[row, t, :, :, None])[..., 0]
                dx[row, t], direct[row, t] = step * u + self.skip * dy[row, t], (x * u).sum(axis=-1)
                dB[row, t], dC[row, t] = ((step * x)[:, None] @ g)[:, 0], (dy[row, t, :, None] @ after)[:, 0]
                dz[row, t] = gate[row, t] * self.output(after, row, t)
                dD += dy[row, t] * x
                g[...] = self.decayed(g, row, t)
                log_decay[row, t] = 0 if self.restarts[row, t] else (g * before).sum(axis=(1, 2))
        grouped = (*a["B"].shape[:3], self.x.shape[2] // a["B"].shape[2], a["B"].shape[3])
        results = {"x": dx, "B": dB.reshape(grouped).sum(axis=3), "C": dC.reshape(grouped).sum(axis=3), "D": dD}
        return results | {"z": dz, "initial_state": grad_states} | self.step_gradients(direct, log_decay)

    def step_gradients(self, direct: np.ndarray, log_decay: np.ndarray) -> dict[str, np.ndarray]:
        """From the gradients of each step as a factor of x, and of each log decay."""
        scanned = np.zeros(self.step.shape, bool)
        for row, tokens in self.spans:
            scanned[row, tokens.start : tokens.stop] = True
        dt = np.where(scanned & ~self.clamped, (direct + self.wide(self.arguments["A"]) * log_decay) * self.slope, 0)
        A = (self.step * log_decay).sum(axis=(0, 1), where=scanned)
        return {"dt": dt, "A": A, "dt_bias": dt.sum(axis=(0, 1)), "direct": direct, "log_decay": log_decay}
