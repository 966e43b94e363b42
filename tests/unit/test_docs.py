import re
from pathlib import Path

from rollyard.experiment import yaml_text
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


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
