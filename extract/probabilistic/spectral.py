"""Spectral learning of a weighted automaton, and its conversion to a hidden Markov model (HMM).

The input is the `Spectrum`: the singular value decomposition of a language model's Hankel matrix, which gives each
prefix a vector of *coordinates*. Least squares on those gives a weighted automaton of the chosen rank, whose entries
may be negative. We then search for a change of basis that makes them non-negative, which gives an HMM, and fine-tune
the HMM on a corpus sampled from the model. The HMM is preferred if it fits about as well.

The fit is measured by the mean *gap*: the total variation distance between the machine's next-symbol probabilities and
the model's, averaged over the prefixes of the corpus. The *tolerance* is the gap that the user accepts as agreement.
*Work* is the budget's unit, about one multiplication.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from cachestate.automata.machine import Weighted
from cachestate.automata.processes.weighted import BeliefFilter  # predicts next symbols with a weighted automaton
from cachestate.extractor.probabilistic.corpus import Corpus
from cachestate.extractor.probabilistic.hankel import FLOOR, Spectrum
from cachestate.util.arrays import FloatArray
from cachestate.util.budget import Budget, OutOfTime
from cachestate.util.errors import Error
from cachestate.util.thread_pools import torch_on_one_thread

# An HMM is accepted if its mean gap is at most GAP_FACTOR * the weighted automaton's + GAP_SLACK * the tolerance.
GAP_FACTOR, GAP_SLACK = 1.1, 1e-3
STARTS = 6  # starting points of the search for a basis, which has local minima
# The search starts from the corners of a simplex among the prefixes' coordinates. A prefix is not used as a corner if
# the probability of its last symbol is below both this and 1 / alphabet size: the model is unreliable after those.
MIN_CORNER_PROBABILITY = 0.05
BASIS_STEPS, TUNING_STEPS = 1000, 200  # the most L-BFGS iterations, in the search for a basis and in fine-tuning
TUNING_WORDS, TUNING_LENGTH = 600, 16  # fine-tuning uses this many distinct words, cut to this length
SMOOTHING = 1e-4  # spread over each state's transitions before fine-tuning, because an entry at 0 has no gradient
TINY = 1e-300  # prevents division by 0
WORK_PER_CALL, WORK_PER_STEP, WORK_PER_PRODUCT = 1e7, 5e6, 20  # per gradient, per position, and per multiplication

Parameters = tuple[np.ndarray, np.ndarray]  # initial [state] and matrices [symbol, state, state]


def fit_weighted_automaton(
    alphabet: Sequence[str],
    spectrum: Spectrum,
    rank: int,
    corpus: Corpus,
    tolerance: float,
    budget: Budget,
    rng: np.random.Generator,
) -> Weighted | None:
    """Return an HMM with `rank` states if one fits about as well as the weighted automaton, and else that automaton.

    If the weighted automaton gives words negative probabilities, it is invalid and any HMM is preferred. The result is
    then None if the budget ends before one is found.
    """
    spectral = _spectral(spectrum, rank)
    best, max_gap = None, np.inf
    with suppress(Error):  # `Weighted` refuses an automaton that gives negative probabilities
        best = Weighted(alphabet, *spectral, np.eye(rank)[0])  # the last argument is the final vector
        max_gap = GAP_FACTOR * corpus.gaps(BeliefFilter(best)).mean() + GAP_SLACK * tolerance
    with suppress(OutOfTime), torch_on_one_thread():
        for start in _initial_hmms(spectrum, spectral, budget, rng):
            hmm = Weighted(alphabet, *start, np.ones(rank))
            if corpus.gaps(BeliefFilter(hmm)).mean() > GAP_SLACK * tolerance:
                hmm = Weighted(alphabet, *_fine_tuned(start, corpus, budget), np.ones(rank))
            if corpus.gaps(BeliefFilter(hmm)).mean() <= max_gap:
                return hmm
    return best


def _spectral(spectrum: Spectrum, rank: int) -> Parameters:
    """Solve x(u) M[a] = p(a | u) x(u a) for the matrices by weighted least squares, and find the initial vector.

    Here x(u) is the coordinates of prefix u, which are `spectrum.before`, x(u a) is `spectrum.after`, and p is
    `spectrum.probabilities`. Prefixes are weighted by how often they were drawn. The first coordinate is always 1, so
    the final vector is the first unit vector. The others measure the difference from the mean over all prefixes.
    """
    roots = np.sqrt(spectrum.weights)[:, None]
    targets = spectrum.probabilities[..., None] * spectrum.after[..., :rank]
    solved = np.linalg.lstsq(roots * spectrum.before[:, :rank], roots * targets.reshape(len(roots), -1))[0]
    matrices = solved.reshape(rank, -1, rank).transpose(1, 0, 2)
    if spectrum.has_empty_word:  # the model makes a prediction after the empty word, and `spectrum.first` holds its x
        return spectrum.first[0, :rank], matrices

    # The model predicts nothing after the empty word, and `spectrum.first` holds x(a) for each symbol a. Each M[a] must
    # map the initial vector to a multiple of x(a). Among such vectors, a ridge penalty selects the nearest to the mean.
    residuals = np.hstack(matrices - matrices[..., :1] * spectrum.first[:, None, :rank])  # [coordinate, equation]
    # `spectrum.values` are the singular values, and those below `FLOOR` are rounding errors.
    ridge = max(spectrum.values[rank], FLOOR**0.5) * np.eye(rank - 1)
    rest = np.linalg.lstsq(np.vstack([residuals[1:].T, ridge]), np.append(-residuals[0], np.zeros(rank - 1)))[0]
    return np.append(1, rest), matrices


def _initial_hmms(
    spectrum: Spectrum, spectral: Parameters, budget: Budget, rng: np.random.Generator
) -> Iterator[Parameters]:
    """Yield HMMs, each from a basis that minimises the automaton's negative entries, with those clipped to 0."""
    rank = len(spectral[0])
    is_reliable = spectrum.probabilities >= min(MIN_CORNER_PROBABILITY, 1 / spectrum.probabilities.shape[1])
    points = spectrum.after[is_reliable][:, :rank]
    scale = np.append(1, spectrum.values[1:rank])  # dividing by the singular values whitens the coordinates
    initial, matrices = map(torch.from_numpy, (spectral[0] / scale, spectral[1] * scale[:, None] / scale))
    corners = _corners(points / scale)

    def in_basis(free: Tensor) -> tuple[Tensor, Tensor]:
        """Return the initial vector and the matrices in the basis whose later columns are `free`."""
        basis = torch.cat([free.new_ones(rank, 1), free], 1)  # rows start with 1, so the final vector is all 1
        inverse = torch.linalg.inv_ex(basis)[0]
        return initial @ inverse, basis @ matrices @ inverse

    def negativity(free: Tensor) -> Tensor:
        return torch.stack([part.clamp(max=0).square().sum() for part in in_basis(free)]).sum()

    for attempt in range(STARTS):
        free = corners[:, 1:] + attempt / STARTS * rng.standard_normal((rank, rank - 1))
        work = WORK_PER_CALL + WORK_PER_PRODUCT * matrices.numel() * rank
        free = _minimised(negativity, free, BASIS_STEPS, work, budget) if rank > 1 else free
        start, moves = (
            part.nan_to_num(0, 0, 0).clamp(min=0).numpy() + TINY for part in in_basis(torch.from_numpy(free))
        )
        yield start / start.sum(), moves / moves.sum((0, 2), keepdims=True)


