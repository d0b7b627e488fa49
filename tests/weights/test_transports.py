"""The weight transports, and the probe that verifies what they deliver."""

import asyncio
import math
from types import SimpleNamespace

import pytest
import torch

from rlray.errors import DisconnectedError, WeightsError
from rlray.generator.build import gpu_staging_limit
from rlray.weights.buckets import Weights
from rlray.weights.object_store import Delta, StoreReceiver, StoreSender, difference
from rlray.weights.update import PolicyVersion, Probe, WeightUpdate
from tests.patience import LONG_TIMEOUT, SHORT_TIMEOUT
from tests.weights.links import FakeObjectStore, LocalReceivers

PROBE = Probe(token_ids=list(range(16)), logprobs=[-10.0] * 15, tolerance=1e-3)


class Model:
    """Three random tensors that stand for a learner's weights."""

    def __init__(self, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.tensors = {name: 0.02 * torch.randn(301, 333) for name in "abc"}
        self.dtype = dtype
        self.version = 0

    def weights(self):
        return Weights(self.tensors, self.dtype, 250_000).stage()

    async def step_and_send(self, sender, lr=1e-6):
        """Moves every weight by `lr`, as Adam does, and sends the result as a new version."""
        self.version += 1
        for tensor in self.tensors.values():
            tensor += lr * torch.randn_like(tensor).sign()
        return await self.send(sender)

    async def send(self, sender, lasting=False):
        version = PolicyVersion(1, self.version)
        self.sent = await asyncio.to_thread(sender.send, version, self.weights(), lasting)
        return WeightUpdate(version, self.sent.refs)

    async def arrives(self, receiver, update):
        """Whether the receiver gets the current weights, bit for bit."""
        async with receiver.receive(update) as buckets:
            pairs = zip(buckets, self.weights().buckets(), strict=True)
            return all(torch.equal(received.flat, expected.flat) for received, expected in pairs)


def single_bucket(tensor):
    return next(Weights({"a": tensor}, torch.float32, 1).buckets())


@pytest.mark.parametrize(("lr", "max_share"), [(0, 1e-9), (1e-6, 0.11), (1e-5, 0.4)])
async def test_a_bf16_step_travels_as_a_small_exact_delta(lr, max_share):
    model = Model()
    sender = StoreSender(FakeObjectStore("a"), deltas=True)
    store = FakeObjectStore("b")
    receiver = StoreReceiver(store, deltas=True)
    first = await model.step_and_send(sender)
    assert await model.arrives(receiver, first)
    assert model.sent.transport == "full"
    full_size = model.sent.size
    first_copies = [bucket.flat.clone() for bucket in first.refs.buckets]
    if lr:
        model.tensors["a"][0, :2] = torch.tensor([-0.0, math.nan])

    for _ in range(5):
        store.fetched.clear()
        assert await model.arrives(receiver, await model.step_and_send(sender, lr))
        assert model.sent.transport == "delta"
        assert sum(delta.nbytes for delta in store.fetched) == model.sent.size
        assert model.sent.size < max_share * full_size
    for bucket, copy in zip(first.refs.buckets, first_copies, strict=True):
        assert torch.equal(bucket.flat, copy)


async def test_a_receiver_that_is_new_or_behind_or_on_the_learners_node_fetches_full_buckets():
    model = Model()
    sender = StoreSender(FakeObjectStore("a"), deltas=True)
    stores = {"new": FakeObjectStore("b"), "behind": FakeObjectStore("b"), "same node": FakeObjectStore("a")}
    receivers = {case: StoreReceiver(store, deltas=True) for case, store in stores.items()}
    assert await model.arrives(receivers["behind"], await model.step_and_send(sender))
    assert await model.arrives(receivers["same node"], await model.step_and_send(sender))
    update = await model.step_and_send(sender)
    for case, receiver in receivers.items():
        assert await model.arrives(receiver, update)
        assert not any(isinstance(item, Delta) for item in stores[case].fetched)


@pytest.mark.parametrize(("dtype", "lr", "deltas"), [(torch.float32, 0.01, True), (torch.bfloat16, 1e-6, False)])
async def test_full_buckets_are_sent_if_nearly_all_has_changed_or_deltas_are_off(dtype, lr, deltas):
    model = Model(dtype)
    sender = StoreSender(FakeObjectStore("a"), deltas)
    for _ in range(2):
        await model.step_and_send(sender, lr)
    assert model.sent.transport == "full"


def test_a_delta_on_the_wrong_base_is_refused():
    delta = difference(single_bucket(torch.eye(64)), single_bucket(2 * torch.eye(64)))
    with pytest.raises(WeightsError, match="differs from the learner's"):
        delta.apply(single_bucket(torch.ones(64, 64)))


async def test_a_broadcast_keeps_its_process_group_until_generators_come_or_go():
    model = Model()
    receivers = LocalReceivers()
    groups = []
    for names in ("a", "a", "ab", "ab", "b"):
        receivers.by_name = {name: receivers.by_name.get(name) or receivers.add(name) for name in names}
        update = await model.step_and_send(receivers.sender)
        assert model.sent.transport == update.refs == "broadcast"
        assert not receivers.sender.missed_someone()
        for receiver in receivers.by_name.values():
            assert await model.arrives(receiver, update)
        groups.append(receivers.last_info.group)
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4]


