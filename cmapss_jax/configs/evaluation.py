"""Options for prediction, maintenance planning and benchmarks."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from cmapss_jax.configs.common import SCALED_DEFAULT_HELP
from cmapss_jax.errors import InputError
from cmapss_jax.settings import Settings, setting

_WORKERS_HELP = "Number of processes. Default: one per CPU core, or one on a GPU."
_HORIZON_HELP = f"p_fail is the probability of failure within this many cycles. {SCALED_DEFAULT_HELP.format(30)}"


@dataclasses.dataclass(frozen=True)
class HorizonsConfig(Settings):
    """The prediction horizons of `predict`, which accepts several."""

    horizon: float | tuple[float, ...] | None = setting(None, f"{_HORIZON_HELP} Separate several by commas.", 0, 1e9)


@dataclasses.dataclass(frozen=True)
class PlanningConfig(Settings):
    """Parameters of the prediction interval, the failure probability and the replacement policy."""

    coverage: float = setting(0.9, "Nominal coverage of the prediction interval.", 0.01, 0.999)
    horizon: float | None = setting(None, _HORIZON_HELP, 0, 1e9)
    rul_cap: float | None = setting(None, "Predict min(RUL, rul_cap).", 1e-9, 1e9)
    failure_cost: float = setting(5, "Cost of a failure relative to a planned replacement.", 1, 1e6)
    decision_interval: float | None = setting(
        None,
        f"Cycles between replacement opportunities. {SCALED_DEFAULT_HELP.format(10)} With dates, it is at most the "
        "whole days between readings.",
        1e-9,
        1e9,
    )

    def resolve_defaults(self, model: Any) -> Self:
        """Returns this config with an unset `horizon` or `decision_interval` taken from a RUL model or detector."""
        if model.kind == "life":
            horizon, decision_interval = model.lifetimes.spans.horizon, model.lifetimes.spans.decision_interval
        else:
            horizon = decision_interval = model.warning_horizon
        return dataclasses.replace(
            self,
            horizon=horizon if self.horizon is None else self.horizon,
            decision_interval=self.decision_interval or decision_interval,
        )

    def resolve_common_horizon(self, models: Iterable[Any]) -> Self:
        """Returns this config with an unset `horizon` replaced by the shortest default of `models`."""
        return dataclasses.replace(self, horizon=min(self.resolve_defaults(model).horizon or 0 for model in models))


@dataclasses.dataclass(frozen=True)
class BacktestConfig(Settings):
    """The schedule of a backtest's trainings."""

    start: str | None = setting(None, "The date from which the advice is followed. Required for dated records.")
    retrain_interval: float | None = setting(
        None, "Days between trainings. Default: train once, at --start.", 1e-3, 1e9
    )
    workers: int | None = setting(None, _WORKERS_HELP, 1, 1024)


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(Settings):
    """The evaluation protocol of a benchmark."""

    judge: str = setting(
        "folds",
        "Evaluate by cross-validation over units, on one validation fold, or on the dataset's test units.",
        choices=("folds", "validation", "test"),
    )
    folds: int = setting(5, "Number of cross-validation folds.", 2, 1000)
    rul_cap: float | None = setting(None, f"Cap on the evaluated RUL. {SCALED_DEFAULT_HELP.format(125)}", 1e-9, 1e9)
    horizon: float | None = setting(None, f"Horizon of the Brier score. {SCALED_DEFAULT_HELP.format(30)}", 0, 1e9)


@dataclasses.dataclass(frozen=True)
class ParallelConfig(Settings):
    """The distribution of a benchmark's trials over processes and hosts."""

    workers: int | None = setting(None, _WORKERS_HELP, 1, 1024)
    hosts: int = setting(1, "Number of hosts that divide the trials and use the same --cache.", 1, 10_000)
    host: int = setting(0, "Zero-based index of this host.", 0, 10_000)
    minutes: float | None = setting(None, "Approximate timeout, after which the finished trials are reported.", 0, 1e9)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.host >= self.hosts:
            raise InputError(
                f"--host={self.host} is out of range: with --hosts={self.hosts} it is 0 to {self.hosts - 1}."
            )
