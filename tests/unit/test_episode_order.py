"""Whatever an env does with seeds, all players meet the same distinct episodes."""

import contextlib
import json
import pickle
import random

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollyard
from rollyard.core.errors import InputError
from rollyard.environment import episode_order
from rollyard.environment.episode_order import DecidedBy, EpisodeOrder
from rollyard.environment.generators import seeded_reset
from rollyard.environment.multi_agent.source import GameSource
from rollyard.environment.source import EnvSource
from rollyard.policy.rules import Rule
from rollyard.reports.statistics import mean_interval
from rollyard.tasks.env import scoring_envs
from rollyard.tasks.env.single.score import ScoreSettings, score
from tests import orders
from tests.trials import checked, experiment_of, train

RULE = "tests.orders:take_all"
WITH_GENERATORS = [
    *(orders.Honours, orders.Ignores, orders.SeedsItself, orders.SeedsOnce),
    *(orders.DrawsGlobally, orders.DrawsFromModule),
]
KINDS = [
    *WITH_GENERATORS,
    orders.Congruential,
    orders.OwnWorld,
    orders.Cycles,
    orders.CyclesBySteps,
]


@pytest.fixture
def short_walks(monkeypatch):
    """An env that never comes round is otherwise followed for seconds."""
    monkeypatch.setattr(episode_order, "_LONG_WALK", episode_order._Walk(150, 5000, 30))


def scored(env, episodes=40, seed=0, baseline=None, **config):
    return score(
        Rule(RULE), EnvSource(env, config), ScoreSettings(episodes, seed, baseline=baseline)
    )


@pytest.mark.slow
def test_the_interval_covers_the_true_mean_however_the_env_treats_seeds(short_walks):
    rng, covered = random.Random(0), {kind: [] for kind in KINDS}
    for case in range(200):
        kind = KINDS[case % len(KINDS)]
        config = {"mean": rng.uniform(-9, 9), "spread": rng.uniform(0.1, 5), "key": case}
        config |= {"noise": rng.choice([0, 1.0]), "length": rng.randint(1, 3)}
        config["rows"] = rng.randint(3, 60)
        low, high = scored(kind, rng.choice([12, 30]), seed=case, **config).return_ci95
        covered[kind].append(low <= kind(**config).true_mean() <= high)
    assert np.mean(list(covered.values())) >= 0.9
    assert min(map(np.mean, covered.values())) >= 0.8


@pytest.mark.parametrize("kind", [*KINDS, orders.SharedCursor])
def test_two_players_meet_the_same_episodes_and_each_only_once(kind, short_walks):
    table = scored(kind, baseline=RULE, noise=1.0).table
    assert table["return"].tolist() == table["baseline_return"].tolist()
    assert table["return"].nunique() == len(table) == 40


@pytest.mark.parametrize("kind", [*WITH_GENERATORS, orders.seeded_side_by_side])
def test_the_seed_of_the_run_chooses_the_episodes(kind):
    first, again, other = (set(scored(kind, seed=seed).table["return"]) for seed in (0, 0, 1))
    assert first == again
    assert len(first | other) == 80


def test_an_env_that_honours_its_seed_plays_just_as_it_would_alone():
    table, env = scored(orders.Honours, length=1).table, orders.Honours()
    alone = [env.reset(seed=seed)[0][0] for seed in table["seed"].tolist()]
    assert table["return"].tolist() == pytest.approx(alone)


def test_a_generator_that_reset_makes_without_a_seed_follows_the_seed():
    """It rests on `numpy.random.bit_generator.randbits`."""

    class Env:
        def reset(self, seed):
            return np.random.default_rng().random()

    reset = seeded_reset(Env(), is_users=True, seeds_torch=False)
    assert reset(1) == reset(1) != reset(2)
    assert Env().reset(1) != Env().reset(1)


@pytest.mark.parametrize("kind", [orders.Cycles, orders.CyclesBySteps])
def test_a_score_is_spread_over_all_of_a_long_cycle(kind):
    found = scored(kind, episodes=50, rows=300, spread=10.0, mean=100.0, length=1)
    assert found.return_mean == pytest.approx(100, abs=4)  # its first rows have 70
    assert (found.table["return"].min() < 75, found.table["return"].max() > 125) == (True, True)
    assert found.warnings == []


