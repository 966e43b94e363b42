"""Checkpoints between a worker and the driver's disk, as they travel on a cluster."""

import os

import pytest

from rollyard.cluster.driver_disk import driver_disk, serving_disk
from rollyard.core.errors import StoreError
from rollyard.storage.checkpoints import Checkpoints
from rollyard.storage.files import Disk


def test_a_checkpoint_of_several_parts_goes_through_the_actor_and_back(tmp_path):
    (state := tmp_path / "state/inner").mkdir(parents=True)
    (state / "weights").write_bytes(weights := os.urandom(20 * 2**20))
    with serving_disk():
        disk = driver_disk()
        assert type(disk) is not Disk
        remote = Checkpoints(tmp_path / "checkpoints", disk)
        Checkpoints(remote.folder).commit(remote.put(state.parent))
        assert remote.get(tmp_path / "restored") == []
        with pytest.raises(StoreError, match="No such file"):
            Checkpoints(tmp_path / "unmounted/checkpoints", disk).put(state)
    assert (tmp_path / "restored/inner/weights").read_bytes() == weights
