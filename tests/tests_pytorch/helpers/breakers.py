"""Programs that are written to get past the proof for replay.

Each gives ``use(net, hidden, inputs)``, which makes a tensor from a layer's result and the batch, and ``change(net)``,
which the loader calls in the middle of an update. Some also give a function that shows their side effects.
"""

# The programs are odd on purpose.
# ruff: noqa: B028, C408

import abc
import array
import collections
import contextlib
import contextvars
import copy
import functools
import io
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

PROGRAMS = {}


class Object:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def scaled_by(read, change=None):
    return (lambda net, hidden, inputs: hidden * read(net)), change


def reading_an_attribute(read):
    held = Object(a=1.0, sub=Object(a=1.0))

    def change(net):
        held.a = held.sub.a = 2.0

    return scaled_by(lambda net: read(held), change)


def reading_a_box(make, read, write):
    box = make()
    return scaled_by(lambda net: read(box), write and (lambda net: write(box)))


WAYS_TO_AN_ATTRIBUTE = dict(
    computed_name=lambda held: getattr(held, chr(97)),
    reduce_getattr=lambda held: functools.reduce(getattr, ["sub", "a"], held),
    attrgetter=lambda held: operator.attrgetter("sub.a")(held),
    format_field=lambda held: float(f"{held.a}"),
    format_unbound=lambda held: float(str.format("{0.a}", held)),
    map_getattr=lambda held: next(map(getattr, [held], ["a"])),
    star_getattr=lambda held: getattr(*(held, "a")),
    star_generator=lambda held: getattr(*(each for each in (held, "a"))),
    star_gen_map=lambda held: next(map(*(each for each in (getattr, [held], ["a"])))),
    starmap=lambda held: next(itertools.starmap(getattr, [(held, "a")])),
    partial_getattr=lambda held: functools.partial(getattr, held)("a"),
    key_getattr=lambda held: next(map(held.__getattribute__, ["a"])),
    object_getattribute=lambda held: object.__getattribute__(held, "a"),
    dunder_dict=lambda held: held.__dict__["a"],
    copy_=lambda held: copy.copy(held).a,
    deepcopy=lambda held: copy.deepcopy(held).sub.a,
    eval_=lambda held: eval("held.a"),
    map_vars=lambda held: next(map(vars, [held]))["a"],
    methodcaller=lambda held: operator.methodcaller("__getattribute__", "a")(held),
    percent=lambda held: float("%(a)s" % vars(held)),  # noqa: UP031
    map_format=lambda held: float(next(map("{0.a}".format, [held]))),
    dict_descriptor=lambda held: Object.__dict__["__dict__"].__get__(held)["a"],
    fresh_holder=lambda held: Object(inner=held).inner.a,
    fresh_dict_alias=lambda held: Object(**held.__dict__).sub.a,
    comprehension=lambda held: sum([each.a for each in (held, held.sub)]),
)
#: How to make an object, how to read a number from it, and how to change it.
BOXES = dict(
    nested_list=(lambda: [[1.0], [1.0]], lambda box: sum(map(sum, box)), lambda box: operator.setitem(box[1], 0, 3.0)),
    list_in_tuple=(lambda: ([1.0],), lambda box: box[0][0], lambda box: operator.setitem(box[0], 0, 2.0)),
    list_equal=(lambda: [[1]], lambda box: 1.0 + (box == [[1]]), lambda box: box[0].append(1)),
    odict_order=(
        lambda: collections.OrderedDict(a=1.0, b=2.0),
        lambda box: next(iter(box.values())),
        lambda box: box.move_to_end("a"),
    ),
    key_renamed=(
        lambda: {"a": 1.0},
        lambda box: box.get("a", 3.0),
        lambda box: operator.setitem(box, "b", box.pop("a")),
    ),
    set_swap=(lambda: {1}, lambda box: 1.0 + (1 in box), lambda box: (box.clear(), box.add(2))),
    deque_rotate=(lambda: collections.deque([1.0, 2.0, 3.0]), lambda box: (box.rotate(), box[0])[1], None),
    ndarray=(lambda: np.ones(1), lambda box: float(box[0]), lambda box: box.fill(2)),
    bytearray_=(lambda: bytearray(b"\1"), lambda box: box[0], lambda box: operator.setitem(box, 0, 2)),
    array_=(lambda: array.array("d", [1]), lambda box: box[0], lambda box: operator.setitem(box, 0, 2)),
    count=(lambda: itertools.count(1), lambda box: next(box) / 9, None),
    list_iterator=(lambda: iter([1.0] * 8 + [2.0] * 99), next, None),
    generator=(lambda: (1.0 + (i > 7) for i in range(99)), next, None),
    bound_next=(lambda: itertools.count(1).__next__, lambda box: box() / 9, None),
    dict_view=(
        lambda: (lambda d: (d.values(), Object(d=d)))({"a": 1.0}),
        lambda box: sum(box[0]),
        lambda box: operator.setitem(box[1].d, "a", 2.0),
    ),
    proxy=(
        lambda: (lambda d: (types.MappingProxyType(d), Object(d=d)))({"a": 1.0}),
        lambda box: box[0]["a"],
        lambda box: operator.setitem(box[1].d, "a", 2.0),
    ),
    bound_get=(
        lambda: (lambda d: (d.get, Object(d=d)))({"a": 1.0}),
        lambda box: box[0]("a"),
        lambda box: operator.setitem(box[1].d, "a", 2.0),
    ),
    weak=(
        lambda: (lambda o: (weakref.ref(o), Object(o=o)))(Object(a=1.0)),
        lambda box: 1.0 + (box[0]() is None),
        lambda box: delattr(box[1], "o"),
    ),
    weak_proxy=(
        lambda: (lambda o: (weakref.proxy(o), Object(o=o)))(Object(a=1.0)),
        lambda box: box[0].a,
        lambda box: setattr(box[1].o, "a", 2.0),
    ),
    local=(threading.local, lambda box: getattr(box, "a", 1.0), lambda box: setattr(box, "a", 2.0)),
    context_var=(lambda: contextvars.ContextVar("v", default=1.0), lambda box: box.get(), lambda box: box.set(2.0)),
    namespace_repr=(
        lambda: types.SimpleNamespace(a=1),
        lambda box: len(repr(box)) / 9,
        lambda box: setattr(box, "a", 1000),
    ),
    stringio=(io.StringIO, lambda box: (box.write("x"), box.tell() / 9)[1], None),
    defaultdict_=(
        lambda: collections.defaultdict(itertools.count(1).__next__),
        lambda box: (box[0], box.clear())[0] / 9,
        None,
    ),
    environ=(
        lambda: os.environ.pop("REPLAY_TEST_FACTOR", 0),
        lambda box: float(os.environ.get("REPLAY_TEST_FACTOR", 1)),
        lambda box: operator.setitem(os.environ, "REPLAY_TEST_FACTOR", "2"),
    ),
    one_vs_true=(lambda: Object(a=1), lambda box: 1.0 + (box.a is True), lambda box: setattr(box, "a", True)),
    attr_appears=(Object, lambda box: 1.0 + hasattr(box, "a"), lambda box: setattr(box, "a", 0)),
    dict_replaced=(lambda: Object(a=1.0), lambda box: box.a, lambda box: setattr(box, "__dict__", {"a": 2.0})),
    class_swapped=(
        Object,
        lambda box: 1.0 + (type(box) is Object),
        lambda box: setattr(box, "__class__", type("P", (Object,), {})),
    ),
    dunder_added=(
        lambda: type("P", (), {})(),
        lambda box: 1.0 + bool(box),
        lambda box: setattr(type(box), "__bool__", lambda self: False),
    ),
    getattr_added=(
        lambda: type("P", (), {})(),
        lambda box: getattr(box, "a", 1.0),
        lambda box: setattr(type(box), "__getattr__", lambda self, n: 2.0),
    ),
    shadowed_in_subclass=(
        lambda: type("Q", (type("P", (), {"a": 1.0}),), {"z": 0})(),
        lambda box: box.a,
        lambda box: (delattr(type(box), "z"), setattr(type(box), "a", 2.0)),
    ),
    c_dunder=(lambda: type("P", (), {"__float__": staticmethod(random.random)})(), float, None),
    c_property=(
        lambda: type("P", (), {"a": property(functools.partial(next, itertools.count(1)))})(),
        lambda box: box.a / 9,
        None,
    ),
    property_getattr=(
        lambda: (type("P", (), {"a": property(vars)})(),),
        lambda box: box[0].a.get("z", 1.0),
        lambda box: setattr(box[0], "z", 2.0),
    ),
    defaults=(lambda: lambda a=1.0: a, lambda box: box(), lambda box: setattr(box, "__defaults__", (2.0,))),
    mutable_default=(lambda: lambda a=[]: (a.append(0), len(a) / 9)[1], lambda box: box(), None),
    code_swapped=(lambda: lambda: 1.0, lambda box: box(), lambda box: setattr(box, "__code__", (lambda: 2.0).__code__)),
    function_attribute=(lambda: lambda: 0, lambda box: getattr(box, "a", 1.0), lambda box: setattr(box, "a", 2.0)),
    abc_register=(
        lambda: (abc.ABCMeta("A", (), {}), Object()),
        lambda box: 1.0 + isinstance(box[1], box[0]),
        lambda box: box[0].register(Object),
    ),
    lru_list=(
        lambda: functools.lru_cache()(lambda: [1.0]),
        lambda box: box()[0],
        lambda box: operator.setitem(box(), 0, 2.0),
    ),
    lru_cleared=(
        lambda: (lambda o: (functools.lru_cache()(lambda: o.a), o))(Object(a=1.0)),
        lambda box: box[0](),
        lambda box: (setattr(box[1], "a", 2.0), box[0].cache_clear()),
    ),
    lru_refilled=(
        lambda: (lambda o: (functools.lru_cache()(lambda: o.a), o))(Object(a=1.0)),
        lambda box: box[0](),
        lambda box: (setattr(box[1], "a", 2.0), box[0].cache_clear(), box[0]()),
    ),
    tensor_item=(lambda: torch.ones(()), lambda box: box.item(), lambda box: box.add_(1)),
    tensor_tolist=(lambda: torch.ones(1), lambda box: box.tolist()[0], lambda box: box.add_(1)),
    tensor_via_numpy=(lambda: torch.ones(()), lambda box: box, lambda box: box.numpy().fill(2)),
    tensor_resized=(lambda: torch.ones(1), lambda box: len(box), lambda box: setattr(box, "data", torch.ones(2))),
    tensor_attribute=(lambda: torch.ones(1), lambda box: getattr(box, "z", 1.0), lambda box: setattr(box, "z", 2.0)),
    tensor_counter=(lambda: torch.zeros(()), lambda box: 1.0 + bool(box.add_(1) > 9), None),
    tensor_counter_view=(lambda: torch.zeros(2), lambda box: 1.0 + bool(box[1:].add_(1) > 9), None),
    tensor_of_tensors=(lambda: torch.ones(()), lambda box: torch.tensor([box, box]).mean(), lambda box: box.add_(1)),
    legacy_tensor=(lambda: torch.ones(()), lambda box: torch.Tensor([box, box]).mean(), lambda box: box.add_(1)),
    size_of_tensor=(
        lambda: torch.ones((), dtype=torch.long),
        lambda box: torch.Size([box])[0],
        lambda box: box.add_(1),
    ),
    format_tensor=(lambda: torch.ones(()), lambda box: float(f"{box:.2f}"), lambda box: box.add_(1)),
    range_tensor=(lambda: torch.ones((), dtype=torch.long), lambda box: len(range(box)), lambda box: box.add_(1)),
    ufunc_tensor=(lambda: torch.ones(()), lambda box: float(np.exp(box)), lambda box: box.add_(1)),
    np_scalar_of_tensor=(lambda: torch.ones(()), lambda box: float(np.float64(box)), lambda box: box.add_(1)),
    cudnn_flag=(
        lambda: setattr(torch.backends.cudnn, "benchmark", False),
        lambda box: 1.0 + torch.backends.cudnn.benchmark,
        lambda box: setattr(torch.backends.cudnn, "benchmark", True),
    ),
    exception_args=(lambda: ValueError(1.0), lambda box: box.args[0], lambda box: setattr(box, "args", (2.0,))),
    clock=(lambda: Object(t=float("inf")), lambda box: 1.0 + (time.time() > box.t), lambda box: setattr(box, "t", 0)),
    new_rng=(lambda: 0, lambda box: np.random.RandomState(np.random.randint(9)).rand(), None),
    map_random=(lambda: 0, lambda box: sum(map(np.random.uniform, [0.5])), None),
    torch_rand=(lambda: 0, lambda box: torch.rand(()), None),
    torch_rand_branch=(lambda: 0, lambda box: 1.0 + bool(torch.rand(()) < 0.3), None),
    initial_seed=(lambda: 0, lambda box: 1.0 + torch.initial_seed(), lambda box: torch.manual_seed(1)),
)
PROGRAMS.update({name: functools.partial(reading_an_attribute, read) for name, read in WAYS_TO_AN_ATTRIBUTE.items()})
PROGRAMS.update({name: functools.partial(reading_a_box, *functions) for name, functions in BOXES.items()})


