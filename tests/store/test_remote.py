"""A run's folder on a real S3-compatible server."""

import os
import subprocess
import sys

import pytest

from rlray import UserError
from rlray.cli import main
from rlray.store import remote, transfers
from rlray.store.checkpoints import add_files
from rlray.store.run_folder import RunFolder
from tests import runs
from tests.store.s3_server import set_faults


def fill(folder):
    return add_files(folder, lambda local: (local / "weights").write_text("intact"))


def fill_and_fail(folder):
    fill(folder)
    raise ConnectionError


def test_an_upload_that_was_cut_short_is_no_checkpoint_and_a_damaged_one_is_moved_aside(bucket):
    folder = RunFolder(bucket)
    for step in (1, 2):
        folder.checkpoints.write(step, False, fill)
    with pytest.raises(ConnectionError):
        folder.checkpoints.write(3, False, fill_and_fail)
    (folder.root / "checkpoints/step-000002/weights").write(b"broken")
    checkpoint = folder.checkpoints.newest_intact()
    copy = checkpoint.location.fetch(owner=checkpoint)
    assert (checkpoint.step, (copy / "weights").read_text()) == (1, "intact")
    folder.roll_back(1)
    assert (folder.root / "checkpoints").names() == ["step-000001"]
    assert (folder.root / "damaged/step-000002/weights").read() == b"broken"
    del checkpoint
    assert not copy.exists()


def test_a_second_driver_cannot_enter_a_live_run_but_can_enter_a_killed_one(configure, bucket, monkeypatch, capsys):
    config = configure(output=bucket)
    with RunFolder(bucket).driving(config) as status:
        with pytest.raises(UserError, match="another rlray is running"), RunFolder(bucket).driving(config):
            pass
        assert main(["scale", bucket, "3"]) == 0
        assert status.exchange({"state": "running", "step": 2, "actors": []}) == 3
        assert main(["status", bucket]) == 0
        assert "running at step 2" in capsys.readouterr().out
    script = "import os, sys; from rlray.store.remote import Remote\nwith Remote(sys.argv[1]).lock(): os._exit(0)"
    subprocess.run([sys.executable, "-c", script, f"{bucket}/.driver.lock"], check=True)
    assert RunFolder(bucket).status.read()["state"] == "running"
    monkeypatch.setattr(remote, "LEASE_SECONDS", 3)
    with RunFolder(bucket).driving(config):
        assert RunFolder(bucket).status.read()["state"] == "starting"


async def test_a_branch_starts_from_a_run_in_a_bucket(configure, bucket, tmp_path):
    train = {"steps": 3, "max_staleness": 0}
    await runs.train(configure(output=bucket, train=train, checkpoint={"every": 2}))
    branch = configure(init_from=f"{bucket}@2", train=train)
    await runs.train(branch)
    assert main(["export", bucket, str(tmp_path / "exported")]) == 0
    assert runs.weight_distance(branch.output / "model", tmp_path / "exported") < 1e-5


def test_reads_and_writes_wait_out_an_outage_and_a_poll_does_not(s3, bucket):
    file = RunFolder(bucket).root / "file"
    refusals = 7  # The pauses between that many tries add up to 3 s.
    refused = set_faults(s3, refusals=refusals)
    with pytest.raises(OSError):
        file.impatient.write(b"lost")
    refused_to_the_poll = set_faults(s3, refusals=refusals) - refused
    file.write(b"kept")
    set_faults(s3, refusals=refusals)
    assert file.read() == b"kept"
    assert set_faults(s3) == refused + refused_to_the_poll + 2 * refusals


def test_files_arrive_whole_from_parallel_parts(bucket, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", 1000)
    contents = {"empty": b"", "one part": os.urandom(1000), "deep/many parts": os.urandom(50_001)}
    folder = RunFolder(bucket).root
    for name, content in contents.items():
        (folder / name).write(content)
    copy = folder.fetch(owner=folder)
    assert {name: (copy / name).read_bytes() for name in contents} == contents


def test_a_missing_bucket_is_the_users_error(bucket):
    with pytest.raises(UserError, match="cannot write to s3://absent/run"):
        RunFolder("s3://absent/run").create()


def test_without_credentials_gcs_is_refused_before_its_sdk_would_ask_the_metadata_address(monkeypatch, tmp_path):
    monkeypatch.setattr(remote.fs, "GcsFileSystem", None)  # So that a fault here could not send that request.
    monkeypatch.setattr(os, "environ", {"CLOUDSDK_CONFIG": str(tmp_path)})
    with pytest.raises(UserError, match="Set GOOGLE_APPLICATION_CREDENTIALS"):
        RunFolder("gs://bucket/run").create()
