import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import poptorch
import pytest
import torch
from poptorch import DataLoaderMode, SharingStrategy
from torch.utils.data import BatchSampler, IterableDataset, TensorDataset, get_worker_info

ASYNC_MODES = [DataLoaderMode.Async, DataLoaderMode.AsyncRebatched]
ALL_MODES = [DataLoaderMode.Sync, *ASYNC_MODES]

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test(request):
    before = set(multiprocessing.active_children())
    yield
    if request.config.on_hardware:  # PopTorch keeps a dropped loader's process until the interpreter ends
        for accessor in [each for each in gc.get_objects() if type(each) is poptorch.AsynchronousDataAccessor]:
            accessor.terminate()
        eventually(lambda: set(multiprocessing.active_children()) <= before)
    assert set(multiprocessing.active_children()) <= before


def make_loader(dataset, batch_size=2, iterations=2, mode=DataLoaderMode.Sync, async_options=(), **kwargs):
    """Forks, since every other way of starting a process imports torch again."""
    async_options = {"sharing_strategy": SharingStrategy.Fork, **dict(async_options)}
    options = poptorch.Options().deviceIterations(iterations)
    return poptorch.DataLoader(options, dataset, batch_size, mode=mode, async_options=async_options, **kwargs)


def epoch(loader):
    return [batch.tolist() for batch in loader]


def chunks(count, size, drop_last=True):
    end = count - count % size if drop_last else count
    return [list(range(start, min(start + size, end))) for start in range(0, end, size)]


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Computed:
    def __init__(self, length, sample):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class SplitBetweenWorkers(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 14, worker.num_workers))


def test_a_batch_holds_one_device_call():
    options = poptorch.Options().deviceIterations(2).replicationFactor(4)
    options.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive).Training.gradientAccumulation(3)
    loader = poptorch.DataLoader(options, range(125), batch_size=5)
    assert loader.combinedBatchSize == loader.batch_size == 60
    assert loader.options is options
    assert epoch(loader) == chunks(125, 60)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("mode", ALL_MODES)
def test_every_epoch_yields_the_data_in_order(mode, drop_last):
    loader = make_loader(range(23), mode=mode, drop_last=drop_last)
    expected = chunks(23, 4, drop_last)
    assert len(loader) == len(expected)
    assert [epoch(loader) for _ in range(3)] == [expected] * 3


def test_batching_can_be_turned_off():
    loader = make_loader(torch.arange(3), batch_size=None, drop_last=False)
    assert loader.combinedBatchSize is None
    assert not hasattr(loader, "options")
    assert epoch(loader) == [0, 1, 2]


def test_a_short_batch_and_repeated_samples_are_announced(caplog):
    with caplog.at_level(logging.WARNING, "poptorch::python"):
        make_loader(range(8), drop_last=False)
        assert not caplog.records
        make_loader(range(9), drop_last=False)
        assert "drop_last=False" in caplog.text
        make_loader(SplitBetweenWorkers(), num_workers=2)
        assert "worker_init_fn" in caplog.text


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_batch_sampler_yields_micro_batches(mode, drop_last):
    loader = make_loader(range(14), 1, 3, mode, batch_sampler=BatchSampler(range(14), 2, False), drop_last=drop_last)
    assert epoch(loader) == chunks(14, 6, drop_last)


def test_the_length_with_a_batch_sampler_counts_micro_batches():
    assert len(make_loader(range(12), 1, 3, batch_sampler=BatchSampler(range(12), 2, False))) == 6


@pytest.mark.parametrize("arguments", [{"batch_size": 2}, {"batch_size": 1, "shuffle": True}])
def test_a_batch_sampler_excludes_other_batching(arguments):
    with pytest.raises(poptorch.Error, match="mutually exclusive"):
        make_loader(range(4), batch_sampler=[[0, 1]], **arguments)


def loaders_of_three_processes(seed=None, **kwargs):
    loaders = []
    for rank in range(3):
        options = poptorch.Options() if seed is None else poptorch.Options().randomSeed(seed)
        options.Distributed.configureProcessId(rank, 3)
        loaders.append(poptorch.DataLoader(options, torch.arange(20), batch_size=2, **kwargs))
    return loaders


