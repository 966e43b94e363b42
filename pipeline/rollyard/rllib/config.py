"""PPO's settings under RLlib's names."""

import math
from typing import Any, Self

import numpy as np
from gymnasium.envs.registration import EnvSpec
from pydantic import ValidationError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rollyard.algorithms.on_policy.params import (
    A2CParams,
    GradientParams,
    PPOParams,
    ReinforceParams,
    TRPOParams,
)
from rollyard.config.loading import from_yaml
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.environment.loading.references import portable
from rollyard.environment.source import EnvSource
from rollyard.rllib.backend import own_rendezvous
from rollyard.rllib.env_runner import ArrayEnvRunner
from rollyard.rllib.learner import PPOLearner
from rollyard.rllib.module import MODEL_KEYS, PPOModule, policy_settings_in
from rollyard.rllib.unsupported import RLLIB_PPO_SWITCHES, refuse_unsupported
from rollyard.training.env_runners import RunnerSettings
from rollyard.training.learner import LearnerSettings

# The attribute that holds each of an experiment's `params`. RLlib has retired `lr_schedule`.
_ATTRIBUTES = {name: name for name in PPOParams.model_fields} | {
    "rollout_steps": "rollout_fragment_length",
    "epochs": "num_epochs",
    "lr_schedule": "lr_decay",
    "gae_lambda": "lambda_",
    "clip": "clip_param",
    "clip_schedule": "clip_decay",
    "entropy_coef": "entropy_coeff",
    "entropy_schedule": "entropy_decay",
    "value_coef": "vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "exploration": "exploration_bonus",
}
# These may also be RLlib's kind of schedule: [[env steps, value], ...].
_PIECEWISE = ("lr", "entropy_coef")
_OTHER_PARAMS: dict[str, type[GradientParams]] = {
    "a2c": A2CParams,
    "reinforce": ReinforceParams,
    "trpo": TRPOParams,
}


class PPOConfig(AlgorithmConfig):
    """Configures `rollyard.rllib.PPO`. docs/rllib.md lists what it takes."""

    # On the class, so that a pickled config which lacks them has them too.
    overlap_sampling = mixed_precision = False
    exploration_bonus, exploration_coef, action_noise = "none", 1.0, "white"
    action_smoothness = 0.0
    _conjugate_gradient: tuple[int, float] | None = None

    def __init__(self, algo_class: type | None = None) -> None:
        # Each of the two classes names the other.
        from rollyard.rllib.algorithm import PPO

        super().__init__(algo_class=algo_class or PPO)
        defaults = PPOParams()
        for name, attribute in _ATTRIBUTES.items():
            setattr(self, attribute, getattr(defaults, name))
        for name, value in RLLIB_PPO_SWITCHES.items():
            setattr(self, name, value)
        self.num_envs: int | None = None
        self.num_envs_per_env_runner = defaults.num_envs
        self.rollout_fragment_length: int | str = "auto"
        self.train_batch_size = defaults.batch_size
        # A decay needs an end, and RLlib leaves the length of a run to the script.
        self.total_steps: int | None = None
        self.lr_decay = "constant"
        # Set from an experiment file only.
        self._env_source: EnvSource | None = None
        self._algorithm = "ppo"
        self._experiment_seed: int | None = None
        self._own_registration: EnvSpec | None = None
        # An algorithm that is built without a seed replaces this with a random one.
        self._random_seed = 0

        self.env_runner_cls = ArrayEnvRunner
        self.num_env_runners = 0
        self.evaluation_config = {"explore": False}
        # Weights travel with each request for a rollout, and there are no connectors to merge.
        self.merge_env_runner_states = False
        self.broadcast_env_runner_states = False
        self.delay_between_env_runner_restarts_s = 0.0
        self.log_sys_usage = False

    def training(self, **settings: Any) -> Self:
        """Takes `AlgorithmConfig.training`'s arguments, and those listed in docs/rllib.md."""
        own = {*_ATTRIBUTES.values(), *RLLIB_PPO_SWITCHES, "total_steps"}
        for name in own & settings.keys():
            setattr(self, name, settings.pop(name))
        super().training(**settings)
        return self

    def environment(self, *args: Any, **settings: Any) -> Self:
        super().environment(*args, **settings)
        # An id that is registered in this process alone travels to the others with the config.
        registered = portable(self.env) if isinstance(self.env, str) else None
        self._own_registration = registered if isinstance(registered, EnvSpec) else None
        return self

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=PPOModule)

    def get_default_learner_class(self) -> type:
        return PPOLearner

    def build_learner_group(self, **arguments: Any) -> Any:
        with own_rendezvous():
            return super().build_learner_group(**arguments)

    def validate(self) -> None:
        super().validate()
        refuse_unsupported(self, known=vars(type(self)()))
        try:
            params = read_params(self)
            policy_settings_in(self.model_config)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else "batch"
            raise InputError(
                f"{(_ATTRIBUTES | MODEL_KEYS).get(name, name)}: {first['msg']}"
            ) from None
        shapes = {params.lr_schedule, params.clip_schedule, params.entropy_schedule}
        if shapes != {"constant"} and not self.total_steps:
            raise InputError("A decay needs an end: set `training(total_steps=...)`.")
        if params.num_envs < max(self.num_env_runners, self.num_learners):
            raise InputError("num_envs: give each env runner and each learner at least one env.")
        if params.overlap_sampling and not (self.num_env_runners or self.in_evaluation):
            raise InputError("overlap_sampling: this needs `env_runners(num_env_runners=...)`.")
        if params.exploration != "none" and self.num_learners > 1:
            raise InputError("exploration_bonus: this needs a single learner.")
        if params.engine == "compiled" and (self.num_gpus_per_learner or self.num_learners > 1):
            raise InputError("engine: the compiled engine has one learner, on a CPU. Use 'auto'.")

    # RLlib's runners, learners and modules are each handed the config, and read these from it.

    @property
    def _params(self) -> PPOParams:
        return read_params(self)

    @property
    def _settings(self) -> LearnerSettings[GradientParams]:
        params: GradientParams = self._params
        if (kind := _OTHER_PARAMS.get(self._algorithm)) is not None:  # from a trial's checkpoint
            given = params.model_dump(include=set(kind.model_fields) - {"engine"})
            given |= dict(
                zip(("cg_iterations", "cg_damping"), self._conjugate_gradient or (), strict=False)
            )
            params = kind(**given)
        policy = policy_settings_in(self.model_config)
        return LearnerSettings(self._algorithm, params, policy, self._run_seed, self.total_steps)

    @property
    def _runners(self) -> RunnerSettings:
        overlaps_until = (self.total_steps or math.inf) if self.overlap_sampling else 0
        return RunnerSettings(self.max_num_env_runner_restarts, self.num_learners, overlaps_until)

    def _scheduled_at(self, env_steps: int) -> dict[str, float]:
        """The values of the params that have RLlib's kind of schedule."""
        return {
            name: float(np.interp(env_steps, *np.transpose(points)))
            for name in _PIECEWISE
            if isinstance(points := getattr(self, _ATTRIBUTES[name]), list | tuple)
        }

    @property
    def _given_seed(self) -> int | None:
        return self._experiment_seed if self.seed is None else int(self.seed)

    @property
    def _run_seed(self) -> int:
        return self._random_seed if self._given_seed is None else self._given_seed

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return {"seed": self._run_seed, "normalized": self.normalize_observations}


