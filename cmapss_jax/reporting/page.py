"""Rendering of a template, with its tables and figures, as one self-contained HTML file."""

import base64
import dataclasses
import datetime
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.io.atomic import atomic_write
from cmapss_jax.reporting.formatting import format_number

_MAX_INLINE_WIDTH_INCHES = 7  # a wider figure spans a whole row of the gallery


@dataclasses.dataclass(frozen=True)
class TableColumn:
    """One formatted column of an HTML table."""

    label: str
    texts: Sequence[str]
    css_classes: str = ""
    subheading: str = ""
    sort_keys: Iterable[float] | None = None  # None sorts by `texts`

    def get_cells(self) -> list[tuple[str, str | None]]:
        """Returns the text and the sort key, if any, of each cell."""
        if self.sort_keys is None:
            return [(text, None) for text in self.texts]
        return [(text, f"{key:.7g}" if text else None) for text, key in zip(self.texts, self.sort_keys)]


def get_data_name(fleet: Fleet) -> str:
    """Returns the data's file name. Its directory is omitted, because pages are shared."""
    return escape_control_characters(Path(fleet.source).name)


def embed_figures(figures: Mapping[str, Figure]) -> list[dict[str, object]]:
    """Converts figures to the input of the `gallery` macro. A figure's label is its caption."""
    return [
        {
            "name": name,
            "title": figure.get_suptitle() or figure.axes[0].get_title("left"),
            "caption": figure.get_label(),
            "is_wide": figure.get_figwidth() > _MAX_INLINE_WIDTH_INCHES,
            "data_url": "data:image/svg+xml;base64," + base64.b64encode(_render_svg(figure)).decode(),
        }
        for name, figure in figures.items()
    ]


def _render_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    # Text elements are smaller than paths, and let the browser supply glyphs that matplotlib's font lacks.
    svg_params = {"svg.fonttype": "none", "svg.hashsalt": "cmapss_jax"}
    with matplotlib.style.context(["default", svg_params]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return buffer.getvalue()


def write_page(template_name: str, output_path: str | Path, **context: object) -> Path:
    """Renders a template with `context` and today's date, writes it atomically, and returns `output_path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cmapss_jax.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = format_number
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    html = environment.get_template(template_name).render(today=datetime.date.today(), **context)
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    return Path(output_path)
