"""A weighted automaton of a given rank, from the table; and a hidden Markov model in its place, if one fits as well."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from cachestate.automata.machine import Weighted
from cachestate.automata.processes.weighted import BeliefFilter
from cachestate.extractor.probabilistic.corpus import Corpus
from cachestate.extractor.probabilistic.hankel import FLOOR, Spectrum
from cachestate.util.arrays import FloatArray
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.errors import Error
from cachestate.util.thread_pools import torch_on_one_thread

AS_WELL, SLACK = 1.1, 1e-3  # a mean gap of up to that many times the other's, and that share of the tolerance more
STARTS = 6  # of the search for a hidden Markov model, which has local minima
CORNER_ODDS = 0.05  # a prefix that ends with a less likely symbol is no corner: the model hardly knows it
BASIS_STEPS, POLISHING_STEPS = 1000, 200
POLISHED_WORDS, POLISHED_LENGTH = 600, 16
LIFT = 1e-4  # of a row, spread over its entries before polishing, since an entry at 0 would stay there
TINY = 1e-300
WORK_PER_CALL, WORK_PER_STEP, WORK_PER_PRODUCT = 1e7, 5e6, 20  # of a gradient, and of each of its steps along the words

Parts = tuple[np.ndarray, np.ndarray]  # initial [state] and matrices [symbol, state, state]


def hidden_machine(
    alphabet: Sequence[str],
    spectrum: Spectrum,
    rank: int,
    corpus: Corpus,
    tolerance: float,
    budget: Budget,
    rng: np.random.Generator,
) -> Weighted | None:
    """None if the table gives words negative probabilities, and the budget ends before any other machine is found."""
    spectral = _spectral(spectrum, rank)
    best, enough = None, np.inf
    with suppress(Error):
        best = Weighted(alphabet, *spectral, np.eye(rank)[0])
        enough = AS_WELL * corpus.gaps(BeliefFilter(best)).mean() + SLACK * tolerance
    with suppress(OutOfTime), torch_on_one_thread():
        for start in _markov_starts(spectrum, spectral, budget, rng):
            markov = Weighted(alphabet, *start, np.ones(rank))
            if corpus.gaps(BeliefFilter(markov)).mean() > SLACK * tolerance:
                markov = Weighted(alphabet, *_polished(start, corpus, budget), np.ones(rank))
            if corpus.gaps(BeliefFilter(markov)).mean() <= enough:
                return markov
    return best


def _spectral(spectrum: Spectrum, rank: int) -> Parts:
    """Coordinates x move by x(u) M[a] = p(a | u) x(u a). Their first is 1, so the final vector picks that one."""
    roots = np.sqrt(spectrum.weights)[:, None]
    moved = spectrum.probabilities[..., None] * spectrum.after[..., :rank]
    solved = np.linalg.lstsq(roots * spectrum.before[:, :rank], roots * moved.reshape(len(roots), -1))[0]
    matrices = solved.reshape(rank, -1, rank).transpose(1, 0, 2)
    if spectrum.has_empty:
        return spectrum.first[0, :rank], matrices

    # Any start will do that each symbol takes to a multiple of its own coordinates. Of those, the nearest to the mean.
    misses = np.hstack(matrices - matrices[..., :1] * spectrum.first[:, None, :rank])  # [coordinate, equation]
    pull = max(spectrum.values[rank], FLOOR**0.5) * np.eye(rank - 1)
    rest = np.linalg.lstsq(np.vstack([misses[1:].T, pull]), np.append(-misses[0], np.zeros(rank - 1)))[0]
    return np.append(1, rest), matrices


def _markov_starts(spectrum: Spectrum, spectral: Parts, budget: Budget, rng: np.random.Generator) -> Iterator[Parts]:
    """The same machine in other bases, with as little as can be below 0, and that cut off."""
    rank = len(spectral[0])
    points = spectrum.after[spectrum.probabilities >= min(CORNER_ODDS, 1 / spectrum.probabilities.shape[1])][:, :rank]
    scale = np.append(1, spectrum.values[1:rank])
    initial, matrices = map(torch.from_numpy, (spectral[0] / scale, spectral[1] * scale[:, None] / scale))
    corners = _corners(points / scale)

    def in_basis(free: Tensor) -> tuple[Tensor, Tensor]:
        basis = torch.cat([free.new_ones(rank, 1), free], 1)  # each state is a belief, so the final vector is all 1
        inverse = torch.linalg.inv_ex(basis)[0]
        return initial @ inverse, basis @ matrices @ inverse

    def negative(free: Tensor) -> Tensor:
        return torch.stack([part.clamp(max=0).square().sum() for part in in_basis(free)]).sum()

    for attempt in range(STARTS):
        free = corners[:, 1:] + attempt / STARTS * rng.standard_normal((rank, rank - 1))
        work = WORK_PER_CALL + WORK_PER_PRODUCT * matrices.numel() * rank
        free = _least(negative, free, BASIS_STEPS, work, budget) if rank > 1 else free
        start, moves = (
            part.nan_to_num(0, 0, 0).clamp(min=0).numpy() + TINY for part in in_basis(torch.from_numpy(free))
        )
        yield start / start.sum(), moves / moves.sum((0, 2), keepdims=True)


def _corners(points: FloatArray) -> FloatArray:
    """[corner, coordinate] of a large simplex among them: each is the furthest from the span of those before."""
    left, chosen = points.copy(), []
    for _ in range(points.shape[1]):
        chosen.append(int(np.square(left).sum(1).argmax()))
        along = left[chosen[-1]] / (np.linalg.norm(left[chosen[-1]]) + TINY)
        left -= np.outer(left @ along, along)
    return points[chosen]


def _polished(start: Parts, corpus: Corpus, budget: Budget) -> Parts:
    """Towards the least KL divergence from the model. Entries are squares, so they reach 0 and never pass it."""
    words, rows, counts = np.unique(corpus.words[:, :POLISHED_LENGTH], axis=0, return_index=True, return_counts=True)
    kept = np.argsort(rows)[:POLISHED_WORDS]
    symbols, (alphabet, rank, _) = torch.from_numpy(words[kept]).long(), start[1].shape
    shares = counts[kept] / counts[kept].sum() / (words.shape[1] + 1)
    targets = torch.from_numpy(corpus.probabilities[rows[kept], : words.shape[1] + 1] * shares[:, None, None])
    every = torch.arange(len(kept))

    def parts(roots: Tensor) -> tuple[Tensor, Tensor]:
        initial, matrices = roots[:rank].square() + TINY, roots[rank:].view(alphabet, rank, rank).square() + TINY
        return initial / initial.sum(), matrices / matrices.sum((0, 2), keepdim=True)

    def cross_entropy(roots: Tensor) -> Tensor:
        initial, matrices = parts(roots)
        beliefs, moves = [initial.expand(len(kept), -1)], matrices.transpose(0, 1).flatten(1)
        for column in symbols.T:
            moved = (beliefs[-1] @ moves).view(-1, alphabet, rank)[every, column]
            beliefs.append(moved / moved.sum(1, keepdim=True))
        probabilities = torch.stack(beliefs, 1) @ matrices.sum(2).T
        return -(targets * probabilities.log())[:, corpus.shortest :].sum()

    roots = np.sqrt(np.append(start[0] + LIFT / rank, start[1] + LIFT / (rank * alphabet)))
    work = WORK_PER_CALL + words.shape[1] * (WORK_PER_STEP + WORK_PER_PRODUCT * len(kept) * start[1].size)
    initial, matrices = parts(torch.from_numpy(_least(cross_entropy, roots, POLISHING_STEPS, work, budget)))
    return initial.numpy(), matrices.numpy()


def _least(loss: Callable[[Tensor], Tensor], start: FloatArray, steps: int, work: float, budget: Budget) -> FloatArray:
    """By L-BFGS, where a gradient takes that much work. Raises `OutOfTime` if the budget had ended before."""

    def with_gradient(flat: FloatArray) -> tuple[float, FloatArray]:
        budget.spend(work)
        with torch.enable_grad():
            point = torch.tensor(flat.reshape(start.shape), requires_grad=True)
            (gradient,) = torch.autograd.grad(value := loss(point), point)
        return float(value.detach().nan_to_num(torch.inf)), gradient.nan_to_num(0, 0, 0).numpy().ravel()

    def stop_in_time(_: FloatArray) -> None:
        if budget.is_spent():
            raise StopIteration

    if budget.is_spent():
        raise OutOfTime
    limits = {"maxiter": steps, "ftol": 0, "gtol": 0}
    found = minimize(with_gradient, start.ravel(), jac=True, method="L-BFGS-B", callback=stop_in_time, options=limits)
    return found.x.reshape(start.shape)