def read_params(config: PPOConfig) -> PPOParams:
    values = {name: getattr(config, attribute) for name, attribute in _ATTRIBUTES.items()}
    for name in _PIECEWISE:
        if isinstance(values[name], list | tuple):
            values[name] = values[name][0][1]
    if isinstance(values["clip_rewards"], bool):
        values["clip_rewards"] = 1.0 if values["clip_rewards"] else None
    if values["num_envs"] is None:
        values["num_envs"] = config.num_envs_per_env_runner * max(1, config.num_env_runners)
    if values["rollout_steps"] == "auto":
        values["rollout_steps"] = -(-config.total_train_batch_size // max(1, values["num_envs"]))
    if values["minibatch_size"] is None:
        values["minibatch_size"] = values["num_envs"] * values["rollout_steps"]
    if config.in_evaluation:  # RLlib sets a fragment length of one there, and nothing is trained
        values["normalize_advantages"] = False
    # Tune's searchers hand out numpy scalars.
    return PPOParams(**{k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()})


def config_from_yaml(text: str) -> PPOConfig:
    """Checkpoints name this function."""
    return config_for(from_yaml(text, "the checkpoint's experiment"))


def config_for(experiment: Experiment) -> PPOConfig:
    assert isinstance(experiment.params, GradientParams)
    if experiment.taught_bounds or experiment.policy.critic_only or experiment.randomize:
        raise InputError(
            "RLlib's PPOConfig has no constraints, `policy.critic_only` or `randomize`, so it "
            "would train another policy than this run did. Go on with `rollyard resume`."
        )
    resources, params = experiment.resources, experiment.params.as_ppo()
    model = {key: getattr(experiment.policy, name) for name, key in MODEL_KEYS.items()}
    config: PPOConfig = (
        PPOConfig()
        .environment(experiment.env, env_config=experiment.env_config)
        .training(
            total_steps=experiment.steps,
            **{key: getattr(params, name) for name, key in _ATTRIBUTES.items()},
        )
        .rl_module(model_config=model)
        .resources(num_cpus_for_main_process=1 if resources.learners else resources.cpus)
        .env_runners(num_env_runners=resources.env_runners)
        .learners(
            num_learners=resources.learners,
            num_gpus_per_learner=resources.gpus,
            num_cpus_per_learner=resources.cpus,
        )
        .fault_tolerance(
            max_num_env_runner_restarts=resources.restarts,
            # Each iteration waits this long for a runner that is being replaced.
            env_runner_health_probe_timeout_s=2,
        )
    )
    config._algorithm = experiment.algorithm
    config._conjugate_gradient = experiment.params.conjugate_gradient
    config._env_source = EnvSource.for_training(experiment)
    # Not RLlib's `seed`, which would put all of torch into its slower deterministic mode.
    config._experiment_seed = experiment.seed
    return config
