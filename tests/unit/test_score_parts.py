"""A task's part of a score is stored, read again, joined over seeds and shown as attributes."""

import json
from dataclasses import replace

import pytest

import rollyard
from rollyard.config.goals import Objective
from rollyard.core.scores import Score, ScorePart, as_json, as_stored, final_metrics
from rollyard.reports.over_seeds import over_seeds
from rollyard.storage.scores import read_score
from rollyard.tasks.env.multi.score_part import TeamPart
from rollyard.tasks.env.single.score_part import EpisodeScore, MetaPart
from rollyard.tasks.language.score_part import LanguagePart, LanguageScore

PLAIN = Score(10, 0.5, (0.25, 0.75), 0.0, 3.0, 0)
TEAM = TeamPart({"north": 1.0, "south": 0.0}, "random", 6, 3, 1)
META = MetaPart([EpisodeScore(0.5, (0.0, 1.0)), EpisodeScore(1.0, (1.0, 1.0))])
LANGUAGE = LanguagePart(LanguageScore("reward", 10, False, {"kl": 2.0}, {}, ["Too short."]))
KEYS = "agent_return_means", "opponent", "wins", "draws", "losses", "language", "adaptation"


@pytest.mark.parametrize("part", [ScorePart(), TEAM, META, LANGUAGE])
def test_a_stored_score_has_its_part_again_and_other_tasks_keys_are_none(part):
    score = replace(PLAIN, part=part, scenarios={"windy": replace(PLAIN, part=part)})
    stored = json.loads(json.dumps(as_stored(score)))
    assert read_score(stored) == read_score(dict.fromkeys(KEYS) | stored) == score
    public = rollyard.Score.from_json(stored)
    for each in (public, public.scenarios["windy"]):
        assert {key: getattr(each, key) for key in KEYS} == dict.fromkeys(KEYS) | vars(part)
    assert as_json(public) == as_json(score)
    assert as_json(score).keys() & set(KEYS) == vars(part).keys()


def test_the_games_of_seeds_add_up_and_each_agent_has_its_iqm():
    other = TeamPart({"north": 0.0, "south": 0.5}, "random", 2, 0, 8)
    scores = {seed: replace(PLAIN, part=part) for seed, part in enumerate((TEAM, other))}
    together = over_seeds(scores, Objective(), {})
    assert together.part == TeamPart({"north": 0.5, "south": 0.25}, "random", 8, 3, 9)
    assert final_metrics(together)["final/agent/south/return_mean"] == 0.25
    public = rollyard.Score.from_json(json.loads(json.dumps(as_stored(together))))
    assert (public.wins, public.scores) == (8, {0: 0.5, 1: 0.5})
