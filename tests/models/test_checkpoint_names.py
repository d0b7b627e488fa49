"""A model's tensors in memory, under the names and in the shapes of its checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

from rlray.models.checkpoint_names import as_stored, stored_parts
from rlray.models.spec import ModelSpec
from rlray.models.wrappers import is_wrapper
from tests import tiny as t
from tests.families import FAMILIES, make_family


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_of_an_update_are_the_checkpoints_tensors_and_no_copies(tmp_path, family):
    spec = ModelSpec(make_family(tmp_path, family))
    buckets = t.buckets_of(spec.load(torch.float32))
    tensors = [pair for bucket in buckets for pair in bucket.tensors()]
    parts = dict(as_stored(tensors, stored_parts(spec.skeleton(torch.float32))))

    in_files = load_file(tmp_path / "model.safetensors")
    left_out = in_files.keys() - parts.keys()
    assert bool(left_out) == is_wrapper(spec.architecture)
    assert not any("language_model" in name for name in left_out)
    storages = {bucket.flat.untyped_storage().data_ptr() for bucket in buckets}
    for name, part in parts.items():
        assert torch.equal(part, in_files[name].float())
        assert part.untyped_storage().data_ptr() in storages
