"""One search as a page that needs no other file."""

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from vllm_prism.search.report import SearchReport
from vllm_prism.viewer.lanes import read_lanes
from vllm_prism.viewer.tree import Tree

_SCRIPTS = ("text.js", "cards.js", "controls.js")


def render_page(question: str, report: SearchReport, control_tokens: Iterable[str] = ()) -> str:
    """The page of a report that has a trace. `control_tokens` are shown as a sign, not spelt out."""
    if not report.trace:
        raise ValueError("the report has no trace; search with trace=True")
    if "vote" not in report.trace[-1]:
        raise ValueError("the report's trace has no reasons; search again with its seed and trace=True")
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates = files(__package__) / "templates"
    script = "\n".join((templates / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    tree = Tree(report.trace, read_lanes(report))
    return environment.get_template("search.html").render(
        question=question,
        report=report,
        winner=report.candidates[report.winner],
        candidates={candidate.id: candidate for candidate in report.candidates},
        tree=tree,
        vote=report.trace[-1]["vote"],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        search={
            "report": report.to_dict(),
            "lanes": [lane.to_dict() for lane in tree.lanes],
            "x": tree.x,
            "controlTokens": list(control_tokens),
        },
    )
