import multiprocessing
import os
import signal
import threading
from collections import Counter

import numpy as np
import torch

from raytrain_jobs.data.sample_cache import SampleCache


def test_decoded_samples_are_kept_within_the_budget():
    loads = Counter()
    sample = {"image": torch.zeros(400_000, dtype=torch.uint8)}
    load = SampleCache(lambda index: loads.update([index]) or sample, budget_mb=1)
    for index in [0, 1] * 2:
        load(index)
    assert not load.has_overflowed
    for index in [0, 1, 2, 3] * 3:
        load(index)
    assert (loads, load.has_overflowed) == ({0: 1, 1: 1, 2: 3, 3: 3}, True)


def test_a_sample_comes_back_with_its_values_types_and_strides():
    whole = torch.arange(60).view(4, 5, 3)
    tensors = [
        whole.byte().permute(2, 0, 1),
        whole[1:3, 2].bfloat16(),
        whole[2, 1:],
        whole > 7,
        whole[0, 0, 1],
        whole[:0],
    ]
    sample = {"tensors": tensors, "array": np.arange(5.0), "name": "a"}
    first, second = SampleCache(lambda index: sample, 1), SampleCache(None, 1)
    first(3)
    second.join([first.address])
    found = second(3)
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0, check_stride=True)
    assert (found["array"].tolist(), found["name"]) == ([0, 1, 2, 3, 4], "a")
    first(3)["tensors"][0].zero_()
    assert not found["tensors"][0].any()  # the same memory, not a copy for each


def test_what_cannot_be_shared_is_still_loaded():
    lock = threading.Lock()
    assert SampleCache(lambda index: {"lock": lock}, 1)(0)["lock"] is lock


def test_the_same_path_on_another_node_is_not_joined():
    theirs, mine = SampleCache(lambda index: "theirs", 1), SampleCache(lambda index: "mine", 1)
    theirs(0)
    mine.join([theirs.address._replace(name="raytrain-jobs-elsewhere"), mine.address])
    assert mine(0) == "mine"


def test_a_process_that_is_killed_while_decoding_blocks_no_other():
    parent = os.getpid()
    load = SampleCache(lambda index: "decoded" if os.getpid() == parent else signal.raise_signal(signal.SIGKILL), 1)
    (child := multiprocessing.get_context("fork").Process(target=load, args=[0])).start()
    child.join()
    assert (child.exitcode, load(0)) == (-signal.SIGKILL, "decoded")


def test_a_worker_may_join_after_the_owner_has():
    owner, late = SampleCache(lambda index: "the owner's", 1), SampleCache(lambda index: "its own", 1)
    addresses = [owner.address, late.address]
    owner.join(addresses)
    late.join(addresses)
    assert [owner(0), late(0)] == ["the owner's"] * 2
