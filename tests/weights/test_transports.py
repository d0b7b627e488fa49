import asyncio

import pytest
import torch

from rlray.errors import DisconnectedError, WeightsError
from rlray.weights.buckets import Weights
from rlray.weights.object_store import Delta, StoreReceiver, StoreSender, difference
from rlray.weights.update import PolicyVersion, WeightUpdate
from tests.weights.links import Listeners, OtherNodes


class Model:
    def __init__(self, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.tensors, self.dtype, self.version = {name: 0.02 * torch.randn(301, 333) for name in "abc"}, dtype, 0

    def weights(self):
        return Weights(self.tensors, self.dtype, 250_000)

    async def send(self, sender, lr=1e-6, lasting=False):
        """After a step of the size that Adam takes."""
        self.version += bool(lr)
        for tensor in self.tensors.values():
            tensor += lr * torch.randn_like(tensor).sign()
        self.sent = await asyncio.to_thread(sender.send, PolicyVersion(1, self.version), self.weights(), lasting)
        return WeightUpdate(PolicyVersion(1, self.version), self.sent.refs)

    async def arrives(self, receiver, snapshot):
        async with receiver.receive(snapshot) as buckets:
            expected = self.weights().buckets()
            return all(torch.equal(a.flat, b.flat) for a, b in zip(buckets, expected, strict=True))


@pytest.mark.parametrize(("lr", "most"), [(0, 1e-9), (1e-6, 0.11), (1e-5, 0.4)])
async def test_a_bf16_step_travels_as_a_small_exact_delta(lr, most):
    model, sender, store = Model(), StoreSender(OtherNodes("a"), True), OtherNodes("b")
    receiver = StoreReceiver(store, True)
    first = await model.send(sender)
    assert await model.arrives(receiver, first) and model.sent.transport == "full"
    whole, kept = model.sent.size, [bucket.flat.clone() for bucket in first.refs.whole]
    model.tensors["a"][0, :2] = torch.tensor([-0.0, float("nan")]) if lr else model.tensors["a"][0, :2]
    for _ in range(5):
        store.fetched.clear()
        model.version += not lr
        assert await model.arrives(receiver, await model.send(sender, lr))
        assert model.sent.transport == "delta" and sum(part.nbytes for part in store.fetched) == model.sent.size
        assert model.sent.size < most * whole
    assert all(torch.equal(bucket.flat, copy) for bucket, copy in zip(first.refs.whole, kept, strict=True))


async def test_a_newcomer_a_gap_and_the_learners_own_node_take_the_whole():
    model, sender = Model(), StoreSender(OtherNodes("a"), True)
    stores = {case: OtherNodes(node) for case, node in {"newcomer": "b", "gap": "b", "own node": "a"}.items()}
    receivers = {case: StoreReceiver(store, True) for case, store in stores.items()}
    assert await model.arrives(receivers["gap"], await model.send(sender))
    assert await model.arrives(receivers["own node"], await model.send(sender))
    snapshot = await model.send(sender)
    for case, receiver in receivers.items():
        assert await model.arrives(receiver, snapshot)
        assert not any(isinstance(part, Delta) for part in stores[case].fetched)


async def test_where_nearly_all_has_changed_or_deltas_are_off_the_whole_is_sent():
    for model, deltas in ((Model(torch.float32), True), (Model(), False)):
        sender = StoreSender(OtherNodes("a"), deltas)
        for _ in range(2):
            await model.send(sender, lr=1e-6 if model.dtype == torch.bfloat16 else 0.01)
        assert model.sent.transport == "full"


def test_a_delta_on_the_wrong_base_is_refused():
    versions = [next(Weights({"a": torch.eye(64) * k}, torch.float32, 1).buckets()) for k in (1, 2)]
    other = next(Weights({"a": torch.ones(64, 64)}, torch.float32, 1).buckets())
    with pytest.raises(WeightsError, match="differs from the learner's"):
        difference(*versions).apply(other)


async def test_a_broadcast_keeps_its_group_and_forms_anew_as_generators_come_and_go():
    model, listeners, groups = Model(), Listeners(), []
    for names in ("a", "a", "ab", "ab", "b"):
        listeners.receivers = {name: listeners.receivers.get(name) or listeners.add(name) for name in names}
        snapshot = await model.send(listeners.sender)
        assert model.sent.transport == snapshot.refs == "broadcast" and not listeners.sender.missed_someone()
        assert all([await model.arrives(receiver, snapshot) for receiver in listeners.receivers.values()])
        groups.append(listeners.ticket.group)
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4]


async def test_a_generator_that_came_after_the_broadcast_gets_that_version_from_the_store():
    model, listeners = Model(), Listeners()
    listeners.add("a")
    snapshot, late = await model.send(listeners.sender), listeners.add("late")
    with pytest.raises(DisconnectedError):
        await model.arrives(late, snapshot)
    assert listeners.sender.missed_someone()
    assert await model.arrives(late, await model.send(listeners.sender, lr=0, lasting=True))
    assert not listeners.sender.missed_someone()


@pytest.mark.parametrize("formed", [False, True])
async def test_when_a_receiver_fails_that_version_goes_through_the_store_and_the_next_is_broadcast(caplog, formed):
    model, listeners = Model(), Listeners(timeout=3)
    survivor, _ = listeners.add("a"), listeners.add("b")
    if formed:
        await model.send(listeners.sender)
    listeners.absent = {"b"}  # An injected fault: it answers the roll call, and then freezes.
    assert await model.arrives(survivor, await model.send(listeners.sender))
    assert model.sent.transport == "full" and "goes through the object store" in caplog.text
    del listeners.receivers["b"]
    await survivor.ready()
    assert await model.arrives(survivor, await model.send(listeners.sender)) and model.sent.transport == "broadcast"
