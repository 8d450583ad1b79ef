"""What each source of a mixture or a stream contributes to a run: its examples, its tokens and its repeats."""

from collections.abc import Iterator, Mapping
from typing import Any

from engines.data.dataset import total_tokens
from engines.data.mixture import Mixture

Sources = dict[str, dict[str, Any]]
"""By name: the `share` of the examples, the `examples` and `tokens` that are trained on, and the `epochs` that those
make of the source. `size` and `size_tokens` are the source's own. What is not known is left out."""

SOURCES_KEY = "train_sources"
"""Of the sources so far in run.json, and at the end in all_results.json."""


def planned_sources(mixture: Mixture, examples: int) -> Sources:
    """The sources of a run that trains on so many examples. Its tokens are estimated from the mean lengths."""
    sources = {}
    parts = zip(mixture.sources.items(), mixture.shares, mixture.interleaving.counts(examples), strict=True)
    for (name, dataset), share, count in parts:
        epochs = count / len(dataset)
        sources[name] = {"share": share, "size": len(dataset), "examples": count, "epochs": epochs}
        if (tokens := total_tokens(dataset)) is not None:
            sources[name] |= {"size_tokens": tokens, "tokens": round(tokens * epochs)}
    return sources


def describe_sources(sources: Mapping[str, Mapping[str, Any]], *, is_planned: bool = False) -> Iterator[str]:
    """Yield a line for each source."""
    for name, source in sources.items():
        line = f"{name}: {source['share']:.1%} of the examples"
        if "examples" in source:
            line += f", {source['examples']:,} in all"
        if source.get("tokens"):
            line += f", with {'about ' if is_planned else ''}{source['tokens']:,} tokens"
        if "size" in source:
            line += f"; {source['epochs']:,.2f} epochs of its {source['size']:,} example{'s' * (source['size'] != 1)}"
        elif "epochs" in source:
            line += f"; {source['epochs']:,.2f} epochs, counting finished shards"
        yield f"{line}."
