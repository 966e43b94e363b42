import re
from pathlib import Path

import pytest

from rollyard.config import yaml_text
from rollyard.config.agents import AgentSettings
from rollyard.config.columns import Columns
from rollyard.config.explanations import setting_keys
from rollyard.config.registry import ALGORITHMS
from rollyard.config.schema import Experiment, Search
from tests import params_page

ROOT = Path(__file__).parents[2]


def test_every_setting_is_documented_with_its_real_default():
    text = (ROOT / "docs/settings.md").read_text()
    documented = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", text, re.M))
    keys = [key for key in setting_keys(ALGORITHMS["ppo"]) if key.partition(".")[0] != "params"]
    settings = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert documented.keys() == settings
    for key in settings - {"env", "name"}:
        default = Experiment(env="A").model_dump() | {"search": Search().model_dump()}
        default |= {"agents": AgentSettings().model_dump(), "meta": {"episodes": None}}
        default["columns"] = Columns().model_dump()
        for name in key.split("."):
            default = default[name]
        assert yaml_text.parse(documented[key].strip("`"), key).value == default, key


def test_the_page_of_params_is_what_the_specs_give():
    assert params_page.PAGE.read_text() == params_page.page(), "run `make docs`"


@pytest.mark.parametrize(
    ("page", "takes_model"), [("hyperparameters", False), ("language-models", True)]
)
def test_every_param_has_its_meaning(page, takes_model):
    text = (ROOT / f"docs/{page}.md").read_text()
    tables = re.findall(r"^\| key \| meaning \|\n((?:\|.*\n)+)", text, re.M)
    keys = re.findall(r"^\| (.*?) \|", "".join(tables), re.M)
    explained = sorted(re.findall(r"`(\w+)`", " ".join(keys)))
    specs = [
        spec
        for spec in params_page.specs().values()
        if (spec.task.subject == "model") == takes_model
    ]
    assert explained == sorted({key for spec in specs for key in spec.params.model_fields})


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    links = [
        (page.parent / name if name else page, anchor)
        for page in PAGES
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert sum(bool(anchor) for _, anchor in links) > 20
    assert [file for file, _ in links if not file.exists()] == []
    assert [(file.name, at) for file, at in links if at and at not in anchors_in(file)] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_every_source_file_that_the_architecture_names_is_there():
    names = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 20
    roots = ROOT, ROOT / "pipeline/rollyard"
    assert [name for name in names if not any((root / name).is_file() for root in roots)] == []
