"""What Rollyard needs on a cluster, and which of that a head with plain Ray lacks."""

from collections.abc import Mapping
from importlib.metadata import requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rollyard.errors import InputError

# As the `config` of a runtime environment. Ray's own ten minutes are too few to download torch.
INSTALLING = {"setup_timeout_seconds": 3600}


def rollyards_requirements() -> dict[str, Requirement]:
    """By name: its own, and those that Ray's extras add, which plain Ray comes without."""
    own = _of_package("rollyard", [""])
    (ray,) = (each for each in own if each.name == "ray")
    joined: dict[str, Requirement] = {}
    for each in [*own, *_of_package("ray", sorted(ray.extras))]:
        first = joined.setdefault(canonicalize_name(each.name), each)
        first.specifier &= each.specifier
        first.extras |= each.extras
        first.marker = None
    return joined


def to_install(installed: Mapping[str, str | None]) -> list[str]:
    """`installed` has the head's version of each of `rollyards_requirements`, or None."""
    needed = rollyards_requirements()
    unmet = {
        name: each
        for name, each in needed.items()
        if (version := installed.get(name)) is None
        or not each.specifier.contains(version, prereleases=True)
    }
    if "ray" in unmet:  # a job cannot bring another Ray than its cluster's
        raise InputError(
            f"The cluster runs Ray {installed.get('ray')}, and Rollyard needs "
            f"{needed['ray'].specifier}. Start the cluster with that version."
        )
    return list(map(str, unmet.values()))


def _of_package(name: str, extras: list[str]) -> list[Requirement]:
    listed = map(Requirement, requires(name) or [])
    return [
        each
        for each in listed
        if each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    ]
