"""Restored equals fresh, and nothing in the folder can do harm."""

import errno
import stat
import time

import pytest

from mlx_fill.server.values.conversation import Message
from mlx_fill.server.values.generation import Sampling
from tests.support.serving import backend_for, generate
from tests.support.talk import ask
from tests.support.tiny import tiny, tiny_card

SYSTEM = Message("system", "A long opening that is worth keeping on disk. " * 8)
SAMPLING = Sampling(1, seed=3, logit_bias=dict.fromkeys(tiny_card().vocabulary().eos, -100.0))


def once(folder, question="Hi.", architecture="llama", system=SYSTEM, **settings):
    """One server's whole life."""
    with backend_for(lambda: tiny(architecture), tiny_card(), cache_dir=folder, **settings) as backend:
        return generate(backend, ask(system, question, max_tokens=20, sampling=SAMPLING))


@pytest.mark.parametrize("question", ["Hi.", "Something else."])
def test_restored_equals_fresh(tmp_path, architecture, question):
    once(tmp_path, "Hi.", architecture)
    restored, fresh = once(tmp_path, question, architecture), once(None, question, architecture)
    assert restored.ids == fresh.ids
    assert restored.tally.cached_tokens > restored.tally.prompt_tokens - 30


def test_quantised_caches_are_restored(tmp_path):
    first, again = once(tmp_path, kv_bits=8), once(tmp_path, kv_bits=8)
    assert again.tally.cached_tokens and again.ids == first.ids


def test_entries_are_private_and_written_while_the_server_runs(tmp_path):
    folder = tmp_path / "cache"
    with backend_for(lambda: tiny("llama"), tiny_card(), cache_dir=folder) as backend:
        generate(backend, ask(SYSTEM, "Hi.", max_tokens=2))
        deadline = time.monotonic() + 20
        while not (entries := list(folder.glob("*.npz"))) and time.monotonic() < deadline:
            time.sleep(0.02)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *entries)] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:9000] + b"oops" + data[9004:], lambda _: b""],
)
def test_a_damaged_entry_is_a_miss_and_a_log_line(tmp_path, caplog, damage):
    first = once(tmp_path)
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    again = once(tmp_path)
    assert (again.ids, again.tally.cached_tokens) == (first.ids, 0)
    assert path.name in caplog.text and not path.exists()


def test_a_half_written_entry_is_ignored_and_removed(tmp_path):
    once(tmp_path)
    [path] = tmp_path.iterdir()
    part = path.rename(path.with_suffix(".part"))
    assert once(tmp_path).tally.cached_tokens == 0
    assert not part.exists()


def test_a_full_disk_is_a_log_line(tmp_path, caplog, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numpy.savez", full)
    once(tmp_path)
    assert "No space left" in caplog.text and not list(tmp_path.iterdir())


def test_the_folder_stays_under_its_cap_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.npz").write_text("mine")
    once(tmp_path)
    cap = 2.5 * max(path.stat().st_size for path in tmp_path.iterdir())
    for number in range(4):
        once(tmp_path, system=Message("system", f"{number} {SYSTEM.content}"), cache_dir_gb=cap / 1e9)
    assert (
        len(list(tmp_path.glob("mlx-fill-*"))) > 1
        and sum(p.stat().st_size for p in tmp_path.iterdir()) <= cap
    )
    assert (tmp_path / "notes.npz").read_text() == "mine"
