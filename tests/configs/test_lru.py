from mlx_fill.configs.lru import Lru


def kept(cache):
    return [key for key in "abc" if cache.get(key) is not None]


def test_the_value_that_was_used_longest_ago_makes_room():
    for cache in (Lru(5, len), Lru(100, len, most_items=2), Lru(2)):
        cache.put("a", "xx")
        cache.put("b", "xx")
        cache.get("a")
        cache.put("c", "xx")
        assert kept(cache) == ["a", "c"]


def test_a_value_that_outweighs_the_cache_is_not_kept_and_leaves_no_stale_one():
    cache = Lru(5, len)
    cache.put("a", "x")
    cache.put("b", "x")
    assert cache.put("a", "too heavy") == "too heavy"
    assert kept(cache) == ["b"]


def test_a_value_is_made_once_and_outside_the_lock():
    cache = Lru(5)
    assert cache.fetch("a", lambda: cache.put("b", 1) + 1) == 2
    assert cache.fetch("a", lambda: 3) == 2
