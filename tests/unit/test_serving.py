import contextlib
import socket
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest
import requests
import uvicorn
from gymnasium import spaces

from rollyard.api import serving, serving_access
from rollyard.cli import policy_commands
from rollyard.policy.team import Team
from tests.unit.test_onnx import untrained

OBSERVATIONS = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
ACTIONS = spaces.Dict(steer=spaces.Box(-2, 2, (1,)), shift=spaces.Discrete(3, start=-1))
GOOD = {"speed": [0.5, -0.25], "gear": 1}


@contextlib.contextmanager
def served(policy, **limits):
    with serving_access.listen_on("127.0.0.1", 0) as listening, requests.Session() as http:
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
        ('{"observation": 3, "session": "%s"}' % ("a" * 201), "session must be up to 200"),
        ('{"observation": 3, "reset": "yes"}', "reset must be true or false"),
        ('{"observation": 3, "step": -1}', "step must be a whole number"),
        ('{"observation": 3, "colour": 1}', "The fields are observation, action_mask"),
        ('{"step": 1}', "observation is missing"),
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


LINE = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    "settings", [{}, {"frames": 3}, {"memory": "lstm"}, {"memory": "transformer"}], ids=str
)
@pytest.mark.parametrize("is_team", [False, True])
def test_a_policy_with_state_needs_a_session(settings, is_team):
    policy, observation = untrained(LINE, LINE, **settings), [0.5]
    if is_team:  # the request is for the agent that has none
        policy = Team({"a": untrained(LINE, LINE), "b": policy}, {"a": "a", "b": "b"}, [])
        observation = {"a": observation}
    with served(policy) as ask:
        reply = ask(json={"observation": observation})
        assert reply.status_code == (400 if settings else 200)
        assert ("session is missing" in reply.text) == bool(settings)
        assert ask("/", "GET").json()["needs_session"] == bool(settings)
        assert ask(json={"observation": observation, "session": 1}).status_code == 200


def test_an_episode_that_the_server_has_lost_does_not_go_on():
    policy = untrained(LINE, LINE, frames=2)
    first, second = (policy.act([x]).tolist() for x in (0.5, -1))
    with served(policy, most_sessions=1, idle_seconds=0) as ask:

        def act(session, x, **more):
            reply = ask(json={"observation": [x], "session": session, **more})
            return reply.json().get("action", reply.status_code)

        assert [act("a", 0.5), act("b", 0.5), act("a", -1), act("a", -1)] == [first] * 2 + [409] * 2
        assert [act("a", 0.5, reset=True), act("a", -1)] == [first, second]
        assert act("from before a restart", -1, step=7) == 409
        counted = [act("a", x, step=step) for step, x in ((0, 0.5), (2, 0), (1, -1), (1, -1))]
        assert counted == [first, 409, second, 409]
        assert act("a", 0, step=True) == 400


@contextlib.contextmanager
def served_by_the_command(folder, host, monkeypatch, capsys):
    """Yields the address that the command printed."""
    untrained(LINE, LINE).save(folder)
    servers, is_ready = [], threading.Event()

    class Stoppable(uvicorn.Server):
        def run(self, sockets):
            servers.append(self)
            is_ready.set()
            super().run(sockets)

    monkeypatch.setattr(uvicorn, "Server", Stoppable)
    monkeypatch.setenv("no_proxy", "*")
    thread = threading.Thread(target=policy_commands.serve, args=(str(folder), 0, host))
    thread.start()
    assert is_ready.wait(60)
    try:
        yield capsys.readouterr().out.strip()
    finally:
        servers[0].should_exit = True
        thread.join()


def status_of(address, **headers):
    return requests.post(address, json={"observation": [0]}, headers=headers).status_code


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1"])
def test_the_host_header_is_checked_on_all_of_loopback(host, tmp_path, monkeypatch, capsys):
    try:
        serving_access.listen_on(host, 0).close()
    except ValueError:
        pytest.skip(f"this machine has no {host}")
    with served_by_the_command(tmp_path, host, monkeypatch, capsys) as address:
        assert status_of(address) == 200
        for name in ("LocalHost:9", "[::1]:9", "[::1]", "127.0.0.1"):
            assert status_of(address, Host=name) == 200
        for name in ("example.com", "localhost.example.com", "127.0.0.1.example.com:9", "0.0.0.0"):
            assert status_of(address, Host=name) == 400


def test_a_token_is_generated_off_loopback(capsys):
    assert [serving_access.token_for(each) for each in ("127.0.0.9", "::1")] == [None, None]
    tokens = [serving_access.token_for(each) for each in ("0.0.0.0", "::", "192.0.2.1")]
    printed = capsys.readouterr().err
    assert len(set(tokens)) == 3
    assert all(len(token) > 40 and f"Bearer {token}\n" in printed for token in tokens)


def test_the_token_is_required_of_every_request(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROLLYARD_SERVE_TOKEN", "open-sesame")
    with served_by_the_command(tmp_path, "127.0.0.1", monkeypatch, capsys) as address:
        assert status_of(address, Authorization="Bearer open-sesame", Host="proxy.test") == 200
        for wrong in ("", "Bearer", "Bearer open", "Basic open-sesame", "Bearer s\xe9same"):
            assert status_of(address, Authorization=wrong) == 401
        assert requests.get(address.removesuffix("act")).status_code == 401
        assert requests.delete(address.replace("act", "sessions/a")).status_code == 401


def test_a_client_that_hangs_up_costs_one_line(tmp_path, monkeypatch, capsys):
    with served_by_the_command(tmp_path, "127.0.0.1", monkeypatch, capsys) as address:
        with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as client:
            client.sendall(b"POST /act HTTP/1.1\r\nHost: localhost\r\nContent-Length: 90\r\n\r\n{")
        assert status_of(address) == 200
    assert capsys.readouterr().err == "A client hung up before it had sent its whole request.\n"
