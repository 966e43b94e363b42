import re
from pathlib import Path

from rollyard.experiment import yaml_text
from rollyard.experiment.algorithms import ALGORITHMS
from rollyard.experiment.explanations import setting_keys
from rollyard.experiment.schema import Experiment, Search

ROOT = Path(__file__).parents[2]


def test_every_setting_is_documented_with_its_real_default():
    text = (ROOT / "docs/settings.md").read_text()
    documented = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", text, re.M))
    keys = list(setting_keys())
    settings = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert documented.keys() == settings
    for key in settings - {"env", "name"}:
        default = Experiment(env="A").model_dump() | {"search": Search().model_dump()}
        for name in key.split("."):
            default = default[name]
        assert yaml_text.parse(documented[key].strip("`"), key).value == default, key


def defaults_of(name):
    entry, usual = ALGORITHMS[name], Experiment(env="A")
    policy = dict(usual.policy) | entry.defaults.get("policy", {})
    steps = entry.defaults.get("steps", usual.steps)
    return {"steps": steps} | {f"policy.{k}": v for k, v in policy.items()} | dict(entry.params())


def test_every_algorithm_is_documented_with_its_real_defaults():
    table = (ROOT / "docs/algorithms.md").read_text().split("| and with |")[1].split("\n\n")[0]
    rows = [
        [re.findall("`(.*?)`", cell) for cell in line.split("|")[1:5]]
        for line in table.splitlines()[2:]
    ]
    assert {"ppo", *(name for (name,), *_ in rows)} == ALGORITHMS.keys()
    policy = {key: value for key, value in defaults_of("ppo").items() if key.startswith("policy.")}
    for (name,), like, without, changes in rows:
        start = defaults_of(*like) if like else policy
        kept = {key: value for key, value in start.items() if key not in without}
        changed = yaml_text.parse("{" + ", ".join(changes) + "}", name).value
        assert kept | changed == defaults_of(name)


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
