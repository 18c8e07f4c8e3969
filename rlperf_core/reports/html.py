"""A document as one HTML file that needs no network."""

from collections.abc import Sequence
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from rlperf_core.document import Block, Heading, tone_of
from rlperf_core.reports.charts import data_uri


def render(blocks: Sequence[Block]) -> str:
    environment = Environment(
        loader=PackageLoader("rlperf_core.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    title = next((block.text for block in blocks if isinstance(block, Heading)), "rlperf")
    groups = [(kind.__name__, list(run)) for kind, run in groupby(blocks, key=type)]
    return environment.get_template("report.html").render(
        title=title, groups=groups, data_uri=data_uri, tone_of=tone_of
    )
