"""Whether an algorithm can learn a given env, and if not, which can."""

from rollyard.environment.batch import EnvBatch
from rollyard.environment.flat_envs import can_wait, flat_spaces
from rollyard.environment.states import MAX_TABLE, count_states
from rollyard.errors import InputError
from rollyard.experiment import algorithms
from rollyard.experiment.algorithms import ALGORITHMS
from rollyard.experiment.params import StockParams
from rollyard.experiment.schema import Experiment
from rollyard.offline import RAY_OFFLINE
from rollyard.variables import variables_set


def require_fit(experiment: Experiment, envs: EnvBatch) -> dict[str, str]:
    """Of a plain batch that has taken a step. Gives notices, by subject."""
    if reason := _misfit(experiment.algorithm, experiment, envs):
        fitting = [name for name in ALGORITHMS if not _misfit(name, experiment, envs)]
        offline = [name for name in fitting if ALGORITHMS[name].family == "offline"]
        online = ", ".join(name for name in fitting if name not in offline)
        raise InputError(
            f"algorithm: {experiment.algorithm} {reason}. These fit this env: {online}"
            + (f"; and with a dataset, {', '.join(offline)}." if offline else ".")
        )
    params = experiment.params
    if isinstance(params, StockParams) and params.rllib:  # only then is RLlib worth importing
        with variables_set(RAY_OFFLINE):
            from rollyard.stock.configs import stock_config
            from rollyard.stock.connectors import require_exportable

            config = stock_config(experiment, envs.decoder)
            if "env_to_module_connector" in params.rllib:
                require_exportable(config, flat_spaces(envs.encoder, envs.decoder))
    if experiment.family == "planning":
        from rollyard.tabular.transition_table import read_model

        read_model(envs.env)
    if experiment.dataset is None:
        return {}
    from rollyard.datasets.reading import files_of, read_dataset

    notices: list[str] = []
    dataset = read_dataset(experiment.dataset, envs.encoder, envs.decoder, notices.append)
    if experiment.algorithm in ("cql", "iql") and not len(dataset.with_next()):
        raise InputError(
            f"dataset: {experiment.algorithm} needs to know where steps lead, and every episode "
            "here is one step that is cut short. Add the next_obs columns."
        )
    if others := [file.name for file in files_of(experiment.dataset)[1]]:
        notices.append(f"dataset: only Parquet and CSV are read, so not {', '.join(others):.200}.")
    return {text: text for text in notices}


def _misfit(name: str, experiment: Experiment, envs: EnvBatch) -> str | None:
    entry, decoder = ALGORITHMS[name], envs.decoder
    if not decoder.num_continuous:
        actions = algorithms.ONE_CHOICE if decoder.size == 1 else algorithms.CHOICES
    else:
        actions = algorithms.MIXED if decoder.num_options else algorithms.CONTINUOUS
    if actions not in entry.actions:
        return f"takes {' or '.join(entry.actions)}, and this env has {actions}"
    if entry.family != "own" and envs.encoder.images:
        return "takes no images"
    if entry.family == "stock" and envs.mask_source is not None:
        return f"cannot keep to the env's {envs.mask_source}; action_masks=false ignores it"
    if entry.family == "stock" and not can_wait(envs):
        return "takes a vector env only if its autoreset mode is NEXT_STEP"
    if entry.family == "tabular" and count_states(envs.encoder) * decoder.num_options > MAX_TABLE:
        return f"needs whole-numbered observations, and at most {MAX_TABLE:,} states times actions"
    if entry.family == "planning":
        from rollyard.tabular.transition_table import publishes_table  # imports SciPy

        if not publishes_table(envs.env) or experiment.wrappers:
            return "needs an env with Discrete spaces, a transition table `P` and no wrappers"
    return None
