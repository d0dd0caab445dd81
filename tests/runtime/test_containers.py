"""The walk over containers that pipelines and `torch.call` share."""

import gc
import weakref
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from streamrt._support.containers import Tree, leaves, map_leaves


@dataclass
class Leaf:
    number: int


def bump(value):
    return map_leaves(lambda leaf: Leaf(leaf.number + 1), value, Leaf)


class Mirror(OrderedDict):
    """Keeps each item as an attribute too, and refuses updates, as a model's output does."""

    def __init__(self, *, x, name):
        for key, value in {"x": x, "name": name}.items():
            self[key] = value
            setattr(self, key, value)

    def update(self, *args):
        raise AssertionError


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Encoding(UserDict):
    def __getattr__(self, name):
        return self.data[name]


class Wrapper(MutableMapping):
    __slots__ = ("_store",)

    def __init__(self, **items):
        self._store = items

    def _items(self):
        return self._store

    def __getitem__(self, key):
        return self._items()[key]

    def __setitem__(self, key, value):
        self._items()[key] = value

    def __delitem__(self, key):
        del self._items()[key]

    def __iter__(self):
        return iter(self._items())

    def __len__(self):
        return len(self._items())


class Hidden(Wrapper):
    def __init__(self, **items):
        self._store = SimpleNamespace(**items)

    def _items(self):
        return vars(self._store)


class Indexed(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.order = list(items)

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.order.append(key)


def defaults(**items):
    return defaultdict(list, items)


def chain(**items):
    return ChainMap({}, items)


MAPPINGS = [dict, OrderedDict, Counter, UserDict, defaults, chain]
MAPPINGS += [Mirror, OwnDict, Dotted, Encoding, Wrapper, Hidden, Indexed]


@pytest.mark.parametrize("make", MAPPINGS)
def test_a_mapping_is_rebuilt_as_its_own_type_and_shares_nothing(make):
    names = ["a"]
    old = make(x=Leaf(1), name=names)
    new = bump(old)
    assert type(new) is type(old)
    assert list(new.items()) == [("x", Leaf(2)), ("name", names)]
    assert new["name"] is names
    new["more"] = 1
    assert dict(old) == {"x": Leaf(1), "name": names}


@pytest.mark.parametrize("make", MAPPINGS)
def test_a_tree_keeps_no_other_reference_to_a_leaf(make):
    tree = Tree([make(x=(Leaf(1),), name="a")], Leaf)
    if make is OwnDict:  # which is a cycle
        gc.collect()
    old = weakref.ref(tree.leaves[0])
    tree.leaves[0] = 5
    assert old() is None
    assert tree.build()[0]["x"] == (5,)


@pytest.mark.parametrize("make", MAPPINGS)
def test_a_container_with_nothing_to_convert_is_passed_as_it_is(make):
    value = make(x=[1, (2, {})], name="a")
    assert bump(value) is value
    assert bump([value, Leaf(1)])[0] is value
    value = make(x=Leaf(1), name="a")
    assert map_leaves(lambda leaf: leaf, value, Leaf) is value


@pytest.mark.parametrize("make", [Mirror, OwnDict, Dotted, Encoding])
def test_attributes_follow_their_items(make):
    new = bump(make(x=[Leaf(1)], name="a"))
    assert new.x is new["x"]
    assert new.x == [Leaf(2)]


def test_other_state_is_kept():
    assert bump(defaults(x=Leaf(1)))["missing"] == []
    old = Indexed(x=Leaf(1))
    new = bump(old)
    new["y"] = 0
    assert (old.order, new.order) == (["x"], ["x", "y"])


def test_subclasses_of_tuple_and_list():
    class Pair(tuple):
        def __new__(cls, first, second):
            pair = super().__new__(cls, (first, second))
            pair.first = first
            return pair

    class Row(list):
        def __init__(self, only):
            super().__init__([only])

    point = namedtuple("point", "x y")
    new = bump(Row(point(Pair(Leaf(1), 2), 3)))
    assert [type(new), type(new[0]), type(new[0].x)] == [Row, point, Pair]
    assert new == [((Leaf(2), 2), 3)]
    assert new[0].x.first is new[0].x[0]


def test_a_struct_sequence():
    torch = pytest.importorskip("torch")
    new = map_leaves(torch.Tensor.tolist, torch.tensor([[1, 5]]).max(1), torch.Tensor)
    assert type(new) is torch.return_types.max
    assert (new.values, new.indices) == ([5], [1])


def test_leaves_come_in_order_and_once():
    a, b, c = map(Leaf, range(3))
    assert leaves([a, {"k": (b, a)}, c, {3}], Leaf) == [a, b, c]
    assert leaves([a, b], lambda x: x is b) == [b]
    assert leaves(a, Leaf) == [a]


def test_shared_containers_stay_shared_and_are_walked_once():
    value = [Leaf(1)]
    for _ in range(100):
        value = (value, value)
    new = bump(value)
    for _ in range(100):
        assert new[0] is new[1]
        new = new[0]
    assert new == [Leaf(2)]


def test_cycles():
    inner = []
    outer = (inner, Leaf(1))
    inner.append((outer,))
    new = bump(outer)
    assert new[1] == Leaf(2)
    assert new[0][0][0] is new
    assert inner[0][0] is outer


@pytest.mark.parametrize("kind", [list, tuple])
def test_deep_nesting(kind):
    value = Leaf(1)
    for _ in range(5000):
        value = kind([value])
    assert leaves(bump(value), Leaf) == [Leaf(2)]


def test_mappings_that_cannot_be_rebuilt_are_refused():
    class Endless(Hidden):
        def __getitem__(self, key):
            return Endless(left=0, right=0)

    with pytest.raises(ValueError, match="without end"):
        bump(Endless(left=0))
    knot = Hidden(x=Leaf(1))
    knot["self"] = knot
    with pytest.raises(ValueError, match="holds itself"):
        bump(knot)


def test_a_mapping_that_makes_its_leaves_on_demand_becomes_a_dict():
    class Lazy(Wrapper):
        def __getitem__(self, key):
            return Leaf(self._store[key])

    assert bump(Lazy(x=1)) == {"x": Leaf(2)}


def test_later_changes_do_not_show_in_a_tree():
    kept, log = [], [1]
    value = {"x": Leaf(1), "log": (log,), "kept": kept}
    tree = Tree(value, Leaf, snapshot=lambda container: container is not kept)
    value["x"] = None
    log.append(2)
    assert tree.build() == {"x": Leaf(1), "log": ([1],), "kept": []}
    assert tree.build()["kept"] is kept
    assert tree.build()["log"][0] is not tree.build()["log"][0]
