import os
import shutil

import torch

from dino_extend import load_spec
from dino_extend.retention.disk_cache import Cache, content_key, open_cache

ENTRY = {"map": torch.zeros(10_000, dtype=torch.uint8)}


def holding(folder, entries):
    return Cache(folder, (entries + 0.5) * 10_000 / 10**9)


def path_of(folder, name):
    return folder / "features" / f"{content_key(name)}.safetensors"


def stored(folder, names="abcdefgh"):
    return "".join(name for name in names if path_of(folder, name).exists())


def hits(cache, names):
    """Reads each entry, and stores it if it is absent."""
    found = ""
    for name in names:
        if cache.get("features", content_key(name)) is None:
            cache.put("features", content_key(name), ENTRY)
        else:
            found += name
    return found


def earlier_run(folder, names):
    hits(Cache(folder), names)
    for time, name in enumerate(names):
        os.utime(path_of(folder, name), (time, time))


def test_no_damage_to_an_entry_goes_unnoticed(tmp_path):
    tensors = {"a": torch.ones(2, 3, dtype=torch.bfloat16), "b": torch.tensor(0.5), "c": torch.zeros(0, 4)}
    cache, key, path = Cache(tmp_path), content_key("a"), path_of(tmp_path, "a")
    cache.put("features", key, tensors)
    torch.testing.assert_close(cache.get("features", key), tensors)
    shutil.copy(path, path_of(tmp_path, "b"))
    assert cache.get("features", content_key("b")) is None
    data = path.read_bytes()
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            path.write_bytes(damaged)
            assert cache.get("features", key) is None
    assert hits(cache, "aa") == "a"


def test_other_runs_least_recently_used_entries_make_way(tmp_path):
    earlier_run(tmp_path, "abcd")
    assert hits(holding(tmp_path, 4), "aef") == "a"
    assert stored(tmp_path) == "adef"


def test_a_run_that_exceeds_the_cap_keeps_what_fits(tmp_path, caplog):
    cache = holding(tmp_path, 3)
    assert [hits(cache, order) for order in ("abcdef", "fedcba", "abcdef")] == ["", "cba", "abc"]
    assert caplog.text.count("raise train.retention.cache_size_gb") == 1


def test_processes_share_the_cap_and_spare_each_others_entries(tmp_path):
    earlier_run(tmp_path, "ab")
    first, second = holding(tmp_path, 3), holding(tmp_path, 3)
    first._cap._start = second._cap._start = 100  # file times are coarser than the clock
    hits(first, "c")
    hits(second, "a")
    hits(first, "de")
    hits(second, "f")
    assert stored(tmp_path) == "acd"


def test_a_lowered_cap_removes_only_entries(tmp_path):
    others = [tmp_path / name for name in ("datasets/a.png", "frames_v2/a/a.jpg", "models/model.safetensors")]
    for path in others:
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(50_000))
        os.utime(path, (0, 0))
    earlier_run(tmp_path, "abcd")
    spec = load_spec({"train": {"retention": {"cache_dir": tmp_path, "cache_size_gb": 25e-6}}})
    assert hits(open_cache(spec), "a") == "a"
    assert stored(tmp_path) == "ad" and all(path.exists() for path in others)