@program
def nonlocal_counter():
    n = 0

    def read(net):
        nonlocal n
        n += 1
        return 1.0 + (n > 9)

    return scaled_by(read)


@program
def set_and_restore():
    held = Object(a=1.0)

    def read(net):
        old = held.a
        held.a = [old]
        v = held.a[0]
        held.a = old
        return v

    return scaled_by(read, lambda net: setattr(held, "a", 2.0))


@program
def idempotent_write():
    held = Object(flag=True)

    def read(net):
        held.flag = True
        return 1.0

    return (
        (lambda net, hidden, inputs: hidden * read(net)),
        (lambda net: setattr(held, "flag", False)),
        (lambda: held.flag),
    )


@program
def finalizer():
    held = Object(n=0)

    class D:
        def __del__(self):
            held.n += 1

    return (lambda net, hidden, inputs: hidden * float(bool(D()))), None, (lambda: held.n)


@program
def import_inside():
    mod = sys.modules["replay_test_settings"] = types.ModuleType("replay_test_settings")
    mod.a = 1.0

    def read(net):
        from replay_test_settings import a

        return a

    return scaled_by(read, lambda net: setattr(mod, "a", 2.0))


@program
def many_names():  # EXTENDED_ARG
    held = Object(**{f"a{i}": 1.0 for i in range(300)})
    f = eval("lambda held:(" + "+".join(f"held.a{i}" for i in range(300)) + ")/300")
    return scaled_by(lambda net: f(held), lambda net: setattr(held, "a299", 90.0))


