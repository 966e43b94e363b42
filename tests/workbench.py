"""PPO without Ray, for tests of the maths."""

from rollyard.algorithms.on_policy.learner import actor_for, coefficients_at
from rollyard.algorithms.on_policy.params import PPOParams
from rollyard.algorithms.on_policy.update import Updater
from rollyard.config.schema import PolicySettings
from rollyard.environment.batch.base import EnvBatch
from rollyard.environment.source import EnvSource
from rollyard.nn.building import build_network
from rollyard.nn.placement import choose_engine
from rollyard.policy.exporting import export_actor
from rollyard.sampling.collector import Collector


class Workbench:
    def __init__(self, env, config=None, limit=None, seed=0, policy=None, **params):
        self.params = PPOParams(**params)
        self.source = env if isinstance(env, EnvSource) else EnvSource(env, config or {}, limit)
        is_batch = isinstance(env, EnvBatch)
        self.envs = envs = env if is_batch else self.source.fastest_batch(self.params.num_envs)
        self.network = build_network(
            envs.encoder.space,
            envs.decoder.space,
            PolicySettings(**policy or {}),
            seed,
            self.params.normalize_observations,
        )
        engine = choose_engine(self.params.engine, self.network)
        self.updater = Updater(self.network, self.params, engine, seed)
        actor = actor_for(self.network, envs.size, engine)
        self.collector = Collector(envs, actor, seed)
        self.env_steps = 0

    def collect(self):
        rollout = self.collector.collect(self.params.rollout_steps, self.params, self.env_steps)
        self.env_steps += rollout.env_steps
        return rollout

    def train(self, steps):
        reports = []
        while self.env_steps < steps:
            coefficients = coefficients_at(self.params, self.env_steps / steps)
            reports.append(self.updater.update(self.collect(), coefficients, self.env_steps))
        return reports

    def values(self, features):
        inputs = self.envs.encoder.blank(len(features), 0)._replace(features=features)
        engine = self.updater.engine
        return engine.values(engine.hold(inputs)) * self.updater.reward_scale

    def policy(self):
        return export_actor(self.network, self.env_steps, self.envs.mask_source is not None)
