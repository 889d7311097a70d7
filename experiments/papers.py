"""What the commands of both papers share: flags, cached computations, and the output directory."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from absl import flags
from matplotlib.figure import Figure

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.evaluation.trials import compute_code_fingerprint
from cmapss_jax.models.base import Model
from cmapss_jax.reporting import plotting
from experiments.common import WORK_DIRECTORY
from experiments.manual_tables import format_markdown

_QUICK_ENGINE_COUNT = 12
_QUICK_WARNING = (
    f"**Quick mode: a few of the experiments, on at most {_QUICK_ENGINE_COUNT} training engines. These values only "
    "show that the command works.**"
)

type NamedFigures = Iterable[tuple[str, Figure]]


def define_flags(paper_name: str) -> None:
    """Defines the flags of a paper's command."""
    flags.DEFINE_string("out", str(WORK_DIRECTORY / paper_name), "Directory of results.md, the tables and the figures.")
    flags.DEFINE_string("cache", str(WORK_DIRECTORY), "Directory of cached results, from which a command resumes.")
    flags.DEFINE_integer("seeds", 3, "Number of seeds. --quick uses one.", lower_bound=1)
    flags.DEFINE_bool("quick", False, "Run a few experiments on a few engines of FD001, to check the command.")


def select_quick_engines(fleet: Fleet) -> Fleet:
    """Returns the engines that quick mode uses."""
    return fleet.take_units(np.arange(len(fleet.units)) < _QUICK_ENGINE_COUNT)


def cache_results[**Params, Result](function: Callable[Params, Result], directory: Path) -> Callable[Params, Result]:
    """Wraps `function` to save each result in `directory`, and to reuse it while the code is unchanged."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    fingerprint = joblib.hash((compute_code_fingerprint(Model), sources))
    return joblib.Memory(directory.resolve() / f"calls_{fingerprint}", verbose=0).cache(function)


@plotting.use_default_style()
def save_figures(figures: NamedFigures, directory: Path, suffix: str = "png") -> list[str]:
    """Saves each figure under its name, and returns the file names. `figures` must be lazy to get the default style."""
    directory.mkdir(parents=True, exist_ok=True)
    file_names = []
    for name, figure in figures:
        file_names.append(f"{name}.{suffix}")
        figure.savefig(directory / file_names[-1], dpi=120)
    print(f"Wrote {len(file_names)} figures to {directory}")
    return file_names


def write_results_page(
    introduction: str, tables: Mapping[str, pd.DataFrame], figures: NamedFigures, directory: Path, quick: bool
) -> None:
    """Saves `figures`, and writes results.md with `tables` under their captions and the figures in numerical order."""
    file_names = sorted(save_figures(figures, directory), key=lambda name: (len(name), name))
    sections = [introduction, *[_QUICK_WARNING] * quick]
    sections += [f"## {caption}\n\n{format_markdown(table).strip()}" for caption, table in tables.items()]
    sections += [f"## {Path(name).stem.replace('figure_', 'Figure ')}\n\n![{name}]({name})" for name in file_names]
    (directory / "results.md").write_text("\n\n".join(sections) + "\n", "utf-8")
    print(f"Wrote {directory / 'results.md'}")