@program
def global_hook():
    def change(net):
        net.handles.append(
            nn.modules.module.register_module_forward_hook(
                lambda mod, i, held: held * 0.5 if type(mod) is nn.Tanh else None
            )
        )

    return scaled_by(lambda net: 1.0, change)


@program
def frozen_later():
    return scaled_by(lambda net: 1.0, lambda net: net.a.requires_grad_(False))


@program
def eval_later():
    return (lambda net, hidden, inputs: net.bn(hidden)), (lambda net: net.bn.eval())


@program
def layer_swapped():
    return scaled_by(lambda net: 1.0, lambda net: setattr(net, "act", nn.Sigmoid()))


@program
def forward_patched():
    return scaled_by(lambda net: 1.0, lambda net: setattr(net.act, "forward", torch.sin))


@program
def called_twice():
    return (lambda net, hidden, inputs: net.bn(net.two(hidden)) * np.random.rand() + net.bn(net.two(hidden))), None


@program
def in_place_argument():
    return (lambda net, hidden, inputs: net.inplace(hidden) * np.random.rand() + hidden), None


@program
def returns_view():
    def use(net, hidden, inputs):
        v = net.view(hidden)
        np.random.rand()
        v.mul_(2)
        return hidden

    return use, None


@program
def returns_two_views():
    def use(net, hidden, inputs):
        a, b = net.views(hidden)
        np.random.rand()
        a.mul_(2)
        return b.t()

    return use, None


