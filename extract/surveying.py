"""Which engine surveys a model: the cascade wherever it can be believed, and else the tree."""

from collections.abc import Iterator
from dataclasses import replace

from cachestate.automata.levelled.behaviour import Behaviour
from cachestate.base.budget import Budget
from cachestate.base.errors import notify
from cachestate.base.interrupts import ASKED
from cachestate.extractor.cascade.engine import Cascaded, has_few_words, obstacle, run_cascade
from cachestate.extractor.cascade.merging import LooksAhead, NoGaps
from cachestate.extractor.survey import Survey
from cachestate.extractor.tree.engine import Tree
from cachestate.question.fast.scout import Scout
from cachestate.question.options import Options
from cachestate.question.runner import Reference

CASCADE_SHARE = 0.8  # of --seconds. It covers the range or nothing else does; the rest is for the case that it fails.
SHORT_WORDS = 300_000  # show a core of a hundred states. Past them, words are held against it and not kept.
SHORT_SHARE = 0.3  # of the tree's, at most


def surveys(scout: Scout, options: Options, budget: Budget, tree_share: float) -> Iterator[Survey]:
    """The cascade's one survey; or the tree's of short words, and then, if it is asked for, one that goes deeper.

    The tree takes at most `tree_share` of what is left of the budget.
    """
    runner = scout.exact
    cascaded = Cascaded(None, None)
    hindrance = obstacle(runner) if isinstance(runner, Reference) else "no weights that can be read"
    if isinstance(runner, Reference) and options.engine != "tree" and hindrance is None:
        try:
            cascaded = run_cascade(runner, budget.part(CASCADE_SHARE), options.seed, options.certify)
            hindrance = "merges that could change a label"
            if scout.rounding and cascaded.survey and cascaded.survey.min_margin <= scout.rounding:
                cascaded, hindrance = Cascaded(None, cascaded.survey.behaviour), "rounding that could change a label"
        except NoGaps:
            hindrance = "caches that do not fall into clean classes"
        except LooksAhead:
            hindrance = "a head that looks ahead"

    survey = cascaded.survey
    if survey is None or (options.engine == "auto" and _found_nothing_to_merge(survey)):
        if options.engine == "cascade":
            notify(f"the cascade cannot follow a model with {hindrance}, so the tree engine tries words instead")
        if not runner.is_causal and runner.question.reads_last and isinstance(runner, Reference):
            notify(
                "this model's heads may look ahead, so it has no key-value cache: every word takes a forward pass of "
                "its own, and its label is the output at its last position (see --read-at)"
            )
        found = _from_tree(Tree(scout), options, budget, tree_share)
    else:
        found = iter([survey])
    for survey in found:
        if cascaded.proposal is not None and _extends(cascaded.proposal, survey.behaviour):
            survey = replace(survey, proposal=cascaded.proposal)
        yield replace(survey, stopped="interrupt") if survey.stopped and ASKED.is_set() else survey


def _from_tree(tree: Tree, options: Options, budget: Budget, share: float) -> Iterator[Survey]:
    reached = -1
    if options.fit != "exact":
        short = budget.part(SHORT_SHARE * share)
        yield (survey := tree.grow(short, SHORT_WORDS))
        if survey.stopped != "seconds":
            return
        reached, share = survey.length, (1 - SHORT_SHARE) * share
    if (survey := tree.grow(budget.part(share))).length > reached:
        yield survey


def _found_nothing_to_merge(survey: Survey) -> bool:
    return survey.stopped == "memory" and has_few_words(len(survey.behaviour.alphabet), survey.length)


def _extends(longer: Behaviour, behaviour: Behaviour) -> bool:
    return longer.length > behaviour.length and longer.truncated(behaviour.length).labels_alike(behaviour)
