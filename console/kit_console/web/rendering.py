"""Creates the Jinja environment. Values are escaped automatically."""

import hashlib
from pathlib import Path

from jinja2 import Environment, PackageLoader

from kit_console.web import charts
from kit_console.web.filters import TEMPLATE_FILTERS
from kit_console.web.urls import UrlBuilder

STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_template_environment(urls: UrlBuilder) -> Environment:
    """Create the environment for the console or, if `urls.is_offline`, for a report."""
    environment = Environment(
        loader=PackageLoader("kit_console.web"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        enable_async=urls.is_offline,  # a report streams its transcripts from the database
    )
    environment.globals.update(
        urls=urls,
        static_version=_compute_static_version(),
        compute_flow_graph_layout=charts.compute_flow_graph_layout,
        max_series_count=charts.MAX_CHART_SERIES_COUNT,
    )
    environment.filters.update(TEMPLATE_FILTERS)
    return environment


def _compute_static_version() -> str:
    """Return a digest of the static files, which invalidates browser caches when one changes."""
    contents = b"".join(path.read_bytes() for path in sorted(STATIC_DIRECTORY.iterdir()))
    return hashlib.sha256(contents).hexdigest()[:10]