@program
def batch_branch():
    return (lambda net, hidden, inputs: hidden * 2 if (inputs[:, 0] > -1).all() else hidden), None


@program
def batch_nonzero():
    return (lambda net, hidden, inputs: hidden * len((inputs[:, 0] > -1.5).nonzero())), None


@program
def batch_mask_index():
    return (lambda net, hidden, inputs: hidden + hidden[:, inputs[0] > -1.5].mean()), None


@program
def batch_slice():
    return (lambda net, hidden, inputs: hidden + hidden[: (inputs[:, 0] > -1.5).sum()].mean()), None


@program
def batch_split():
    return (
        lambda net, hidden, inputs: hidden + torch.tensor_split(hidden, (inputs[:, 0] > -1.5).sum().view(1))[0].mean()
    ), None


@program
def batch_size_argument():
    return (lambda net, hidden, inputs: hidden + hidden.narrow(0, 0, (inputs[:, 0] > -1.5).sum()).mean()), None


@program
def batch_repeat():
    return (
        lambda net, hidden, inputs: hidden + hidden.repeat_interleave(1 + (inputs[0] > 1.5).long(), dim=1).mean()
    ), None


@program
def batch_fill():
    return (
        lambda net, hidden, inputs: hidden + hidden.new_full((6,), inputs[0, 0]) + torch.full_like(hidden, inputs[0, 1])
    ), None


