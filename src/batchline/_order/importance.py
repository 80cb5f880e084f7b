"""Drawing indices by the softmax of scores that change while training."""

import base64
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchline._errors import StateError, integer
from batchline._native import sampling
from batchline._order.basic import MOST_POSITIONS
from batchline._order.inputs import frozen, integers, positive, reals, refuse
from batchline._order.parts import Proportional
from batchline._order.protocol import Fingerprint, SamplerHooks
from batchline._types import Indices, StateDict


class _Scores:
    """Scores, and what is derived from them when first needed."""

    def __init__(self, values: NDArray[np.float64], temperature: float) -> None:
        self.values, self._temperature = values, temperature

    @cached_property
    def draws(self) -> Proportional:
        with np.errstate(over="ignore", under="ignore"):  # a gap too wide for a float is a weight of zero
            weights = (self.values - self.values.max()) / self._temperature
        sampling.exponentiate(weights)
        return Proportional(weights)

    @cached_property
    def text(self) -> str:
        return base64.b64encode(self.values.astype("<f8", copy=False).data).decode()


class ImportanceSampler(SamplerHooks):
    """Draws index i, with replacement, in proportion to `exp(scores[i] / temperature)`. Scores can change in training.

    Args:
        scores: A number for each sample, such as its loss. A score of `-inf` is never drawn.
        num_samples: The epoch's length: by default the number of scores.
        temperature: A higher one makes the draws more even.
    """

    def __init__(self, scores: ArrayLike, num_samples: int | None = None, temperature: float = 1.0) -> None:
        self._temperature = positive("temperature", temperature)
        values = _drawable(_checked(scores))
        self._made_for = len(values)
        self._length = len(values) if num_samples is None else integer("num_samples", num_samples, 1, MOST_POSITIONS)
        # Epochs after `_updated_in` draw from `_latest`, and the others from `_earlier`. -1 is before the first.
        self._earlier = self._latest = _Scores(values, self._temperature)
        self._epoch = self._updated_in = -1
        self._kept_since = 0  # the first epoch whose scores are still here

    @property
    def scores(self) -> NDArray[np.float64]:
        """The scores with every update so far."""
        return frozen(self._latest.values)

    @property
    def num_samples(self) -> int:
        return self._length

    @property
    def temperature(self) -> float:
        return self._temperature

    def __len__(self) -> int:
        return self._length

    def indices_at(self, positions: Indices, seed: int) -> Indices:
        return self._in_force().draws.at(integers("positions", positions, self._length), seed)

    def fingerprint(self) -> Fingerprint:
        return {"kind": "importance", "n": len(self._latest.values), "temperature": self._temperature}

    def set_epoch(self, epoch: int) -> None:
        """Record the current epoch. The loader calls this."""
        self._epoch = integer("epoch", epoch)

    def update(self, indices: ArrayLike, scores: ArrayLike) -> None:
        """Give the samples at `indices` new `scores`, from the next epoch on. Every rank must make the same calls.

        If an index comes twice, its later score counts.
        """
        indices, scores = integers("indices", indices, len(self._latest.values)), _checked(scores)
        if len(indices) != len(scores):
            raise ValueError(f"there are {len(indices)} indices but {len(scores)} scores")
        indices, last = np.unique(indices[::-1], return_index=True)
        scores = scores[::-1][last]

        earlier, values = self._in_force(), self._latest.values
        may_leave_none = np.isneginf(scores).all()
        if earlier is self._latest or (may_leave_none and len(scores)):
            values = values.copy()
        values[indices] = scores
        if may_leave_none:
            _drawable(values)
        if earlier is self._latest:
            self._kept_since = self._updated_in + 1
        self._earlier, self._latest, self._updated_in = earlier, _Scores(values, self._temperature), self._epoch

    def state_dict(self) -> StateDict:
        """The scores, as a JSON value. The loader's own state includes it."""
        state = {"epoch": self._epoch, "updated_in": self._updated_in, "scores": self._latest.text}
        if self._in_force() is not self._latest:
            state["earlier_scores"] = self._earlier.text
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore what `state_dict()` gave. The loader calls this when it loads its own state."""
        try:
            epoch, updated_in = (integer(name, state[name], -1) for name in ("epoch", "updated_in"))
            latest = self._decode(state["scores"])
            earlier = self._decode(state["earlier_scores"]) if "earlier_scores" in state else latest
        except KeyError as error:
            raise StateError(f"this is not the state of an ImportanceSampler: it has no {error}") from None
        except (TypeError, ValueError) as error:
            raise StateError(f"the state does not fit this ImportanceSampler: {error}") from None
        self._epoch, self._updated_in, self._earlier, self._latest = epoch, updated_in, earlier, latest
        self._kept_since = updated_in + (earlier is latest)

    def _remembers(self, epoch: int) -> bool:
        return epoch >= self._kept_since or epoch == self._epoch

    def _swap_epoch(self, epoch: int) -> int:
        """As `set_epoch`, but it returns the one before, and takes that back too."""
        before, self._epoch = self._epoch, epoch
        return before

    def _in_force(self) -> _Scores:
        return self._latest if self._epoch > self._updated_in or self._updated_in < 0 else self._earlier

    def _decode(self, text: str) -> _Scores:
        values = np.frombuffer(base64.b64decode(text, validate=True), "<f8")
        if len(values) != len(self._latest.values):
            raise ValueError(f"it has {len(values)} scores, and the sampler has {len(self._latest.values)}")
        return _Scores(_drawable(_checked(values)), self._temperature)


def _checked(scores: ArrayLike) -> NDArray[np.float64]:
    values = reals("scores", scores)
    refuse("scores", values, values == np.inf, "be finite or -inf")
    return values


def _drawable(values: NDArray[np.float64]) -> NDArray[np.float64]:
    if not np.isfinite(values).any():
        raise ValueError("at least one score must be finite, or nothing can be drawn")
    return values
