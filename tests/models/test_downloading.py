"""Which files are fetched from the hub, whose place a folder takes."""

import fnmatch
import json
import shutil

import huggingface_hub
import pytest

from autopar.models import from_pretrained
from autopar.models.pretrained import INDEX, locate
from tests.models import tiny

COMMIT = "a" * 40


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The repository, and its snapshot in the cache."""
    remote, cached = tmp_path / "remote", tmp_path / "models--some--model" / "snapshots" / COMMIT
    cached.mkdir(parents=True)

    def snapshot_download(name, repo_type, revision, allow_patterns):
        for file in remote.iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cached)
        return str(cached)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return remote, cached


def test_a_partly_filled_cache_of_a_commit_is_completed(folders):
    remote, cached = folders
    tiny.save(remote, tiny.LLAMA)
    tiny.save(cached, tiny.LLAMA)
    (remote / "tokenizer.json").write_text("{}")
    assert (locate("some/model", COMMIT) / "tokenizer.json").exists()


@pytest.mark.parametrize("index", [INDEX, "tuned.safetensors.index.json"])
def test_the_shards_that_the_index_names_are_fetched_and_no_others(folders, index):
    remote, cached = folders
    weights = tiny.save(remote, tiny.LLAMA | ({} if index == INDEX else {"transformers_weights": index}))
    shutil.copy(remote / "model.safetensors", remote / "model-1-of-1.safetensors")
    (remote / "model.safetensors").rename(remote / "part[0].safetensors")
    (remote / index).write_text(json.dumps({"weight_map": dict.fromkeys(weights, "part[0].safetensors")}))
    assert from_pretrained("some/model").parameters_dict().keys() == weights.keys()
    assert {file.name for file in cached.iterdir()} == {"config.json", index, "part[0].safetensors"}