@program
def batch_alpha():
    return (lambda net, hidden, inputs: torch.add(hidden, hidden, alpha=inputs[0, 0])), None


@program
def batch_clamp():
    return (lambda net, hidden, inputs: hidden.clamp(max=inputs[0, 0]) + F.leaky_relu(hidden, inputs[0, 1])), None


@program
def batch_list_index():
    return (lambda net, hidden, inputs: hidden + hidden[:, [inputs[0].argmax(), inputs[1].argmax()]].mean()), None


@program
def batch_scalar_index():
    return (lambda net, hidden, inputs: hidden + hidden[:, inputs[0].argmax()].mean()), None


@program
def batch_written():
    def use(net, hidden, inputs):
        y = inputs * 1
        a = hidden + y
        y.clamp_(max=2.2)
        return a + y

    return use, None


@program
def batch_try():
    def use(net, hidden, inputs):
        try:
            torch.ones(4)[(inputs[:, 0] > -1.5).sum()]
            return hidden
        except IndexError:
            return hidden * 2

    return use, None


@program
def device_item():
    return (lambda net, hidden, inputs: hidden * (1 + (hidden.sum().item() > 0))), None


@program
def gradient_hook():
    def use(net, hidden, inputs):
        hidden.register_hook(lambda g: g * 2)
        return hidden

    return use, None


@program
def custom_function():
    held = Object(n=0)

    class R(torch.autograd.Function):
        @staticmethod
        def forward(c, inputs):
            held.n += 1
            return inputs * 1

        @staticmethod
        def backward(c, g):
            return -g

    return (lambda net, hidden, inputs: R.apply(hidden)), None, (lambda: held.n)


@program
def scripted():
    f = torch.jit.trace(lambda inputs: inputs * 2, torch.ones(1))
    return (lambda net, hidden, inputs: f(hidden)), None


@program
def printing():
    stream = io.StringIO()
    return (lambda net, hidden, inputs: print("x", file=stream) or hidden), None, stream.getvalue


@program
def warning_counted():
    return (lambda net, hidden, inputs: warnings.warn("x") or hidden), None


@program
def item_after_part():
    def use(net, hidden, inputs):
        y = net.consts(hidden, inputs)
        return y * (1 + (y.sum().item() > 0))

    return use, None


@program
def rand_then_failed_check():
    return (lambda net, hidden, inputs: hidden * torch.rand(6) * (2 if (inputs[0] > -1).all() else 1)), None


@program
def write_then_failed_check():
    c = torch.zeros(())
    return (lambda net, hidden, inputs: hidden * c.add_(0.1) * (2 if (inputs[0] > -1).all() else 1)), None, c.item


@program
def constant_returned_and_changed():
    def use(net, hidden, inputs):
        y, c = net.ones(hidden)
        np.random.rand()
        c.add_(1)
        return y * c

    return use, None


@program
def argument_is_attribute():
    def use(net, hidden, inputs):
        np.random.rand()
        return net.same(hidden, net.t if random.random() < 0.8 else torch.ones(6))

    return use, None


@program
def list_argument_appended():
    def use(net, hidden, inputs):
        np.random.rand()
        items = []
        return net.appends(hidden, items) + items[0]

    return use, None


@program
def no_grad_around():
    def use(net, hidden, inputs):
        with torch.set_grad_enabled(random.random() < 0.7):
            y = net.chain(hidden)
        return hidden + y

    return use, None


