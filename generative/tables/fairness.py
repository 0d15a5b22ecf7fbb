"""Demographic parity as a penalty on a fitted mixture. It reads no record, and costs no privacy.

Equal shares of the label in each group don't make a classifier fair: it learns from the other columns, which differ by
group. So each class's distribution is tilted, under a penalty on how unequally the best classifier of the synthetic
rows would guess each class across the groups of the model's own rows.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import softmax

from generative.tables.mixture import Mixture

MOST_CLASSES = 12  # as each one gets its own copy of every component
_ROWS, _STEPS = 20_000, 150
_DISPARITY, _DISTORTION = 2.0, 0.05  # the penalties' weights, against the classifier's log loss
_SOFTNESS = 0.3  # of a guess, in logits


def decoupled(mixture: Mixture, label: int, group: int, shares: np.ndarray, seed: int) -> Mixture:
    """`label` and `group` are variables, and `shares` says how often each pair of their bins will be drawn."""
    if len(shares) > MOST_CLASSES:
        return mixture
    tilts, copies = np.exp(_tilts(mixture, label, group, shares, seed)), []
    for own, tilt in enumerate(tilts.T):
        parts = Mixture(mixture.weights, mixture.chances * tilt, mixture.widths).parts
        parts[label] = parts[label] * (np.arange(len(shares)) == own)
        masses = [part.sum(1, keepdims=True) for part in parts]
        chances = np.hstack([part / mass for part, mass in zip(parts, masses, strict=True)])
        copies.append((np.log(mixture.weights) + np.log(masses).sum(0)[:, 0], chances))
    logs, chances = (np.concatenate(one).astype(np.float32) for one in zip(*copies, strict=True))
    return Mixture(softmax(logs), chances, mixture.widths)


@torch.enable_grad()
def _tilts(mixture: Mixture, label: int, group: int, shares: np.ndarray, seed: int) -> np.ndarray:
    """[bins of all variables, classes]: the logarithm of the factor on each bin, in each class."""
    random, others = np.random.default_rng(seed), [one for one in range(len(mixture.widths)) if one != label]
    components = random.choice(len(mixture.weights), _ROWS, p=softmax(np.log(mixture.weights.astype(float))))
    codes = {one: (mixture.parts[one].cumsum(1)[components, :-1] < random.random((_ROWS, 1))).sum(1) for one in others}
    logs = np.log(mixture.weights) + sum(np.log(mixture.parts[one]).T[codes[one]] for one in others)
    truth = torch.from_numpy(softmax(logs, 1) @ mixture.parts[label]).float().clamp(min=1e-6)
    places = torch.from_numpy(np.stack([codes[one] + mixture.widths[:one].sum() for one in others], 1))
    members = F.one_hot(torch.from_numpy(codes[group]), shares.shape[1]).float()
    means = (members / members.sum(0).clamp(min=1)).T  # over each group's rows
    wanted = torch.from_numpy(shares / shares.sum(0).clip(1e-12)).float().T.clamp(min=1e-6)
    is_drawn = torch.from_numpy(shares.sum(0) > 0) & (members.sum(0) > 0)
    tilts = torch.zeros(int(mixture.widths.sum()), len(shares), requires_grad=True)
    optimizer = torch.optim.Adam([tilts], 0.05)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = 0.05 * min(1, 2.05 - 2 * step / _STEPS)
        masses = truth * F.embedding_bag(places, tilts, mode="sum").clamp(-20, 20).exp()
        masses = masses * (members @ (wanted / (means @ masses).clamp(min=1e-12)))
        guesses = (means @ (masses.log() / _SOFTNESS).softmax(1))[is_drawn]
        weights = masses.sum(1)
        loss = -(truth * (masses / weights[:, None]).log()).sum(1).mean() + 1e-4 * tilts.square().sum()
        loss = loss + _DISPARITY * 2 * (guesses - guesses.mean(0)).square().sum() / max(len(guesses), 2)
        loss = loss + _DISTORTION * (means @ (weights * weights.log()))[is_drawn].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return tilts.detach().double().numpy()