async def test_a_broadcast_arrives_in_pieces_and_overwrites_the_one_before(monkeypatch):
    monkeypatch.setattr("rlray.weights.broadcast.PIECE_BYTES", 70_000)
    model = Model()
    receivers = LocalReceivers()
    receiver = receivers.add("a")
    addresses = []
    for _ in range(2):
        update = await model.step_and_send(receivers.sender, lr=0.01)
        assert await model.arrives(receiver, update)
        async with receiver.receive(update) as buckets:
            addresses.append([bucket.flat.data_ptr() for bucket in buckets])
    assert addresses[0] == addresses[1]


@pytest.mark.parametrize(
    ("transport", "vllm", "limit"),
    [
        ("collective", {}, 40),
        ("collective", {"gpu_memory_utilization": 0.9}, 0),
        ("collective", {"kv_cache_memory_bytes": 9}, 0),
        ("auto", {}, 0),
    ],
)
def test_a_broadcast_may_take_a_quarter_of_the_gpus_unless_the_user_has_sized_vllm(
    configure, monkeypatch, transport, vllm, limit
):
    # Two GPUs are faked.
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(total_memory=80))
    config = configure(weights={"transport": transport}, generators={"engine": "vllm", "vllm": vllm})
    assert gpu_staging_limit(config) == limit


async def test_a_generator_that_came_after_the_broadcast_gets_that_version_from_the_store():
    model = Model()
    receivers = LocalReceivers()
    receivers.add("a")
    update = await model.step_and_send(receivers.sender)
    late = receivers.add("late")
    with pytest.raises(DisconnectedError):
        await model.arrives(late, update)
    assert receivers.sender.missed_someone()
    assert await model.arrives(late, await model.send(receivers.sender, lasting=True))
    assert not receivers.sender.missed_someone()


@pytest.mark.parametrize("group_exists", [False, True])
async def test_when_a_receiver_fails_that_version_goes_through_the_store_and_the_next_is_broadcast(
    caplog, group_exists
):
    model = Model()
    receivers = LocalReceivers(timeout=SHORT_TIMEOUT)
    survivor = receivers.add("a")
    receivers.add("b")
    if group_exists:
        await model.step_and_send(receivers.sender)
    receivers.frozen = {"b"}
    assert await model.arrives(survivor, await model.step_and_send(receivers.sender))
    assert model.sent.transport == "full"
    assert "goes through the object store" in caplog.text

    del receivers.by_name["b"]
    receivers.sender._timeout = LONG_TIMEOUT
    await survivor.ready()
    assert await model.arrives(survivor, await model.step_and_send(receivers.sender))
    assert model.sent.transport == "broadcast"


async def test_a_broadcast_that_keeps_failing_is_left_alone_for_a_while(monkeypatch, caplog):
    def out_of_memory(self, layouts):  # An injected fault.
        raise RuntimeError("out of memory")

    monkeypatch.setattr("rlray.weights.broadcast.VERSIONS_TO_SKIP", 2)
    model = Model()
    receivers = LocalReceivers(timeout=0.5)
    receiver = receivers.add("a")
    transports = []
    with monkeypatch.context() as patch:
        patch.setattr(type(receiver), "_allocate", out_of_memory)
        for _ in range(3):
            assert await model.arrives(receiver, await model.step_and_send(receivers.sender))
    receivers.sender._timeout = 30
    for _ in range(3):
        assert await model.arrives(receiver, await model.step_and_send(receivers.sender))
        transports.append(model.sent.transport)
    assert transports == ["full", "full", "broadcast"]
    assert "So do the next 2" in caplog.text


@pytest.mark.parametrize(("slab_bytes", "slabs"), [(1, 3), (450_000, 2), (2**32, 1)])
def test_staged_buckets_share_slabs_and_equal_unstaged_ones(monkeypatch, slab_bytes, slabs):
    monkeypatch.setattr("rlray.weights.buckets.SLAB_BYTES", slab_bytes)
    weights = Weights(Model().tensors, torch.bfloat16, 250_000)
    staged = list(weights.stage().buckets())
    assert len({bucket.data.base.untyped_storage().data_ptr() for bucket in staged}) == slabs
    assert all(torch.equal(a.flat, b.flat) for a, b in zip(staged, weights.buckets(), strict=True))


def test_the_probe_tolerates_one_ill_conditioned_token_but_not_a_small_shift_of_all():
    assert PROBE.gap([-10.03] + [-10.00001] * 14) < PROBE.tolerance
    assert PROBE.gap([-10.002] * 15) > PROBE.tolerance


def test_a_single_nan_fails_the_probe():
    assert PROBE.gap([-10.0] * 14 + [math.nan]) > PROBE.tolerance
