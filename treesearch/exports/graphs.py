"""GraphML and DOT. They are written out here because networkx's writers hold the whole graph in memory."""

import re
from collections.abc import Iterator
from xml.sax.saxutils import escape, quoteattr

from treesearch.display import score
from treesearch.lineage.tree_reader import TreeCopy
from treesearch.models.formatting import action_text, label

_ATTRIBUTES = {
    **dict.fromkeys(("label", "action", "state", "terminal"), "string"),
    **dict.fromkeys(("depth", "visits", "leaves", "stored", "exit_code"), "long"),
    **dict.fromkeys(("reward", "value", "mean_reward", "created"), "double"),
    "pinned": "boolean",
}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")


def graphml(copy: TreeCopy) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
    for name, kind in _ATTRIBUTES.items():
        yield f'<key id="{name}" for="node" attr.name="{name}" attr.type="{kind}"/>\n'
    yield '<key id="kind" for="edge" attr.name="kind" attr.type="string"/>\n'
    yield '<key id="name" for="graph" attr.name="name" attr.type="string"/>\n'
    yield f'<graph edgedefault="directed">{_data("name", copy.tree.name)}\n'
    for node in copy.nodes():
        values = dict(node) | {
            "label": label(node.action),
            "action": action_text(node.action),
            "stored": node.size.stored,
            "exit_code": node.observation and node.observation.exit_code,
            "pinned": str(node.pinned).lower(),
        }
        data = "".join(_data(name, values[name]) for name in _ATTRIBUTES if values[name] not in (None, ""))
        yield f"<node id={_xml_id(node.id)}>{data}</node>\n"
    for source, target, kind in copy.edges():
        yield f"<edge source={_xml_id(source)} target={_xml_id(target)}>{_data('kind', kind)}</edge>\n"
    yield "</graph>\n</graphml>\n"


def dot(copy: TreeCopy) -> Iterator[str]:
    yield f'digraph {_quoted(copy.tree.name)} {{\nrankdir=LR\nnode [shape=box, fontname="monospace"]\n'
    for node in copy.nodes():
        text = label(node.action)[:60] or ("checkpoint" if node.parent else "root")
        text += "" if node.reward is None else f"\nreward {score(node.reward)}"
        looks = {
            "style=dotted": node.state != "ready",
            "color=red": node.observation and node.observation.exit_code,
            "peripheries=2": node.terminal,
            "penwidth=3": node.id == copy.tree.best,
        }
        yield f"{_quoted(node.id)} [{', '.join([f'label={_quoted(text)}', *filter(looks.get, looks)])}]\n"
    for source, target, kind in copy.edges():
        yield f"{_quoted(source)} -> {_quoted(target)}{' [style=dashed, constraint=false]' * (kind == 'link')}\n"
    yield "}\n"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _data(name: str, value: object) -> str:
    return f'<data key="{name}">{escape(_printable(str(value)))}</data>'


def _xml_id(node: str) -> str:
    return quoteattr(_printable(node))


def _quoted(text: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"}  # Graphviz reads entities in labels.
    return f'"{_printable(text).translate(str.maketrans(escapes))}"'
