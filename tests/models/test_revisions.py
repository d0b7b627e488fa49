"""A model's revision, with the real hub client against a stand-in for the hub on loopback."""

import json
import shutil
import time
from types import SimpleNamespace

import peft
import pytest
import yaml
from huggingface_hub import constants

from rlray import UserError, hub_download
from rlray.cli import main
from rlray.cluster import launch
from rlray.config import LoraConfig
from rlray.errors import UnavailableError
from rlray.models.hub import model_folder
from rlray.models.source import find_model, with_commits
from rlray.store.run_folder import RunFolder
from tests import runs
from tests import tiny as t
from tests.adapters import adapted
from tests.models.hub_server import serving
from tests.system.drivers import Command


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv("HF_ENDPOINT" if name == "ENDPOINT" else name, str(value))
        yield hub


def empty_the_cache():
    """Leaves this machine as a node that has never seen the model."""
    shutil.rmtree(constants.HF_HUB_CACHE)


async def pinned_run(config):
    """Trains in this process, after the driver's own steps. Returns the config that the actors got."""
    folder = RunFolder(config.output)
    config = with_commits(folder.continued(config), weights=False)
    assert await runs.train(config)
    return config


def test_a_models_code_is_downloaded_only_when_it_is_trusted_and_only_once(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "custom")
    (folder / "own.py").write_text("# A model's own code.")
    settings = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(settings))
    hub.push("org/model", folder)
    for trust in (False, True):
        assert (model_folder("org/model", trust) / "own.py").exists() == trust
        hub.requests.clear()
        assert (model_folder("org/model", trust) / "own.py").exists() == trust
        assert hub.requests == []


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", "COMMIT"])
def test_a_revision_is_downloaded_once_and_then_found_in_the_cache(hub, tiny, untied, revision):
    hub.push("org/model", untied)
    commit = hub.push("org/model", tiny, revision)
    name = f"org/model@{revision.replace('COMMIT', commit)}"
    assert runs.weight_distance(model_folder(name), tiny) == 0
    assert runs.weight_distance(model_folder("org/model"), untied) == 0
    hub.requests.clear()
    assert model_folder(name).name == commit
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "message"), [("org/model@v9", "did not give its revision v9"), ("org/model@", "a commit after its @")]
)
def test_a_wrong_revision_is_named(hub, tiny, name, message):
    hub.push("org/model", tiny)
    with pytest.raises(UserError, match=message):
        model_folder(name)


def test_a_folder_may_have_an_at_sign_in_its_name_and_gets_no_commit(configure, tiny, tmp_path):
    config = configure(model=shutil.copytree(tiny, tmp_path / "model@1"))
    assert with_commits(config, weights=True) == config


def test_the_driver_pins_without_downloading_weights_and_another_node_reads_that_commit(hub, configure, tiny, untied):
    first = hub.push("org/model", tiny)
    config = with_commits(configure(model="org/model"), weights=False)
    assert config.commits == {"org/model": first}
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    hub.push("org/model", untied)
    empty_the_cache()
    assert runs.weight_distance(model_folder("org/model"), untied) == 0
    assert runs.weight_distance(find_model(config.to_dict()).folder, tiny) == 0


