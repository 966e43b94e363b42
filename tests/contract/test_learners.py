"""Several learners, over Gloo."""

import contextlib
import os
import pickle
from dataclasses import replace

import numpy as np
import psutil
import pytest
import ray

from rollyard.algorithms.on_policy.learner_group import share_out
from rollyard.core.errors import ProcessLostError
from rollyard.rllib import PPOConfig
from rollyard.sampling.rollout import Rollout
from tests.trials import trainer_of

pytestmark = pytest.mark.slow


def state(worker):
    updater = worker.replica.learner.updater
    snapshot, saved = updater.network.snapshot(), updater.get_state()
    moments = saved["first_moment"], saved["second_moment"], [updater.reward_scale]
    return np.concatenate([snapshot.weights, *snapshot.constants, *moments])


def states(algorithm):
    return [reply.get() for reply in algorithm.learner_group.foreach_learner(state)]


def addresses_listened_on(algorithm):
    """By Ray's worker, torch's rendezvous and Gloo, in all the learners."""
    replies = algorithm.learner_group.foreach_learner(lambda _: os.getpid())
    sockets = [each for reply in replies for each in psutil.Process(reply.get()).net_connections()]
    listening = (each for each in sockets if each.status == psutil.CONN_LISTEN)
    return {each.laddr.ip.removeprefix("::ffff:") for each in listening}


def test_replicas_stay_identical_and_make_the_update_of_one_learner():
    def config(learners):
        # With the whole batch as the one minibatch, the order of rows makes no difference.
        settings = {"num_envs": 5, "minibatch_size": None, "num_epochs": 3, "engine": "torch"}
        config = PPOConfig().environment("Pendulum-v1").training(**settings).debugging(seed=0)
        return config.env_runners(rollout_fragment_length=120).learners(num_learners=learners)

    alone, team = config(0).build_algo(), config(3).build_algo()
    try:
        before = states(alone)[0]
        for _ in range(3):  # past the first time limit
            one, two = (each.train()["learners"]["default_policy"] for each in (alone, team))
        first, *others = states(team)
        np.testing.assert_array_equal(others, [first, first])
        np.testing.assert_allclose(first, states(alone)[0], rtol=1e-3, atol=2e-5)
        assert np.abs(first - before).max() > 0.1
        assert two == pytest.approx(one, rel=1e-3, abs=1e-5)
        assert addresses_listened_on(team) == {"127.0.0.1"}
    finally:
        alone.stop()
        team.stop()


def test_rollouts_bypass_the_trial_and_a_lost_learner_is_for_tune_to_restart():
    # With minibatches of one row, a learner may have nothing to bring.
    params = {"num_envs": 5, "rollout_steps": 16, "minibatch_size": 1, "epochs": 2}
    params |= {"target_kl": 1e-3, "overlap_sampling": True}
    resources = {"env_runners": 3, "learners": 2}
    with trainer_of("tests.known_envs:Sprites", "ppo", params=params, resources=resources) as loop:
        replies, actors = loop.sample(), loop.learner.pool.actors
        assert all(isinstance(reply.steps, ray.ObjectRef) for reply in replies)
        assert len(pickle.dumps([replace(reply, steps=None) for reply in replies])) < 2000
        shares = share_out(replies, 2)
        assert [(len(each.rollouts), each.envs) for each in shares] == [
            (2, range(2)),
            (2, range(1, 4)),
        ]
        whole = Rollout.side_by_side(ray.get([reply.steps for reply in replies]))
        parts = Rollout.side_by_side([share.fetch() for share in shares])
        np.testing.assert_array_equal(parts.inputs.pixels, whole.inputs.pixels)
        loop.learn(replies)
        assert loop.train_until(160).env_steps == 160
        first, second = ray.get(
            [actor.apply.remote(lambda host: state(host.worker)) for actor in actors]
        )
        np.testing.assert_array_equal(first, second)
        assert np.isfinite(first).all()

        pids = ray.get([actor.apply.remote(lambda _: os.getpid()) for actor in actors])
        # Frozen, the first is as deaf to the other's death as one that waits inside NCCL.
        frozen = psutil.Process(pids[0])
        frozen.suspend()
        psutil.Process(pids[1]).kill()
        with pytest.raises(ProcessLostError, match="A learner's process died"):
            loop.train_until(240)
        with contextlib.suppress(psutil.NoSuchProcess):
            frozen.resume()