def _corners(points: FloatArray) -> FloatArray:
    """Return the corners [corner, coordinate] of a large simplex among the points, by successive projection.

    Each corner is the point furthest from the span of the earlier ones.
    """
    remainders, chosen = points.copy(), []
    for _ in range(points.shape[1]):
        chosen.append(int(np.square(remainders).sum(1).argmax()))
        direction = remainders[chosen[-1]] / (np.linalg.norm(remainders[chosen[-1]]) + TINY)
        remainders -= np.outer(remainders @ direction, direction)
    return points[chosen]


def _fine_tuned(start: Parameters, corpus: Corpus, budget: Budget) -> Parameters:
    """Fine-tune an HMM to minimise its KL divergence from the model on the corpus.

    The entries are parametrised as squares, so they can reach 0 but never become negative.
    """
    words, rows, counts = np.unique(corpus.words[:, :TUNING_LENGTH], axis=0, return_index=True, return_counts=True)
    kept = np.argsort(rows)[:TUNING_WORDS]
    start_initial, start_matrices = start
    symbols, (symbol_count, rank, _) = torch.from_numpy(words[kept]).long(), start_matrices.shape
    shares = counts[kept] / counts[kept].sum() / (words.shape[1] + 1)
    # `corpus.probabilities` [word, prefix length, symbol] holds the model's next-symbol probabilities.
    targets = torch.from_numpy(corpus.probabilities[rows[kept], : words.shape[1] + 1] * shares[:, None, None])
    word_indices = torch.arange(len(kept))

    def hmm_of(roots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the initial vector and the matrices, given the square roots of their unnormalised entries."""
        initial, matrices = roots[:rank].square() + TINY, roots[rank:].view(symbol_count, rank, rank).square() + TINY
        return initial / initial.sum(), matrices / matrices.sum((0, 2), keepdim=True)

    def cross_entropy(roots: Tensor) -> Tensor:
        initial, matrices = hmm_of(roots)
        beliefs, moves = [initial.expand(len(kept), -1)], matrices.transpose(0, 1).flatten(1)
        for column in symbols.T:
            moved = (beliefs[-1] @ moves).view(-1, symbol_count, rank)[word_indices, column]
            beliefs.append(moved / moved.sum(1, keepdim=True))
        probabilities = torch.stack(beliefs, 1) @ matrices.sum(2).T
        # `corpus.shortest` is the first prefix length, 0 or 1, at which the model makes a prediction.
        return -(targets * probabilities.log())[:, corpus.shortest :].sum()

    roots = np.sqrt(np.append(start_initial + SMOOTHING / rank, start_matrices + SMOOTHING / (rank * symbol_count)))
    work = WORK_PER_CALL + words.shape[1] * (WORK_PER_STEP + WORK_PER_PRODUCT * len(kept) * start_matrices.size)
    initial, matrices = hmm_of(torch.from_numpy(_minimised(cross_entropy, roots, TUNING_STEPS, work, budget)))
    return initial.numpy(), matrices.numpy()


def _minimised(
    loss: Callable[[Tensor], Tensor], start: FloatArray, steps: int, work: float, budget: Budget
) -> FloatArray:
    """Minimise `loss` by L-BFGS, charging `work` per gradient. Raises `OutOfTime` if the budget is already spent."""
    from scipy.optimize import minimize  # slow to import, and most runs do not need it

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
    result = minimize(with_gradient, start.ravel(), jac=True, method="L-BFGS-B", callback=stop_in_time, options=limits)
    return result.x.reshape(start.shape)
