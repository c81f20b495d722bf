import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.server.models.registry import residency as residency_module
from mlx_fill.server.models.registry.budget import Demand, divide
from mlx_fill.server.models.registry.residency import Residency
from mlx_fill.server.models.registry.slots import Slot
from mlx_fill.server.values.generation import QueueFullError
from mlx_fill.server.values.listing import ModelLoadError
from tests.server.api.support import eventually


class House:
    """Models that are only sizes. It fails if they ever take more than the budget."""

    def __init__(self, budget, sizes):
        self.residency, self.inside, self.loads, self.broken = Residency(budget), set(), [], set()
        self._budget, self._sizes = budget, sizes
        self.slots = {
            name: Slot(name, lambda name=name: self._load(name), size, 100) for name, size in sizes.items()
        }
        self.residency.open(list(self.slots.values()))

    def _load(self, name):
        self.loads.append(name)
        if name in self.broken:
            raise UserError("Its file is cut short.")
        self.inside.add(name)
        assert sum(map(self._sizes.get, self.inside)) <= self._budget
        return type("Resident", (), {"close": lambda _: self.inside.remove(name)})()

    def ask(self, name):
        return self.residency.claim(self.slots[name])

    def hold(self, name):
        claim = self.ask(name)
        claim.ready.result(10)
        return claim

    def use(self, *names):
        for name in names:
            self.hold(name).release()


@pytest.fixture
def house():
    with ExitStack() as stack:

        def make(budget, **sizes):
            made = House(budget, sizes)
            stack.enter_context(closing(made.residency))
            return made

        yield make


def still_waits(claim):
    time.sleep(0.05)
    return not claim.ready.done()


def test_least_recently_used_makes_room_and_no_more_leave_than_must(house):
    models = house(21, a=10, b=10, c=10, small=1)
    models.use("small", "b", "a", "c")
    assert models.inside == {"small", "a", "c"}


def test_neither_a_pinned_nor_a_busy_model_makes_room(house):
    models = house(3, pinned=1, busy=1, idle=1, new=1)
    models.slots["pinned"].pinned = True
    busy = models.hold("busy")
    models.use("idle")
    models.hold("new")
    assert models.inside == {"pinned", "busy", "new"}
    waiting = models.ask("idle")
    assert still_waits(waiting)
    busy.release()
    waiting.ready.result(10)
    assert models.inside == {"pinned", "new", "idle"}


def test_steady_requests_for_one_model_cannot_keep_another_out(house):
    models = house(1, a=1, b=1)
    long_reply, other = models.hold("a"), models.ask("b")
    beside = models.hold("a")  # The long reply holds up no request for its own model.
    long_reply.release()
    late = models.ask("a")
    assert still_waits(late)
    beside.release()
    other.ready.result(10)
    second = models.ask("b")
    for claim in (other, second):
        claim.release()
    late.ready.result(10)
    assert models.loads == ["a", "b", "a"]


def test_small_model_passes_a_swap_that_waits(house):
    models = house(11, a=10, b=10, small=1)
    models.hold("a")
    waiting = models.ask("b")
    models.use("small")
    assert not waiting.ready.done()


def test_withdrawn_claim_causes_no_swap_and_holds_nobody_up(house):
    models = house(1, a=1, b=1)
    first, withdrawn = models.hold("a"), models.ask("b")
    beside = models.hold("a")
    first.release()
    late = models.ask("a")
    withdrawn.release()
    late.ready.result(10)
    for claim in (beside, late):
        claim.release()
    assert still_waits(withdrawn) and models.loads == ["a"]


def test_failure_is_its_own_requests_alone_and_is_tried_again_later(house, monkeypatch):
    models = house(1, a=1, b=1)
    models.broken.add("b")
    for _ in range(2):
        with pytest.raises(ModelLoadError, match=r"b failed to load\. Its file is cut short"):
            models.use("b")
        models.use("a")
    assert (models.loads, models.slots["b"].state) == (["a", "b", "a"], "failed")
    models.broken.clear()
    monkeypatch.setattr(residency_module, "RETRY_SECONDS", 0)
    models.use("b")


def test_idle_model_leaves_unless_it_is_pinned_or_busy(house):
    models = house(3, pinned=1, busy=1, idle=1)
    models.slots["pinned"].pinned = True
    models.hold("busy")
    for slot in models.slots.values():
        slot.idle_seconds = 0.01
    models.use("idle")
    eventually(lambda: "idle" not in models.inside)
    assert models.inside == {"pinned", "busy"}


def test_waiting_claims_count_towards_the_queues_limit(house):
    models = house(1, a=1, b=1)
    models.hold("a")
    models.residency.claim(models.slots["b"], 100)
    with pytest.raises(QueueFullError):
        models.ask("b")


def test_every_claim_is_granted_and_no_held_model_leaves(house):
    models = house(10, a=7, b=6, c=3, d=2, e=1)

    def client(seed):
        rng = random.Random(seed)
        for _ in range(60):
            claim = models.ask(name := rng.choice("abcde"))
            if rng.random() < 0.8:
                claim.ready.result(20)
                threading.Event().wait(rng.random() / 1000)
                assert name in models.inside
            claim.release()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))


@pytest.mark.parametrize("seed", range(30))
def test_every_model_fits_beside_the_pinned_ones(seed):
    rng = random.Random(seed)
    demands = [Demand(str(n), rng.randrange(1, 60_000), rng.choice([None, None, 5000])) for n in range(4)]
    demands += [Demand("pinned", rng.randrange(1, 10_000), None, pinned=True) for _ in range(2)]
    sizes = [d.weight_bytes + room for d, room in zip(demands, divide(100_000, demands), strict=True)]
    assert all(size > demand.weight_bytes for size, demand in zip(sizes, demands, strict=True))
    assert max(sizes[:4]) + sum(sizes[4:]) <= 100_000


def test_encoder_stays_beside_a_model_that_takes_most_of_the_memory():
    large, other, encoder = divide(
        2400, [Demand("a", 1800, None), Demand("b", 1500, None), Demand("e", 10, 20)]
    )
    assert (large, other, encoder) == (570, 870, 20)


def test_model_that_can_never_fit_is_named():
    with pytest.raises(UserError, match="large and the pinned small would take"):
        divide(100, [Demand("small", 20, None, pinned=True), Demand("large", 90, None)])
