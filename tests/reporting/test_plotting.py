"""Labels, and the independence of pages and figures from the user's rcParams."""

import io

import matplotlib
import pytest
from support import SAVED_RUNS

import cmapss_jax
from cmapss_jax.reporting import plotting

# Matplotlib reads some of these when an artist is created, and others when it is drawn.
STYLE_PARAMS = {
    "text.usetex": True,
    "text.parse_math": False,
    "font.size": 30,
    "font.sans-serif": ["DejaVu Serif"],
    "axes.grid": True,
    "axes.unicode_minus": False,
    "lines.linewidth": 9,
    "xtick.labelcolor": "red",
    "path.simplify": False,
}
EXPORT_PARAMS = {"savefig.bbox": "tight", "savefig.facecolor": "black", "svg.image_inline": False, "svg.id": "user"}


def render_png(figure):
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=30)
    return buffer.getvalue()


def test_report_ignores_rc_params(load_saved_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = (load_saved_run("vae"), SAVED_RUNS / "input.csv", "report.html")
    expected = cmapss_jax.report(*arguments).read_bytes()
    assert b"image/svg+xml" in expected
    with matplotlib.rc_context(STYLE_PARAMS | EXPORT_PARAMS):
        assert cmapss_jax.report(*arguments, overwrite=True).read_bytes() == expected
        assert matplotlib.rcParams["text.usetex"]


def test_returned_figure_ignores_rc_params(load_saved_run):
    arguments = (load_saved_run("vae"), SAVED_RUNS / "input.csv", 3)
    expected = render_png(cmapss_jax.unit_figure(*arguments))
    with matplotlib.rc_context(STYLE_PARAMS):
        assert render_png(cmapss_jax.unit_figure(*arguments)) == expected


@pytest.mark.parametrize(("font_type", "marker"), [(3, b"/Type3"), (42, b"/CIDFontType2")])
def test_savefig_uses_export_params(font_type, marker):
    figure, buffer = plotting.StyledFigure(), io.BytesIO()
    figure.suptitle("title")
    with matplotlib.rc_context({"pdf.fonttype": font_type}):
        figure.savefig(buffer, format="pdf")
    assert marker in buffer.getvalue()


@pytest.mark.parametrize("suffix", ["", " of the spectrum, in g"])
def test_elided_labels_unique(suffix):
    names = [f"Vibration of the drive end bearing, horizontal, band {band}{suffix}" for band in (1, 2)]
    labels = plotting.format_unique_labels(names)
    assert labels[0] != labels[1] and max(map(len, labels)) <= 30
