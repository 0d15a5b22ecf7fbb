"""Softmax regression, with its penalty chosen by cross-validation. It sees no edge, so none of this bears on ε.

scikit-learn's has no unpenalised term, and drops a class that one fold lacks.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import issparse
from scipy.special import log_softmax

from privacy.graphs.classifier import Layer
from privacy.graphs.inputs import Array

_FOLDS = 5
_MOST_TO_CHOOSE_BY = 4000  # rows
_STEPS = 100
_PENALTIES = [10 ** (step / 2) for step in range(8, -5, -1)]


def fit(inputs: Any, labels: NDArray[np.int64], classes: int, *, blocks: int = 0) -> tuple[Layer, Array]:
    """The layer, and each row's log-probabilities from a fit that didn't see it, as other nodes' will be.

    Where the columns are `blocks` groups of one for each class, each group also gets one unpenalised weight from every
    class to itself. Few labels suffice to learn that, and the penalised weights add any pattern across classes.
    """
    centre, scale = _standardisation(inputs, blocks)
    scaled = (inputs * (1 / scale)).tocsr() if issparse(inputs) else (inputs - centre) / scale
    order = np.random.default_rng(0).permutation(len(labels))

    def held_out(rows: NDArray[np.int64], penalty: float, starts: dict[int, Array]) -> Array:
        """Each fold starts from its own last fit, which didn't see its rows either."""
        found = np.empty((len(labels), classes))
        for fold, part in enumerate(np.array_split(rows, min(_FOLDS, len(rows)))):
            rest = np.setdiff1d(rows, part)
            layer, starts[fold] = _solve(scaled[rest], labels[rest], classes, blocks, penalty, starts.get(fold))
            found[part] = layer(scaled[part])
        return found

    some, starts, best = order[:_MOST_TO_CHOOSE_BY], dict[int, Array](), (math.inf, 0.0, np.empty(0))
    for penalty in _PENALTIES:
        found = held_out(some, penalty, starts)
        if (loss := -found[some, labels[some]].mean()) > best[0] + 0.005:
            break
        best = (loss, penalty, found) if loss < best[0] else best
    _, penalty, found = best
    found = found if len(some) == len(order) else held_out(order, penalty, {})
    layer = _solve(scaled, labels, classes, blocks, penalty, starts[0])[0]
    weight = layer.weight / scale[:, None]
    return Layer(weight, layer.bias - centre @ weight), found


def _standardisation(inputs: Any, blocks: int) -> tuple[Array, Array]:
    """A sparse column, such as a word's, is scaled by the size of its nonzero values, or rare ones would count most."""
    if issparse(inputs):
        squares, counts = inputs.power(2).sum(0), (inputs != 0).sum(0)
        return np.zeros(inputs.shape[1]), np.where(squares > 0, np.sqrt(squares / np.maximum(counts, 1)), 1)
    spread = inputs.std(0)
    if blocks:
        spread = np.sqrt((spread.reshape(blocks, -1) ** 2).mean(1)).repeat(len(spread) // blocks)
    else:
        spread[((inputs == 0) | (inputs == 1)).all(0)] = 1
    return inputs.mean(0), np.where(spread > 1e-9 * np.abs(inputs).max(0), spread, 1)


def _solve(
    inputs: Any, labels: NDArray[np.int64], classes: int, blocks: int, penalty: float, start: Array | None
) -> tuple[Layer, Array]:
    size, rows = inputs.shape[1] * classes, np.arange(len(labels))
    # The solver's variables are scaled by a guess at each one's curvature, without which it takes many more steps.
    squares = np.asarray(inputs.power(2).sum(0) if issparse(inputs) else (inputs**2).sum(0)).repeat(classes)
    penalties = np.concatenate([np.full(size, penalty), np.ones(classes + blocks)])
    unit = (penalties + np.concatenate([squares, np.full(classes + blocks, len(labels))]) / (2 * classes)) ** -0.5

    def layer_of(values: Array) -> Layer:
        weight = values[:size].reshape(-1, classes)
        shared = np.kron(values[size + classes :, None], np.eye(classes)) if blocks else 0
        return Layer(weight + shared, values[size : size + classes])

    def objective(variables: Array) -> tuple[float, Array]:
        layer = layer_of(values := variables * unit)
        logs = log_softmax(inputs @ layer.weight + layer.bias, 1)
        errors = np.exp(logs)
        errors[rows, labels] -= 1
        by_weight = inputs.T @ errors
        by_shared = by_weight.reshape(blocks, classes, classes).trace(axis1=1, axis2=2) if blocks else []
        gradient = np.concatenate([by_weight.ravel(), errors.sum(0), by_shared]) + penalties * values
        return float(penalties @ values**2 / 2 - logs[rows, labels].sum()), gradient * unit

    first = np.zeros(len(unit)) if start is None else start / unit
    options = {"maxiter": _STEPS, "ftol": 1e-5, "maxcor": 5}
    values = minimize(objective, first, jac=True, method="L-BFGS-B", options=options).x * unit
    return layer_of(values), values
