import contextlib
import threading

import numpy as np
import pytest
import requests
import uvicorn
from gymnasium import spaces

from rollyard.api import serving
from tests.unit.test_onnx import untrained

OBSERVATIONS = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
ACTIONS = spaces.Dict(steer=spaces.Box(-2, 2, (1,)), shift=spaces.Discrete(3, start=-1))
GOOD = {"speed": [0.5, -0.25], "gear": 1}


@contextlib.contextmanager
def served(policy, **limits):
    with serving.listen_on(serving.LOOPBACK, 0) as listening, requests.Session() as http:
        http.trust_env = False
        server = uvicorn.Server(
            uvicorn.Config(serving.application(policy, **limits), log_config=None)
        )
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
        try:
            yield lambda path="/act", method="POST", **how: http.request(
                method, address + path, **how
            )
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def plain():
    policy = untrained(OBSERVATIONS, ACTIONS)
    with served(policy) as ask:
        yield policy, ask


def test_a_mask_for_a_policy_without_discrete_actions_is_refused():
    with served(untrained(OBSERVATIONS, ACTIONS["steer"])) as ask:
        reply = ask(json={"observation": GOOD, "action_mask": [1]})
    assert (reply.status_code, reply.json()["detail"].split()[0]) == (400, "action_mask")


def test_it_answers_with_the_policys_action_within_the_mask(plain):
    policy, ask = plain
    action = policy.act(GOOD)
    expected = {"steer": action["steer"].tolist(), "shift": action["shift"]}
    assert ask(json={"observation": GOOD}).json() == {"action": expected}
    for shift, mask in ((-1, [1, 0, 0]), (1, [False, False, True])):
        assert (
            ask(json={"observation": GOOD, "action_mask": mask}).json()["action"]["shift"] == shift
        )


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ('{"observation": {"gear": 1}}', "speed"),
        ('{"observation": {"speed": [1, 2, 3], "gear": 1}}', "speed"),
        ('{"observation": {"speed": [1, NaN], "gear": 1}}', "speed"),
        ('{"observation": {"speed": [1, 1e999], "gear": 1}}', "speed"),
        ('{"observation": {"speed": [1, "\\ud800"], "gear": 1}}', "speed"),
        ('{"observation": {"speed": [1, [2]], "gear": 1}}', "speed"),
        ('{"observation": {"speed": [0, 0], "gear": 3}}', "gear"),
        ('{"observation": {"speed": [0, 0], "gear": 100000000000000000000000}}', "gear"),
        ('{"observation": {"speed": [0, 0], "gear": null}}', "gear"),
        ('{"observation": {"speed": [0, 0], "gear": 1}, "action_mask": [0, 0, 0]}', "action_mask"),
        ('{"observation": {"speed": [0, 0], "gear": 1}, "action_mask": "all"}', "action_mask"),
        ('{"observation": {"speed": [0, 0], "gear": 1}, "session": []}', "session"),
        ('{"observation": 3}', "observation"),
        ('{"observations": 3}', "Did you mean observation"),
        ("[]", "observation is missing"),
        ("", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(plain, body, names):
    reply = plain[1](data=body)
    assert (reply.status_code, names in reply.json()["detail"]) == (400, True), reply.text


def test_a_large_request_and_another_hosts_name_are_refused(plain):
    _, ask = plain
    assert ask(data=b" " * (2**20 + 2**10)).status_code == 413
    assert ask(data=(b" " * 2**10 for _ in range(2**10 + 1))).status_code == 413  # of no length
    assert ask(json={"observation": GOOD}, headers={"Host": "example.com"}).status_code == 400
    assert ask(json={"observation": GOOD}).status_code == 200


def test_each_session_has_its_own_memory_and_their_number_is_bounded():
    policy = untrained(spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,)), memory="gru")
    steps = np.random.default_rng(0).uniform(-1, 1, (2, 4, 1)).tolist()
    expected = []
    for episode in steps:
        policy.reset()
        expected.append([policy.act(each).tolist() for each in episode])
    assert expected[0][1] != policy._copy(False).act(steps[0][1]).tolist()
    with served(policy, most_sessions=2) as ask:

        def act(session, observation, **more):
            return ask(json={"observation": observation, "session": session, **more})

        for step in range(4):
            for session in (0, 1):
                assert act(session, [1, 2]).status_code == 400  # which leaves its memory alone
                assert (
                    act(session, steps[session][step]).json()["action"] == expected[session][step]
                )
        assert act(0, steps[1][0], reset=True).json()["action"] == expected[1][0]
        assert act("third", [0]).status_code == 429
        assert ask("/sessions/0", "DELETE").status_code == 204
        assert act("third", steps[0][0]).json()["action"] == expected[0][0]
    with served(policy, most_sessions=1, idle_seconds=0) as ask:
        assert [act(session, [0]).status_code for session in "ab"] == [200, 200]
