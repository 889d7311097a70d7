"""Train a RUL model or a detector, and save it as a run directory."""

import dataclasses

from absl.flags import DEFINE_enum, FlagValues

import cmapss_jax
from cmapss_jax.cli import flags
from cmapss_jax.configs import anomaly, rul
from cmapss_jax.configs.common import SeedConfig
from cmapss_jax.configs.evaluation import PlanningConfig
from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.models.registry import MODELS, model_class
from cmapss_jax.settings import FieldSpec, Settings, get_field_specs


def define_flags(flag_values: FlagValues) -> None:
    flags.define_data_flags(flag_values, "training")
    flags.define_outcome_flags(flag_values)
    flags.define_string(flag_values, "out", "The run directory to create.", required=True)
    choices = f"{', '.join(MODELS)}, an installed model, or a custom model as package.module:Class"
    help = f"One of {choices}. With --help, lists the model's hyperparameters and defaults."
    flags.define_string(flag_values, "model", f"{help} Default: history, or for a life table weibull.")
    DEFINE_enum("preset", None, ["paper"], "Use the paper's hyperparameters.", flag_values=flag_values)
    flags.define_string(
        flag_values, "learn_from", "A source fleet, whose failures augment a RUL model's training data."
    )
    flags.define_bool(flag_values, "source_run_to_failure", "Every unit of the source fleet failed at its last row.")
    flags.define_fields(flag_values, SeedConfig)
    flags.define_string(flag_values, "tensorboard_dir", "A directory in which to log each epoch for TensorBoard.")
    flags.define_bool(flag_values, "resume", "Resume an interrupted run from its last checkpoint.")


def define_model_flags(flag_values: FlagValues, model_name: str | None, is_help_request: bool) -> None:
    """Defines a flag for each hyperparameter of the model that --model names."""
    if model_name is None or (model_name in MODELS and not is_help_request):
        specs = _merge_builtin_specs()  # needs no JAX import, so an invalid flag is reported immediately
    else:
        flags.configure_jax()  # before the import of a custom model, which may initialize the backend
        specs = get_field_specs(model_class(model_name).Config)
    for name, spec in specs.items():
        if name in flag_values:
            model = escape_control_characters(model_name)
            raise InputError(f"{model} has a config field {name}, which is also a flag of train. Rename the field.")
        flags.define_field(flag_values, name, spec, keep_default=False)


def _merge_builtin_specs() -> dict[str, FieldSpec]:
    """Returns the fields of all built-in models. A shared field gets the union of the ranges, and no default."""
    merged_specs: dict[str, FieldSpec] = {}
    for config_class in (*vars(rul).values(), *vars(anomaly).values()):
        if not (isinstance(config_class, type) and issubclass(config_class, Settings)):
            continue
        for name, spec in get_field_specs(config_class).items():
            previous_spec = merged_specs.get(name, spec)
            merged_specs[name] = dataclasses.replace(
                previous_spec,
                default=None,
                low=min(previous_spec.low, spec.low),
                high=max(previous_spec.high, spec.high),
                choices=tuple(dict.fromkeys(previous_spec.choices + spec.choices)),
                allows_none=previous_spec.allows_none or spec.allows_none,
            )
    return merged_specs


def run_command(flag_values: FlagValues) -> None:
    flags.configure_jax()
    from cmapss_jax.api.components import map_components, split_run
    from cmapss_jax.api.policies import format_policy_summary
    from cmapss_jax.api.prediction import infer_time_unit_name
    from cmapss_jax.reporting.formatting import TimeUnit
    from cmapss_jax.runs.run import Run

    run = cmapss_jax.train(**flags.get_keywords(flag_values))

    def log_summary(run: Run) -> None:
        time_unit = TimeUnit(infer_time_unit_name(run.recipe.columns.is_dated, run.recipe.columns.cycle))
        for sentence in run.model.quality() + format_policy_summary(run, PlanningConfig()):
            logger.info(time_unit.convert_text(sentence))

    map_components(log_summary, split_run(run, None, {})[0])
    logger.info(f"The run is in {escape_control_characters(flag_values.out)}")
