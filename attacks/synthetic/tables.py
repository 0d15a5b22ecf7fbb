"""Attacks on a synthetic table. Rows are given as codes [n, columns]: each cell's category or bin."""

import itertools

import numpy as np
import pandas as pd

_MOST_PAIRS = 2000


def density_attack(synthetic: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """MAMA-MIA (Golob et al. 2024, arXiv 2410.05506) on every column and pair: how much commoner a candidate's cells
    are among the synthetic rows than in the population, for which the candidates themselves stand."""
    both, scores = np.concatenate([candidates, synthetic]).astype(np.int64), np.zeros(len(candidates))
    pairs = list(itertools.combinations_with_replacement(range(both.shape[1]), 2))
    for first, second in pairs[:: 1 + len(pairs) // _MOST_PAIRS]:
        cells = pd.factorize(both[:, first] * (both[:, second].max() + 1) + both[:, second])[0]
        own, theirs = cells[: len(candidates)], cells[len(candidates) :]
        expected = np.bincount(own)[own] * len(synthetic) / len(candidates)
        scores += np.log((np.bincount(theirs, minlength=own.max() + 1)[own] + 0.5) / (expected + 0.5))
    return scores


def copied(synthetic: np.ndarray, candidates: np.ndarray, *, but_one: bool = False) -> np.ndarray:
    """For each candidate, whether a synthetic row has the same codes: in all columns, or in all `but_one`."""
    both = np.concatenate([candidates, synthetic]).astype(np.uint64)
    parts = pd.util.hash_array((both + (np.arange(both.shape[1], dtype=np.uint64) << np.uint64(40))).ravel()).reshape(
        both.shape
    )
    whole = parts.sum(1)
    keys = (whole - part for part in parts.T) if but_one else [whole]
    return np.any([np.isin(one[: len(candidates)], one[len(candidates) :]) for one in keys], axis=0)


def nearest_values(synthetic: np.ndarray, candidates: np.ndarray, columns: list[int]) -> np.ndarray:
    """[candidates, columns]: for each of `columns`, the synthetic row that agrees with the candidate in the most
    others."""
    found = []
    for part in np.array_split(candidates, 1 + len(candidates) * len(synthetic) // 2**22):
        agreements = np.zeros((len(part), len(synthetic)), np.int16)
        for own, theirs in zip(part.T, synthetic.T, strict=True):
            agreements += own[:, None] == theirs
        found.append(np.stack([(agreements - (part[:, [one]] == synthetic[:, one])).argmax(1) for one in columns], 1))
    return np.concatenate(found)
