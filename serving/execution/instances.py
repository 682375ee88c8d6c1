"""A model's executors, which share its weights and divide its threads."""

from __future__ import annotations

from sdk.devices import DPU_DEVICES
from sdk.executor import Executor
from sdk.streaming.lanes import MOST_LANES, thread_shares


class Instances:
    """A lone request gets all the threads. Under load, each of several takes a share of them,
    which loses less time at the end of each kernel. The caller holds the lock.

    A GPU has no threads to divide. Its instances are equals, each with a queue and working memory
    of its own on the device. A DPU's model has host code, and so is divided like the CPU's.
    """

    def __init__(self, whole: Executor, count: int) -> None:
        self.on_gpu = whole.device not in ("cpu", *DPU_DEVICES)
        self._whole = None if self.on_gpu else whole
        if self.on_gpu:
            self.shares = [whole, *(whole.twin(whole.threads) for _ in range(count - 1))]
        else:
            threads = thread_shares(whole.threads, count)
            self.shares = [whole] if count == 1 else [whole.twin(own) for own in threads]
        self.executors = {whole, *self.shares}
        # How many requests are worked on at once. One decoder cannot keep a GPU busy.
        self.feeders = max(count, min(whole.threads, MOST_LANES) if self.on_gpu else 1)
        self._busy: set[Executor] = set()

    @property
    def free_count(self) -> int:
        return 0 if self._whole in self._busy else len(self.shares) - len(self._busy)

    def take(self, is_alone: bool) -> Executor:
        if is_alone and not self._busy and self._whole is not None:
            instance = self._whole
        else:
            instance = next(share for share in self.shares if share not in self._busy)
        self._busy.add(instance)
        return instance

    def give_back(self, instance: Executor) -> None:
        self._busy.remove(instance)