@pytest.mark.parametrize(("drop_last", "bounds"), [(True, [0, 6, 12, 18]), (False, [0, 7, 14, 20])])
def test_each_process_reads_its_own_slice(drop_last, bounds):
    shares = [sum(epoch(loader), []) for loader in loaders_of_three_processes(drop_last=drop_last)]
    assert shares == [list(range(start, end)) for start, end in zip(bounds, bounds[1:])]


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"num_workers": 1}, {"mode": ASYNC_MODES[0], "async_options": {"sharing_strategy": SharingStrategy.Fork}}],
)
def test_processes_agree_on_a_new_order_each_epoch(kwargs):
    loaders = loaders_of_three_processes(seed=1, shuffle=True, **kwargs)
    first, second = (sum((sum(epoch(loader), []) for loader in loaders), []) for _ in range(2))
    assert len(set(first)) == len(set(second)) == 18
    assert set(first[:6]) != set(second[:6])


def test_shuffling_across_processes_needs_a_seed():
    with pytest.raises(AssertionError, match="randomSeed"):
        loaders_of_three_processes(shuffle=True)


@pytest.mark.parametrize(("mode", "batches"), list(zip(ALL_MODES, [2, 2, 3])))
def test_only_rebatching_saves_the_tails_of_workers(mode, batches):
    samples = epoch(make_loader(SplitBetweenWorkers(), mode=mode, num_workers=2))
    assert len(set(sum(samples, []))) == 4 * len(samples) == 4 * batches


@pytest.mark.parametrize("worker_size", [1, 3, 4])
def test_rebatching_regroups_smaller_batches(worker_size):
    loader = make_loader(range(23), mode=ASYNC_MODES[1], rebatched_worker_size=worker_size, drop_last=False)
    assert epoch(loader) == chunks(23, 4, drop_last=False)


def test_a_subclass_loads_in_the_default_kind_of_process():
    loader = Subclass(poptorch.Options(), TensorDataset(torch.arange(6), -torch.arange(6)), 3, mode=ASYNC_MODES[0])
    assert [[field.tolist() for field in batch] for batch in loader] == [
        [[0, 1, 2], [0, -1, -2]],
        [[3, 4, 5], [-3, -4, -5]],
    ]


class Subclass(poptorch.DataLoader):
    pass


def test_a_kept_batch_is_overwritten():
    batches = iter(make_loader(range(40), mode=DataLoaderMode.Async))
    kept = next(batches)
    time.sleep(0.1)
    assert kept.tolist() == [0, 1, 2, 3]
    for _ in range(3):
        latest = next(batches)
    assert kept.tolist() == latest.tolist() == [12, 13, 14, 15]


@pytest.mark.parametrize("load_indefinitely", [True, False])
@pytest.mark.parametrize("buffer_size", [1, 3])
def test_all_iterators_share_a_cursor_that_iter_rewinds(buffer_size, load_indefinitely):
    settings = {"buffer_size": buffer_size, "load_indefinitely": load_indefinitely}
    loader = make_loader(range(20), mode=DataLoaderMode.Async, async_options=settings)
    for stop_after in range(2, 6):
        cursors = [iter(loader), iter(loader)]
        assert [next(cursors[step % 2]).tolist() for step in range(stop_after)] == chunks(20, 4)[:stop_after]
    assert epoch(loader) == chunks(20, 4)


@pytest.mark.parametrize(("early_preload", "least", "most"), [(False, 1, 1), (True, 3, 4)])
def test_loading_runs_ahead_as_far_as_it_may(early_preload, least, most):
    loaded = torch.zeros(10).share_memory_()
    dataset = Computed(10, lambda index: loaded[index].add_(1).clone())
    loader = make_loader(dataset, 1, 1, DataLoaderMode.Async, {"early_preload": early_preload})
    assert eventually(lambda: loaded.sum() >= least)
    time.sleep(0.1)
    assert loaded.sum() <= most
    loader.terminate()


