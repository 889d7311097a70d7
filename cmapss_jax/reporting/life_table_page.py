"""The exploration page of a life table: its Weibull fit, and a probability plot against the Kaplan-Meier estimate."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from cmapss_jax.data.fleet import Fleet
from cmapss_jax.data.schema import DataSchema, format_table_schema
from cmapss_jax.errors import escape_control_characters
from cmapss_jax.preprocess.labels import subsample_indices
from cmapss_jax.reporting import plotting
from cmapss_jax.reporting.formatting import TimeUnit, format_count, infer_time_unit
from cmapss_jax.reporting.page import embed_figures, get_data_name, write_page
from cmapss_jax.rul import weibull_model
from cmapss_jax.rul.base import MIN_FAILURE_COUNT
from cmapss_jax.rul.lifetimes import fit_lifetime_regression
from cmapss_jax.survival.kaplan_meier import KaplanMeierEstimate, turnbull_estimator
from cmapss_jax.survival.weibull import WeibullRegression

_MAX_POINT_COUNT = 400
_PERCENT_TICKS = np.array([0.0001, 0.001, 0.01, 0.1, 1, 2, 5, 10, 20, 50, 90, 99, 99.9])


def write_life_table_page(fleet: Fleet, schema: DataSchema, out: str | Path) -> Path:
    """Writes the exploration page of a life table to `out`, and returns its path."""
    return write_page(
        "life_table.html",
        out,
        title=f"Data: {get_data_name(fleet)}",
        data_name=get_data_name(fleet),
        summary=f"A life table of {len(fleet.units):,} units, of which {fleet.event_observed.sum():,} failed.",
        findings=_format_findings(fleet, schema),
        figures=embed_figures(make_probability_plots(fleet, schema)),
    )


def _format_findings(fleet: Fleet, schema: DataSchema) -> dict[str, list[str]]:
    time_unit = infer_time_unit(fleet, schema.cycle)
    encoder = weibull_model.fit_covariate_encoder(fleet)
    sentences = [
        f"A Weibull fit needs {MIN_FAILURE_COUNT} failures at several ages, and more failures than covariates. "
        "If units did fail, say so with --failed_column or --run_to_failure."
    ]
    if regression := _fit_regression(fleet, encoder.encode_units(fleet)):
        sentences = list(map(time_unit.convert_text, weibull_model.format_parameters(regression, encoder)))
    observations = [escape_control_characters(f"Columns: {format_table_schema(schema.tables['data'])}.")]
    if interval_count := int(np.count_nonzero(fleet.failure_interval)):
        observations.append(f"Known only to lie between two inspections: {format_count(interval_count, 'failure')}.")
    if fleet.has_outcomes and (entry_count := int(np.count_nonzero(fleet.entry_ages))):
        observations.append(f"First observed in mid-life (delayed entry): {format_count(entry_count, 'unit')}.")
    observations += [
        escape_control_characters(f"Left out ({reason}): {name}.") for name, reason in schema.excluded_columns.items()
    ]
    return {"Weibull fit": sentences, "What training will use and leave out": observations}


def _fit_regression(fleet: Fleet, covariates: np.ndarray) -> WeibullRegression | None:
    if fleet.event_observed.sum() < MIN_FAILURE_COUNT:
        return None
    regression = fit_lifetime_regression(fleet, covariates)
    return regression if weibull_model.is_identified(regression) else None


def make_probability_plots(fleet: Fleet, schema: DataSchema) -> dict[str, Figure]:
    """Returns the probability plot of all units and, if there are covariates, of ages adjusted to their means."""
    time_unit = infer_time_unit(fleet, schema.cycle)
    covariates, figures = weibull_model.fit_covariate_encoder(fleet).encode_units(fleet), {}
    variants = {"probability_plot": ("Weibull probability plot", covariates[:, :0], "This fit ignores any covariates.")}
    if covariates.size:
        note = "Each unit's age is scaled by the regression to that of a unit with the mean covariates."
        variants["adjusted_probability_plot"] = "Probability plot at the mean covariates", covariates, note
    for name, (title, columns, note) in variants.items():
        if regression := _fit_regression(fleet, columns):
            factors = np.exp(-columns @ regression.parameters[2:])
            bounds = (fleet.durations - fleet.failure_interval) * factors, fleet.durations * factors
            estimate = turnbull_estimator(*bounds, fleet.event_observed, fleet.entry_ages * factors)
            label = "Kaplan-Meier (Turnbull)" if fleet.failure_interval.any() else "Kaplan-Meier"
            figures[name] = plot_weibull_probability(regression, estimate, label, title, note, time_unit)
    return figures


def plot_weibull_probability(
    regression: WeibullRegression, estimate: KaplanMeierEstimate, label: str, title: str, note: str, time_unit: TimeUnit
) -> Figure:
    """Plots the failed fraction against age on axes that make a Weibull distribution a straight line."""
    caption = f"Points near the line support a Weibull distribution. A bend suggests a second failure mode. {note}"
    figure, axes = plotting.make_figure(title, f"Age ({time_unit.plural})", "Failed (%)", caption, size=(5, 4.2))
    is_plotted = (estimate.event_counts > 1e-3) & (estimate.times > 0) & (estimate.survival > 1e-9)
    indices = np.flatnonzero(is_plotted)[subsample_indices(int(is_plotted.sum()), _MAX_POINT_COUNT)]
    fractions = 1 - estimate.survival[indices]

    def transform(fractions: np.ndarray) -> np.ndarray:
        return np.log(-np.log1p(-fractions))

    scores = np.linspace(transform(fractions.min(initial=0.05)) - 0.3, transform(fractions.max(initial=0.7)) + 0.3, 60)
    covariates, confidence = np.zeros(len(regression.parameters) - 2), weibull_model.CONFIDENCE
    ages, lower, upper = np.transpose(
        [regression.estimate_life(covariates, level, confidence) for level in -np.expm1(-np.exp(scores))]
    )
    axes.plot(estimate.times[indices], transform(fractions), "o", markersize=3.5, color=plotting.ORANGE, label=label)
    axes.plot(ages, scores, color=plotting.BLUE, label=f"Weibull, shape {regression.shape:.3g}")
    axes.set_xscale("log")
    limits = axes.get_xlim()
    axes.fill_betweenx(
        scores, lower, upper, color=plotting.BLUE, alpha=0.2, linewidth=0, label=f"{confidence:.0%} bounds"
    )
    axes.set_yticks(transform(_PERCENT_TICKS / 100), [f"{percent:g}" for percent in _PERCENT_TICKS])
    axes.set(xlim=limits, ylim=scores[[0, -1]])
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5) if limits[1] < 300 * limits[0] else (1,)),
        major_formatter=FuncFormatter(lambda age, _: f"{age:,.10g}"),
        minor_formatter=NullFormatter(),
    )
    axes.grid(alpha=0.3)
    plotting.add_legend(axes)
    return figure
