"""Rendering report.html, a self-contained file without scripts."""

from collections.abc import Mapping

import jinja2
from pydantic import validate_call

from captionry.metrics.caption_statistics import LABELS
from captionry.report import charts, formatting
from captionry.report.gallery import Thumbnail
from captionry.report.schema import Report
from captionry.text.lexicon import describe_lexicon


@validate_call
def render_page(report: Report, thumbnails: Mapping[str, Thumbnail]) -> str:
    """Return the HTML. `report` may also be a plain dict. `thumbnails` is keyed by image name, and may omit images."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("captionry.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["x100"] = lambda value: f"{100 * value:.1f}"
    environment.filters["format_as"] = format
    environment.filters["phase_title"] = formatting.get_phase_title
    overlays = [thumbnail.attention for thumbnail in thumbnails.values() if thumbnail.attention]
    return environment.get_template("page.html").render(
        dict(report),
        labels=LABELS,
        charts=charts,
        formatting=formatting,
        selection_text=formatting.describe_selection(report),
        lexicon_text=describe_lexicon(report.vocabulary),
        thumbnails=thumbnails,
        has_attention=bool(overlays),
        max_word_count=max((len(overlay.by_word) for overlay in overlays), default=0),
    )
