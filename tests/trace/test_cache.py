from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.trace.small import LLAMA, job_of
from vramfit.estimator import assess
from vramfit.trace import cache


@pytest.fixture
def answer(capsys):
    """The estimate as a fresh process would find it, and the number of traces that took."""

    def call(config=LLAMA, **options):
        cache._in_memory.clear()
        return assess(job_of(config, **options)), capsys.readouterr().err.count("Tracing")

    return call


def test_a_repeat_is_read_back_whole(answer):
    first, traces = answer()
    assert traces == 1
    assert answer() == (first, 0)


def test_what_only_the_replay_uses_costs_no_trace(answer):
    answer()
    assert answer(gpu="A100-40GB", headroom=0.1, expandable_segments=True)[1] == 0


@pytest.mark.parametrize("change", [{"lora_r": 8}, {"gpu": "H100-80GB"}, {"config": LLAMA | {"vocab_size": 999}}])
def test_another_run_is_traced(answer, change):
    answer()
    assert answer(**change)[1] == 1


@pytest.mark.parametrize("name", ["importable", "_own_code"])
def test_new_code_makes_an_entry_stale(answer, monkeypatch, name):
    answer()
    monkeypatch.setattr(cache, name, lambda: "newer")
    assert answer()[1] == 1


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one digit changed": lambda data: data.replace(b"4000", b"4001", 1),
    "binary": lambda data: bytes(range(256)),
    "written twice": lambda data: data + data,
    "another format": lambda text: text.replace(b"vramfit ", b"vramfit 2 ", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(answer, cache_folder, damage):
    first, _ = answer()
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert answer() == (first, 1)
    assert answer() == (first, 0)


def test_an_entry_under_another_runs_name_is_rebuilt(answer, cache_folder):
    first, _ = answer()
    (entry,) = cache_folder.iterdir()
    answer(lora_r=8)
    (other,) = set(cache_folder.iterdir()) - {entry}
    other.replace(entry)
    assert answer() == (first, 1)


def test_writers_at_once_leave_one_whole_entry(answer, cache_folder):
    first, _ = answer()
    (entry,) = cache_folder.iterdir()
    whole = entry.read_bytes()

    def write_and_read(_):
        cache.store(entry.stem, first.workings.timeline)
        return entry.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(24))) == {whole}
    assert list(cache_folder.iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_costs_only_time(answer, cache_folder):
    cache_folder.parent.write_text("a file where the folder would be")
    assert answer() == answer()


def test_the_oldest_entries_go(answer, cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    for rank in (1, 2, 4):
        answer(lora_r=rank)
    assert len(list(cache_folder.iterdir())) == 2
    assert [answer(lora_r=rank)[1] for rank in (4, 1)] == [0, 1]
