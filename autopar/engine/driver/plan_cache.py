"""The plan cache: a running job's plans on disk, so that the next run needn't search."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..ir.graph import Graph
from ..ir.primitive import Opaque
from ..options import Options
from ..runtime import fingerprints
from ..util.disk_cache import PREFIX, cached


def cached_choices(search: Callable[[], Any], graph: Graph, options: Options, *more: Any) -> Any:
    """The plain data that `search` gives. `more` is whatever else it depends on."""
    facts = (
        _engine_digest(),
        fingerprints.of_nodes(graph),
        _what_the_planner_also_sees(graph),
        options._replace(cluster=None, load_from=None, save_to=None),
        more,
    )
    name = f"{PREFIX}{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    return json.loads(cached(name, lambda: json.dumps(search()).encode(), folder="plans"))


def _what_the_planner_also_sees(graph: Graph) -> list[Any]:
    """The part of the key beyond the nodes: names, tags, which nodes make up one op, and custom ops' factors."""
    calls: dict[int, int] = {}
    return [value.name for value in graph.state] + [
        (
            node.origin.cells,
            node.origin.op,
            repr(replace(node.tags, call=calls.setdefault(node.tags.call, len(calls)))),
            repr(node.primitive.factors(*node.input_types)) if isinstance(node.primitive, Opaque) else "",
        )
        for node in graph.nodes
    ]


@functools.cache
def _engine_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