@pytest.mark.parametrize(("kind", "rows"), [(orders.Stream, 400), (orders.Reshuffles, 45)])
def test_a_score_covers_data_that_is_streamed_or_reshuffled(kind, rows, short_walks, monkeypatch):
    monkeypatch.setattr(episode_order, "_LONG_WALK", episode_order._Walk(600, 5000, 30))
    found = scored(kind, episodes=20, rows=rows, spread=10.0, mean=100.0, length=8)
    assert (found.return_mean, found.remarks) == (pytest.approx(800, abs=50), [])


@pytest.mark.parametrize("key", [0, 1])
def test_an_env_that_gives_every_episode_the_same_seed_is_pointed_out(key):
    (remark,) = scored(orders.SeedsAlike, episodes=4, key=key).remarks
    assert "all 4 episodes are one and the same" in remark
    assert scored(orders.Voyage, episodes=4, days=3).remarks == []  # which draws nothing


def test_a_short_cycle_is_played_once_and_gives_its_exact_mean():
    found = scored(orders.Cycles, episodes=100, rows=7)
    assert (found.episodes, len(found.table)) == (7, 7)
    assert found.return_mean == pytest.approx(orders.Cycles(rows=7).true_mean())


def test_any_run_of_seeds_has_distinct_places():
    for length in range(2, 200):
        order = EpisodeOrder(DecidedBy.CYCLE, length)
        assert sorted(map(order.place_of, range(77, 77 + length))) == list(range(length))


def test_an_env_that_never_comes_round_says_what_its_score_covers(short_walks):
    (warning,) = scored(orders.Congruential).warnings
    assert "the score is that of the first 40 episodes in a row" in warning


def test_an_env_that_changes_with_use_is_new_for_each_player():
    found = scored(orders.Tires, episodes=200, baseline=RULE, spread=0.0, length=1)
    assert (found.return_mean, found.baseline_return_mean) == (5, 5)


def test_episodes_of_one_copy_count_as_one_where_they_are_alike():
    samples, groups = np.repeat([1.0, 2.0, 6.0], 10), np.repeat([0, 1, 2], 10)
    assert mean_interval(samples, groups) == pytest.approx(mean_interval(np.array([1.0, 2, 6])))


def test_a_vector_env_whose_copies_all_walk_alike_is_refused():
    with pytest.raises(InputError, match="count each of them several times"):
        checked(experiment_of("tests.orders:cycles_side_by_side"))


@pytest.mark.parametrize("kind", WITH_GENERATORS)
def test_training_copies_play_different_episodes(kind):
    with contextlib.closing(EnvSource(kind).training_batch(4)) as envs:
        envs.reset(range(4))
        levels = set()
        for _ in range(10):
            levels |= set(envs.inputs.features.ravel().tolist())
            envs.step(np.ones((4, 1)))
    assert len(levels) == 20


@pytest.mark.parametrize("kind", ["Cycles", "CyclesBySteps"])
def test_training_copies_start_all_over_a_cycle(kind):
    found = checked(experiment_of(f"tests.orders:{kind}", env_config={"rows": 80}))
    assert "a cycle of 80 episodes" in found.notices["episode order"]
    with contextlib.closing(EnvSource.of(found.experiment).training_batch(8)) as envs:
        envs.reset(range(8))
        data = envs.env.data.astype(np.float32).tolist()
        rows = sorted(map(data.index, envs.inputs.features.ravel().tolist()))
    assert np.diff(rows).tolist() == [10] * 7


@pytest.mark.slow
def test_a_run_on_a_cycle_is_scored_and_recorded_over_all_of_it(tmp_path):
    config = {"rows": 30, "mean": 50.0, "spread": 5.0, "length": 1}
    settings = {"steps": 4096, "env_config": config, "evaluation": {"episodes": 100}}
    result, _ = train("tests.orders:Cycles", params={"lr": 1e-2}, **settings)
    env = orders.Cycles(**config)
    assert result.eval_return_mean == pytest.approx(env.true_mean())
    recorded = rollyard.record(result, output=tmp_path / "logs", episodes=60)
    rewards = pq.read_table(recorded.file)["reward"].to_pylist()
    assert sorted(rewards) == pytest.approx(sorted(2 * env.data.tolist()))


