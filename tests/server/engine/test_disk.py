"""Restored equals fresh, and nothing in the folder can do harm."""

import errno
import os
import shutil
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from mlx_fill.server.engine.model.loading import fingerprint
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.values.conversation import Conversation, Message
from mlx_fill.server.values.generation import Limits, Sampling
from tests.support.serving import Generation, backend_for, generate
from tests.support.talk import ask
from tests.support.tiny import save_tiny, tiny, tiny_card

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


def agent(number, *later):
    return ask(
        Message("system", f"{number} {SYSTEM.content}"), "Hi.", *later, max_tokens=4, sampling=SAMPLING
    )


@pytest.mark.parametrize("architecture", ["qwen3_5", "gpt_oss"])
def test_an_entry_of_format_1_opens(tmp_path, architecture):
    """These files were written by commit bbe7685."""
    folder = shutil.copytree(Path(__file__).with_name("format_1") / architecture, tmp_path / "cache")
    [stored] = [np.load(path)["tokens"].tolist() for path in folder.iterdir()]
    for prompt in ([*stored, 5, 6], [*stored[:-14], 5, 6]):  # From its end, and from a checkpoint.
        request = Conversation(raw_prompts=(tuple(prompt),), sampling=SAMPLING, limits=Limits(10))
        replies = []
        for cache_dir in (folder, None):
            with backend_for(lambda: tiny(architecture), tiny_card(), cache_dir=cache_dir) as backend:
                replies.append(generate(backend, request))
        assert replies[0].ids == replies[1].ids
        assert replies[0].tally.cached_tokens > len(prompt) - 30


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "gemma4_text"])
def test_agents_over_the_budget_all_hit_the_disk_with_no_pause(tmp_path, architecture):
    memory_gb = 2.5 * Model(tiny(architecture)).footprint.bytes_for(300) / 1e9
    with backend_for(
        lambda: tiny(architecture), tiny_card(), cache_dir=tmp_path, memory_gb=memory_gb
    ) as backend:
        for later in ((), (Message("assistant", "Yes."), "Go on."), (Message("assistant", "Yes."), "Again.")):
            tallies = [g.wait().tally for g in [Generation(backend, agent(n, *later)) for n in range(9)]]
            assert [tally.cached_tokens > 200 for tally in tallies] == [bool(later)] * 9


def test_the_newest_entries_are_kept(tmp_path):
    once(tmp_path / "one")
    cap = 3.5 * max(path.stat().st_size for path in (tmp_path / "one").iterdir())
    settings = {"cache_dir": tmp_path / "all", "cache_dir_gb": cap / 1e9}
    with backend_for(lambda: tiny("llama"), tiny_card(), **settings) as backend:
        for number in range(8):
            generate(backend, agent(number))
    with backend_for(lambda: tiny("llama"), tiny_card(), **settings) as backend:
        cached = [generate(backend, agent(number)).tally.cached_tokens for number in (7, 6, 5, 0)]
    assert [count > 200 for count in cached] == [True, True, True, False]


def test_only_the_needed_blocks_are_read_and_not_on_the_engines_thread(tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_fill.server.engine.cache.serialise._BLOCK_TOKENS", 64)
    once(tmp_path, "A long question. " * 60)
    read, fetch = [], np.lib.npyio.NpzFile.__getitem__

    def noted(file, name):
        read.append((name, threading.current_thread().name))
        return fetch(file, name)

    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", noted)
    cached = once(tmp_path, "Hi.").tally.cached_tokens
    blocks = [(int(name.partition(".")[2]), thread) for name, thread in read if "." in name]
    assert max(blocks)[0] == (cached - 1) // 64
    assert all(thread.startswith("cache-reader") for _, thread in blocks)


def test_a_passing_error_deletes_nothing(tmp_path, monkeypatch):
    once(tmp_path)
    [path] = tmp_path.iterdir()

    def crowded(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with backend_for(lambda: tiny("llama"), tiny_card(), cache_dir=tmp_path) as backend:
        monkeypatch.setattr("numpy.load", crowded)
        assert generate(backend, ask(SYSTEM, "Hi.", max_tokens=1)).tally.cached_tokens == 0
    assert path.exists()


def test_a_deleted_folder_is_made_again(tmp_path):
    with backend_for(lambda: tiny("llama"), tiny_card(), cache_dir=tmp_path / "cache") as backend:
        shutil.rmtree(tmp_path / "cache")
        generate(backend, agent(0))
    assert list((tmp_path / "cache").glob("*.npz"))


def test_only_the_models_own_files_void_its_entries(tmp_path):
    folder, module = save_tiny(tmp_path), tiny("llama")
    before = fingerprint(folder, module, None)
    (folder / ".DS_Store").write_text("icons")
    after = fingerprint(folder, module, None)
    assert after.current == before.current and before.of_format_1[0] in after.of_format_1
    os.utime(folder / "model.safetensors", (1, 1))
    assert fingerprint(folder, module, None).current != before.current