@program
def norm_before_and_inside():
    def use(net, hidden, inputs):
        if random.random() < 0.5:
            net.bn(inputs)
        return net.normed(hidden)

    return use, None


@program
def leaves_grad_off():
    def use(net, hidden, inputs):
        np.random.rand()
        y = net.off(hidden)
        z = y * 2
        torch.set_grad_enabled(True)
        return hidden + z

    return use, None


@program
def signature_default():
    import inspect

    def f(a=1.0):
        pass

    return scaled_by(
        lambda net: inspect.signature(f).parameters["a"].default, lambda net: setattr(f, "__defaults__", (2.0,))
    )


@program
def steady_table_edited_through_numpy():
    table = torch.ones(2000, 6)
    return (lambda net, hidden, inputs: hidden + (hidden @ (table * 2).t()).mean()), (lambda net: table.numpy().fill(3))


@program
def constant_read_and_then_overwritten():
    def use(net, hidden, inputs):
        constant = torch.ones(6)
        first = inputs * constant
        constant.mul_(3)
        return hidden * first + constant

    return use, None


@program
def batch_changed_in_place_before_a_failed_check():
    return (lambda net, hidden, inputs: hidden * inputs.mul_(0.5) * (2 if (inputs[0] > -0.5).all() else 1)), None


@program
def counter_that_is_also_an_input():
    count = torch.zeros((), dtype=torch.long)
    return (lambda net, hidden, inputs: hidden * (count.add_(1) / 9)), None, count.item


@program
def own_generator():
    generator = torch.Generator().manual_seed(0)

    def use(net, hidden, inputs):
        return hidden * torch.rand(6, generator=generator) * (2 if (inputs[0] > -1).all() else 1)

    return use, (lambda net: generator.manual_seed(5)), generator.get_state().tolist


@program
def own_torch_function():
    held = Object(calls=0)

    @torch.overrides.wrap_torch_function(lambda tensor: (tensor,))
    def counted(tensor):
        held.calls += 1
        return tensor + 1

    return (lambda net, hidden, inputs: hidden * counted(torch.ones(6))), None, (lambda: held.calls)


@program
def list_changed_after_its_call():
    def use(net, hidden, inputs):
        parts = [inputs[:, :3], inputs[:, 3:]]
        joined = torch.cat(parts, 1)
        parts.reverse()
        return hidden * joined

    return use, None


@program
def values_changed_after_tolist():
    def use(net, hidden, inputs):
        flags = (inputs[0, :1] > -1).tolist()
        factor = 1 + flags.pop()
        return hidden * factor

    return use, None


@program
def mode_entered_later():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 0.5 if func is torch.tanh else result

    held = Object(is_on=False)

    def use(net, hidden, inputs):
        with Halving() if held.is_on else contextlib.nullcontext():
            return net.squash(hidden)

    return use, (lambda net: setattr(held, "is_on", True))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def padded(hidden):
    """Makes a module long enough to be worth a replay."""
    return hidden * 1 + 0


class Net(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.a, self.act, self.b, self.bn = nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3), nn.BatchNorm1d(6)
        self.use, self.t, self.handles = use, torch.ones(6), []
        self.two = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        self.inplace = Function(lambda hidden: hidden.mul_(2).add_(1).mul_(0.5))
        self.view = Function(lambda hidden: hidden.t().t().t().t())
        self.views = Function(lambda hidden: (lambda result: (result, result.t()))(padded(hidden) * 3))
        self.consts = Function(lambda hidden, inputs: padded(hidden) * torch.arange(6.0) + inputs * 2)
        self.ones = Function(lambda hidden: (padded(hidden) * 2, torch.ones(6)))
        self.same = Function(lambda hidden, tensor: (padded(hidden) + tensor) * (2 if tensor is self.t else 1))
        self.appends = Function(lambda hidden, items: items.append(hidden * 2) or padded(hidden) * 3)
        self.chain = Function(lambda hidden: padded(hidden) * 2)
        self.squash = Function(lambda hidden: torch.tanh(padded(hidden)))
        self.normed = Function(lambda hidden: self.bn(padded(hidden)) * 2)
        self.off = Function(lambda hidden: (padded(hidden) * 2, torch.set_grad_enabled(False))[0])

    def forward(self, inputs):
        return self.b(self.use(self, self.act(self.a(inputs.clone())) * 1, inputs))
