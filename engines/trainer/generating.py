"""Generates an answer to each example of an evaluation set, on all ranks, and scores the answers."""

from collections.abc import Callable

from engines.backends.base import Backend
from engines.data.dataset import Data
from engines.objectives.generation.evaluation import Answer, Generation
from engines.objectives.generation.metrics import ScoredText


def generation_metrics(
    generation: Generation | None, backend: Backend, data: Data, between_steps: Callable[[], object]
) -> dict[str, float]:
    """Collective. Every rank gets the same metrics. `between_steps` may raise to end it early."""
    if generation is None:
        return {}
    world = backend.world
    with world.together():
        batches = generation.batches(backend.model, data)
    answers: list[Answer] = []
    backend.model.eval()
    with backend.generating() as in_lockstep:
        for by_rank in batches.rounds(world.size):
            if world.rank < len(by_rank):
                answers += batches.answer(by_rank[world.rank], world.device, in_lockstep=in_lockstep)
            elif in_lockstep:
                # The other ranks need this one's shards for each of their forward passes.
                batches.answer(by_rank[-1][-1:], world.device, in_lockstep=True)
            between_steps()
    in_order = sorted((answer for own in world.gather(answers) for answer in own), key=lambda answer: answer[0])
    _, texts, lengths = zip(*in_order, strict=True)
    scored = [ScoredText(*text) for text in texts]
    generation.latest_answers[:] = [text.prediction for text in scored]
    metrics = generation.metrics.of_corpus(scored)
    return metrics | {"gen_len": sum(lengths) / len(lengths), "gen_samples": len(lengths)}