@pytest.mark.parametrize(
    ("name", "branch"), [("org/model", "main"), pytest.param("org/model@beta", "beta", marks=pytest.mark.slow)]
)
async def test_a_resume_a_branch_and_an_export_keep_the_commit(hub, configure, tiny, untied, tmp_path, name, branch):
    first = hub.push("org/model", tiny, branch)
    settings = {"model": name, "lora": {"rank": 2}}
    await pinned_run(configure(**settings, train={"steps": 1}))
    second = hub.push("org/model", untied, branch)
    empty_the_cache()
    assert model_folder(name).name == second

    config = configure(**settings, train={"steps": 2})
    assert (await pinned_run(config)).commits == {name: first}
    assert main(["export", str(config.output), str(tmp_path / "exported")]) == 0
    adapter = config.output / "model/adapter"
    expected = peft.PeftModel.from_pretrained(t.load_plain(tiny), adapter)
    found = t.plain_logprobs(t.load_plain(tmp_path / "exported"), [5, 6, 7])[1:]
    assert found == pytest.approx(t.plain_logprobs(expected, [5, 6, 7])[1:], abs=1e-4)
    saved = json.loads((adapter / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("org/model", first)

    new_run = RunFolder(tmp_path / "new")
    assert new_run.continued(configure(**settings, init_from=f"{config.output}@2")).commits == {name: first}
    assert with_commits(new_run.continued(config), weights=False).commits == {name: second}
    folder = RunFolder(config.output)
    with pytest.raises(UserError, match=f"{first}' -> '{second}"):
        folder.check(folder.continued(configure(**settings, commits={name: second})))


async def test_a_run_that_was_stored_without_commits_resumes_from_the_cache(hub, configure, tiny, untied):
    first = hub.push("org/model", tiny)
    config = configure(model="org/model", train={"steps": 1})
    assert await runs.train(config)
    stored = json.loads((config.output / ".settings.json").read_text())
    del stored["commits"], stored["base_model"]
    (config.output / ".settings.json").write_text(json.dumps(stored))
    hub.push("org/model", untied)
    resumed = await pinned_run(configure(model="org/model", train={"steps": 2}))
    assert RunFolder(config.output).saved_config()["commits"] == resumed.commits == {"org/model": first}


def test_an_adapter_on_the_hub_and_its_base_are_both_pinned(hub, configure, tiny, untied, tmp_path):
    base = hub.push("org/base", tiny, "v1")
    hub.push("org/base", untied)
    adapted(tiny, LoraConfig(rank=2), seed=0).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "org/base", "revision": "v1"})
    )
    adapter = hub.push("org/adapter", tmp_path / "adapter")
    config = with_commits(configure(model="org/adapter"), weights=False)
    assert config.commits == {"org/adapter": adapter, "org/base@v1": base}

    hub.push("org/base", untied, "v1")
    hub.push("org/adapter", untied)
    empty_the_cache()
    source = find_model(config.to_dict())
    assert runs.weight_distance(source.folder, tiny) == runs.weight_distance(source.adapter, tmp_path / "adapter") == 0


def test_a_clusters_driver_that_cannot_get_the_model_warns_and_pins_nothing(hub, configure, caplog):
    config = configure(model="org/only-in-the-workers-caches")
    assert launch._with_commits_if_found(config) == config
    assert "No commit is pinned" in caplog.text


@pytest.mark.slow
def test_the_train_command_resumes_at_the_commit_that_it_began_with(hub, configure, tiny, untied, tmp_path):
    first = hub.push("org/model", tiny)
    for steps in (1, 2):
        config = configure(model="org/model", train={"steps": steps}, checkpoint={"snapshot_every": 1})
        command = Command(config, tmp_path / f"command-{steps}")
        assert command.process.wait(600) == 0
        hub.push("org/model", untied)
        empty_the_cache()
    assert yaml.safe_load((config.output / "config.yaml").read_text())["commits"] == {"org/model": first}
    runs.assert_exact(config.model_copy(update={"model": str(tiny)}))


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the hub's client would have slept."""
    slept = []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=slept.append, time=time.time))
    return slept


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("part", ["/api/", "model.safetensors"])
def test_a_download_waits_out_an_outage_of_the_hub(hub, tiny, pauses, status, part):
    hub.push("org/model", tiny)
    hub.refusals[part] = [status] * 20
    assert runs.weight_distance(model_folder("org/model"), tiny) == 0
    assert hub.refusals[part] == []
    assert sum(pauses) > 60


def test_a_hub_that_stays_down_is_not_the_users_error(hub, tiny, pauses):
    hub.push("org/model", tiny)
    hub.refusals["/"] = [503] * 1000
    with pytest.raises(UnavailableError, match="The hub is unavailable"):
        model_folder("org/model")
    assert 300 <= sum(pauses) <= hub_download.OUTAGES * 300