class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right


class PairParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield from (struct.left, struct.right)

    def reconstruct(self, original_structure, tensor_iterator):
        return Pair(next(tensor_iterator), next(tensor_iterator))


def first_batch(batch):
    return next(iter(poptorch.AsynchronousDataAccessor([batch], sharing_strategy=SharingStrategy.Fork)))


def test_flat_structures_cross_the_ring():
    poptorch.registerCustomArgParser(Pair, PairParser())
    one, two = torch.tensor(1), torch.tensor([2.0], dtype=torch.half)
    assert first_batch((one, two)) == [one, two]
    assert first_batch({"b": one, "a": two}) == {"b": one, "a": two}
    assert vars(first_batch(Pair(one, two))) == {"left": one, "right": two}


@pytest.mark.parametrize(
    "dataset",
    [
        [],
        Computed(1, lambda _: 1 / 0),
        # PopTorch may fail sooner, when it asks the process that has ended for a tensor.
        pytest.param([(torch.ones(1), "text")], marks=pytest.mark.emulator),
        pytest.param([[[torch.ones(1)]]], marks=pytest.mark.emulator),
    ],
)
def test_an_unusable_first_batch_fails_at_construction(dataset):
    with pytest.raises(poptorch.Error, match="failed to start"):
        poptorch.AsynchronousDataAccessor(dataset, sharing_strategy=SharingStrategy.Fork)


@pytest.mark.emulator  # PopTorch names no cause, and broadcasts a smaller batch
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: torch.ones(1), "fixed shapes"), (lambda: os._exit(3), "code 3")],
)
def test_a_later_failure_reaches_the_caller(fault, cause):
    dataset = Computed(4, lambda index: torch.ones(2) if index < 2 else fault())
    batches = iter(make_loader(dataset, 1, 1, DataLoaderMode.Async))
    assert [next(batches).tolist() for _ in range(2)] == [[[1, 1]]] * 2
    for _ in range(2):
        with pytest.raises(AssertionError, match=cause):
            next(batches)


@pytest.mark.parametrize(
    "end",
    [poptorch.DataLoader.terminate, pytest.param(lambda loader: None, marks=pytest.mark.emulator)],
    ids=["terminated", "dropped"],
)
def test_no_process_or_thread_outlives_the_loader(end):
    threads = set(threading.enumerate())
    loaders = [make_loader(Computed(40, lambda _: [os.getpid(), os.getppid()]), mode=ASYNC_MODES[0], num_workers=1)]
    pids = [int(field[0]) for field in next(iter(loaders[0]))]
    assert all(map(is_running, pids))
    end(loaders.pop())
    assert not any(map(is_running, pids))
    assert set(threading.enumerate()) <= threads


def test_terminate_does_not_wait_for_a_stuck_dataset():
    dataset = Computed(2, lambda index: time.sleep(600 * index) or index)
    loader = make_loader(dataset, 1, 1, DataLoaderMode.Async)
    assert next(iter(loader)) == 0
    time.sleep(0.1)
    loader.terminate()
    loader.terminate()
    with pytest.raises(AssertionError):
        iter(loader)


SCRIPT = """
import os, sys
import poptorch

class Pids(list):
    def __getitem__(self, index):
        return [os.getpid(), os.getppid()]

loader = poptorch.DataLoader(
    poptorch.Options(), Pids(range(9)), num_workers=1, mode=poptorch.DataLoaderMode.Async,
    async_options={"sharing_strategy": poptorch.SharingStrategy.Fork},
)
print(*map(int, next(iter(loader))), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.emulator)])
def test_no_process_outlives_the_interpreter(killed):
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        pids = [int(pid) for pid in script.stdout.readline().split()]
        assert len(pids) == 2
        if killed:
            script.kill()
        script.stdin.close()
        assert script.wait(30) == (-signal.SIGKILL if killed else 0)
    assert eventually(lambda: not any(map(is_running, pids)))