def test_an_env_that_ends_its_own_long_episodes_is_not_cut(monkeypatch):
    monkeypatch.setattr(scoring_envs, "DEFAULT_MAX_STEPS", 100)
    found = scored(orders.Voyage, episodes=2, days=900)
    assert (found.return_mean, found.episodes_cut) == (900, 0)
    assert found.random_return_mean == pytest.approx(450, abs=50)


def test_an_endless_env_is_cut_and_so_is_any_at_the_users_bound(monkeypatch):
    monkeypatch.setattr(scoring_envs, "DEFAULT_MAX_STEPS", 20)
    monkeypatch.setattr(scoring_envs, "_LONGEST_EPISODE", 100)
    endless = scored(orders.Voyage, episodes=2, days=None)
    assert (endless.episode_length_mean, endless.episodes_cut) == (20, 2)
    bounded = score(
        Rule(RULE), EnvSource(orders.Voyage, {"days": 50}), ScoreSettings(2, 0, max_steps=30)
    )
    assert (bounded.episode_length_mean, bounded.episodes_cut) == (30, 2)


def test_a_policy_that_loses_to_random_actions_is_called_worse():
    found = scored(orders.Honours, mean=-5.0)
    assert found.warnings == ["This policy is worse than acting at random."]


def test_normalisers_in_the_workers_of_a_vector_env_are_taken_off():
    assert scored(orders.scaled_in_workers, episodes=4).return_mean == 80
    found = checked(experiment_of("tests.orders:scaled_in_workers", **{"params.num_envs": 2}))
    assert {"params.normalize_rewards", "params.normalize_observations"} <= found.notices.keys()


@pytest.mark.parametrize(
    ("env", "wrappers", "blamed"),
    [("Honours", ["tests.orders:MovingAverage"], "MovingAverage"), ("CentresItself", [], "env")],
)
def test_running_statistics_of_the_users_own_are_refused(env, wrappers, blamed, short_walks):
    with pytest.raises(InputError, match=f"{blamed}: a used copy and a new one give other numbers"):
        checked(experiment_of(f"tests.orders:{env}", wrappers=wrappers))
    experiment = experiment_of(f"tests.orders:{env}", wrappers=wrappers)
    kept = checked(experiment, has_trained=True)  # a stored run can still be resumed
    assert "a used copy" in json.dumps(kept.notices)


def of_partners(market, **settings):
    config, agents = {"market": market} | settings.pop("env_config", {}), {"sides": [["*"]]}
    return experiment_of("tests.orders:Partners", env_config=config, agents=agents, **settings)


@pytest.mark.parametrize("market", ["SeedsItself", "DrawsGlobally", "Cycles", "CyclesBySteps"])
def test_a_team_meets_distinct_episodes_too(market):
    task = of_partners(market, evaluation={"episodes": 40}, env_config={"noise": 0.01}).task()
    first, again = (task.score_rule(Rule(RULE)) for _ in range(2))
    assert first.table["return"].nunique() == 40
    assert first.table["return"].tolist() == again.table["return"].tolist()
    if "Cycles" in market:
        assert first.return_mean == pytest.approx(orders.Cycles().true_mean(), abs=0.01)


def test_a_team_is_not_cut_in_a_game_that_ends_by_itself(monkeypatch):
    monkeypatch.setattr(scoring_envs, "DEFAULT_MAX_STEPS", 10)
    experiment = of_partners("Honours", env_config={"length": 70, "spread": 0.0})
    assert experiment.task().score_rule(Rule(RULE)).return_mean == 350


def test_games_in_training_are_spread_over_their_cycle_and_keep_their_counts():
    source = GameSource.of(checked(of_partners("Cycles")).experiment)
    first, second = (source.plain_batch(source.game(), 4) for _ in range(2))
    for envs in (first, second):
        source.prepare_for_training(envs)
    first.reset(range(4))
    data = first.env.market.data.tolist()
    assert (
        np.diff([data.index(game.env.market.level) for game in first.games]).tolist() == [-10] * 3
    )
    for _ in range(7):
        first.step()
    second.set_state(pickle.loads(pickle.dumps(first.get_state())))
    assert [game.env.steps for game in second.games] == [7] * 4
    assert second.env.market.level == first.env.market.level
